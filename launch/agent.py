"""Installs, starts, inspects and stops a job on the machine where it runs.

A launcher sends this file with the job, and calls it in the job's folder. It may meet an old
Python, so it uses only the standard library of Python 3.8.

  agent.py install PYTHON EXTRA
  agent.py start NAME COMMAND...
  agent.py status|logs|stop|check_idle NAME
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

STATE = Path(".job")  # Holds what the launcher sent besides the project, and the job's state.

_STEP = re.compile(r"(?m)^(?:.*: )?step (\d+)/(\d+) \|")
_TAIL_BYTES, _TAIL_LINES = 2**18, 40
_STOP_SECONDS = 900
_NEW_PYTHON = "3.12"


def install(python: str, extra: str) -> None:
  """Installs the job's wheel and requirements.txt into .venv, unless it already has them.

  Args:
    python: the interpreter for a new environment. If it is too old, uv fetches a newer one.
    extra: the package's extras, separated by commas. "auto" stands for this machine's accelerator.
  """
  (wheel,) = STATE.glob("rl4reason-*.whl")
  if "auto" in extra:
    found = subprocess.check_output([sys.executable, "-I", STATE / "hardware.py"], text=True)
    if not found.strip():
      sys.exit("error: This machine has no NVIDIA GPU or TPU. To use its CPU, pass --extra=.")
    extra = extra.replace("auto", found.strip())
  own = Path("requirements.txt")
  wanted = wheel.read_bytes() + extra.encode() + (own.read_bytes() if own.exists() else b"")
  stamp, digest = Path(".venv/.installed"), hashlib.sha256(wanted).hexdigest()
  if stamp.exists() and stamp.read_text() == digest:
    return
  if not Path(".venv/bin/pip").exists():
    _make_environment(python)
  pip, package = (
    [".venv/bin/pip", "install", "--quiet"],
    f"{wheel}[{extra},gcs]" if extra else str(wheel),
  )
  subprocess.check_call([*pip, package, *(["-r", str(own)] if own.exists() else [])])
  # pip would keep an earlier wheel that has the same version number.
  subprocess.check_call([*pip, "--force-reinstall", "--no-deps", wheel])
  stamp.write_text(digest)


def start(name: str, *command: str) -> None:
  """Starts `command` so that it outlives the connection, with the job's flags and secrets."""
  check_idle(name)
  sent = STATE / "job.json"
  job = json.loads(sent.read_text()) if sent.exists() else {"flags": [], "environment": {}}
  sent.unlink(missing_ok=True)  # It holds tokens.
  STATE.mkdir(exist_ok=True)
  _file(name, "exit").unlink(missing_ok=True)
  _file(name, "pid").unlink(missing_ok=True)
  with _file(name, "lock").open("w") as lock, open(f"{name}.log", "ab") as log:
    # The supervisor inherits the lock, which then lasts exactly as long as the job.
    fcntl.flock(lock, fcntl.LOCK_EX)
    _file(name, "offset").write_text(str(log.tell()))
    subprocess.Popen(
      [sys.executable, "-I", os.path.abspath(__file__), "supervise", name, *command, *job["flags"]],
      stdin=subprocess.DEVNULL,
      stdout=log,
      stderr=log,
      env={**os.environ, **job["environment"]},
      pass_fds=[lock.fileno()],
      start_new_session=True,
    )


def supervise(name: str, *command: str) -> None:
  """Runs the job, and stores its exit status."""
  process = subprocess.Popen(command)
  _file(name, "new").write_text(str(process.pid))
  _file(name, "new").replace(_file(name, "pid"))
  _file(name, "exit").write_text(str(process.wait()))


def status(name: str) -> None:
  """Prints the state of the latest job as JSON."""
  if not _file(name, "offset").exists():
    print(json.dumps({"state": "none"}))
    return
  is_alive, ended = _is_alive(name), _file(name, "exit")
  code = int(ended.read_text()) if ended.exists() and not is_alive else None
  state = "running" if is_alive else state_of(code)
  print(json.dumps({"state": state, "exit_status": code, **progress(_latest_log(name))}))


def logs(name: str) -> None:
  """Prints the last lines of the latest job's log."""
  if _file(name, "offset").exists():
    print(last_lines(_latest_log(name)))


def stop(name: str) -> None:
  """Asks the job to save and stop, and waits until it has."""
  deadline, is_asked = time.monotonic() + _STOP_SECONDS, False
  while _is_alive(name):
    if not is_asked and _file(name, "pid").exists() and not _file(name, "exit").exists():
      os.kill(int(_file(name, "pid").read_text()), signal.SIGTERM)
      is_asked = True
    if time.monotonic() > deadline:
      sys.exit(f"error: The job has not stopped after {_STOP_SECONDS} s. It may still be saving.")
    time.sleep(0.1)


def check_idle(name: str) -> None:
  """Fails if a job is running here, whose files a new one would overwrite."""
  if _is_alive(name):
    sys.exit("error: A job is running in this folder. Stop it, or pass another --folder.")


def state_of(exit_status: int | None) -> str:
  """Returns "finished", "stopped" or "failed" for a job that has ended."""
  was_stopped = exit_status in (128 + signal.SIGTERM, -signal.SIGTERM)
  return "finished" if exit_status == 0 else "stopped" if was_stopped else "failed"


def progress(log: str) -> dict[str, Any]:
  """Returns the last `step` that a log reports, the number of `steps` in all, and its last line."""
  step, steps = map(int, found[-1]) if (found := _STEP.findall(log)) else (None, None)
  return {"step": step, "steps": steps, "last_line": log.rstrip().rpartition("\n")[2][:500]}


def last_lines(log: str) -> str:
  """Returns the end of a log, without the control characters that could command a terminal."""
  return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", "?", "\n".join(log.splitlines()[-_TAIL_LINES:]))


def read_end(path: Path, offset: int = 0) -> str:
  """Returns the end of a text file, but nothing from before `offset`."""
  if not path.exists():
    return ""
  with path.open("rb") as file:
    file.seek(max(offset, path.stat().st_size - _TAIL_BYTES))
    return file.read().decode(errors="replace")


def _latest_log(name: str) -> str:
  return read_end(Path(f"{name}.log"), int(_file(name, "offset").read_text()))


def _file(name: str, kind: str) -> Path:
  return STATE / f"{name}.{kind}"


def _is_alive(name: str) -> bool:
  if not _file(name, "lock").exists():
    return False
  with _file(name, "lock").open() as lock:
    try:
      fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
      return True
  return False


def _make_environment(python: str) -> None:
  """Makes .venv. A TPU VM's Python is 3.10, and Ubuntu's often lacks `venv`, so uv steps in."""
  is_recent = (
    subprocess.call([python, "-c", "import sys; sys.exit(sys.version_info < (3, 11))"]) == 0
  )
  if is_recent and subprocess.call([python, "-m", "venv", ".venv"]) == 0:
    return
  print(f"{python} cannot make the environment, so uv installs Python {_NEW_PYTHON}.", flush=True)
  tools = STATE / "uv"
  subprocess.check_call(
    [python, "-m", "pip", "install", "--quiet", "--upgrade", "--target", tools, "uv"]
  )
  subprocess.check_call(
    [
      tools / "bin/uv",
      "venv",
      "--quiet",
      "--clear",
      "--no-project",
      "--python",
      _NEW_PYTHON,
      ".venv",
    ]
  )
  subprocess.check_call(
    [".venv/bin/python", "-m", "ensurepip", "--default-pip"], stdout=subprocess.DEVNULL
  )


if __name__ == "__main__":
  actions: Any = (install, start, supervise, status, logs, stop, check_idle)
  try:
    next(action for action in actions if action.__name__ == sys.argv[1])(*sys.argv[2:])
  except (subprocess.CalledProcessError, OSError) as error:
    sys.exit(f"error: {error}")
