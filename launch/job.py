"""What the launchers share: each writes a shell script, and prints or runs it."""

import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence

from absl import app, flags

PORT = flags.DEFINE_integer("port", 8476, "Host 0 listens on this and the next.", 1, 65534)
_PYTHON = flags.DEFINE_string("python", "python3", "Python 3.11 or newer, on the machines.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Print the commands, and run nothing.")

ARCHIVE = "rl4reason-job.tar.gz"
PACK = [
  'archive="$(mktemp -d)/' + ARCHIVE + '"',
  """trap 'rm -r "${archive%/*}"' EXIT""",
  f'{shlex.quote(sys.executable)} -m launch.pack "$archive"',
]


def install(extra: str) -> str:
  """The command that unpacks the archive in a machine's home folder, and installs it."""
  return (
    f"mkdir -p rl4reason-job && cd rl4reason-job && tar -xzf ../{ARCHIVE} && "
    f"{shlex.quote(_PYTHON.value)} -m venv .venv && .venv/bin/pip install --quiet -e '.[{extra}]'"
  )


def train(args: Sequence[str]) -> str:
  return shlex.join([".venv/bin/rl4reason", "train", *args])


def in_background(args: Sequence[str], before: str = "") -> str:
  """The command that starts a run on a machine, to go on after the connection closes."""
  return f"cd rl4reason-job && ({before}nohup {train(args)} >>train.log 2>&1 </dev/null &)"


def run(script: Callable[[Sequence[str]], list[str]]) -> None:
  """Calls `script` with the arguments after `--`, which are those of `rl4reason train`."""

  def main(argv: list[str]) -> int:
    if not any(arg.partition("=")[0] == "--config" for arg in argv[1:]):
      raise app.UsageError("After --, give the flags of `rl4reason train`, such as --config=NAME.")
    text = "\n".join(["set -euo pipefail", *script(argv[1:])])
    if _DRY_RUN.value:
      print(text)
      return 0
    return subprocess.run(["bash", "-c", text]).returncode

  app.run(main)
