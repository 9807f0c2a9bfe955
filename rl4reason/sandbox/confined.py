"""Runs a Python program under resource limits: `python confined.py LIMITS [SCRIPT]`.

LIMITS is a JSON object of rlimits. Stdin is a file with a file descriptor and the program's length,
in 8 bytes each, then the program, and then its own input. A byte is written to that descriptor when
the program begins. It may not start processes or threads.
If SCRIPT is given, that file runs instead, and may start them.

This file is run by its path, inside the sandbox, so it imports nothing from the package.
"""

import contextlib
import ctypes
import errno
import json
import os
import platform
import resource
import struct
import sys

# For each CPU architecture: its AUDIT_ARCH value, and the system calls that fork or clone.
_SPAWNING = {
  "x86_64": (0xC000003E, (56, 57, 58, 435)),
  "aarch64": (0xC00000B7, (220, 435)),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06  # Classic BPF.
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EAGAIN
_OTHER_ABI = 0x40000000  # System calls of the x32 ABI have this bit set.
_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER = 38, 22, 2


def forbid_spawning() -> bool:
  """Installs a seccomp filter that refuses new processes and threads. Returns whether it could.

  RLIMIT_NPROC alone is not enough, since it does not apply to root.
  """
  if sys.platform != "linux" or platform.machine() not in _SPAWNING:
    return False
  machine, calls = _SPAWNING[platform.machine()]
  refusal = (_RETURN, 0, 0, _REFUSE)
  steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine), refusal, (_LOAD, 0, 0, 0)]
  for test, number in [(_IF_AT_LEAST, _OTHER_ABI), *((_IF_EQUAL, call) for call in calls)]:
    steps += [(test, 0, 1, number), refusal]
  steps.append((_RETURN, 0, 0, _ALLOW))
  code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
  program, prctl = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None).prctl
  return prctl(_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 and prctl(_SET_SECCOMP, _FILTER, program, 0, 0) == 0


def main(limits: dict[str, int], script: str | None = None) -> None:
  """Applies the limits, and then runs `script`, or else the source on standard input."""
  for name, most in limits.items():
    with contextlib.suppress(ValueError, OSError):  # macOS has no limit on memory.
      resource.setrlimit(getattr(resource, name), (most, most))
  if script:
    os.nice(10)  # So that the script cannot starve the process that enforces its limits.
    os.execv(sys.executable, [sys.executable, "-u", "-s", "-B", script])
  if not forbid_spawning():
    resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
  began = int.from_bytes(os.read(0, 8))
  source = os.read(0, int.from_bytes(os.read(0, 8)))
  os.write(began, b"1")
  os.close(began)  # So that the program cannot take it back.
  exec(compile(source, "<program>", "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
  main(json.loads(sys.argv[1]), *sys.argv[2:])
