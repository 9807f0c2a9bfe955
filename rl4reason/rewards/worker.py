"""A process of the grader pool: `python -m rl4reason.rewards.worker MODULE SECONDS BYTES ISOLATED`.

It imports MODULE once, then serves from a forked child. The kernel kills a child that overruns,
even inside C code, and the next child is ready at once. Requests and replies are JSON lines.
"""

import contextlib
import importlib
import json
import os
import resource
import signal
import sys
from types import ModuleType
from typing import IO, Any


def main(module_name: str, seconds: float, most_bytes: int, isolated: bool) -> None:
  """Imports the module, and answers requests in a forked child, which is replaced if it dies."""
  replies = os.fdopen(os.dup(1), "w")
  os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # What a grader prints is no reply.
  try:
    module = importlib.import_module(module_name)
    module.warm_up(isolated)
  except Exception as error:
    _reply(replies, "error", f"{type(error).__name__}: {error}")
    return
  _reply(replies, "ok", None)
  while True:
    if not (child := os.fork()):
      with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
      os._exit(_serve(module, replies, seconds))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == 0:
      return
    causes = {-signal.SIGALRM: "timeout", -signal.SIGKILL: "lost", -signal.SIGTERM: "lost"}
    _reply(replies, causes.get(status, "error"), f"status {status}")


def _serve(module: ModuleType, replies: IO[str], seconds: float) -> int:
  signal.signal(signal.SIGALRM, signal.SIG_DFL)
  for line in sys.stdin:
    name, args = json.loads(line)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
      reply = "ok", getattr(module, name)(*args)
    except MemoryError:
      return 1
    except BaseException as error:
      reply = "error", f"{type(error).__name__}: {error}"[:500]
    signal.setitimer(signal.ITIMER_REAL, 0)
    _reply(replies, *reply)
  return 0


def _reply(replies: IO[str], status: str, value: Any) -> None:
  print(json.dumps([status, value]), file=replies, flush=True)


if __name__ == "__main__":
  main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "True")
