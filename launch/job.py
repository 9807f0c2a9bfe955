"""What the launchers share: their flags, their commands, and the wait for a job's first step.

A launcher starts a job with a shell script, which --dry_run prints instead.
"""

import concurrent.futures
import json
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from absl import app, flags

from rl4reason.runtime.errors import UserError

PORT = flags.DEFINE_integer("port", 8476, "The port on which host 0 listens.", 1, 65534)
FOLDER = flags.DEFINE_string("folder", "rl4reason-job", "The job's folder, which holds its log.")
_PYTHON = flags.DEFINE_string("python", "python3", "The Python to install with, on the machines.")
_EXTRA = flags.DEFINE_string("extra", None, "Extras to install (default: the accelerator's).")
_ENV = flags.DEFINE_list("env", [], "The names of more environment variables to send.")
_SEND_DATA = flags.DEFINE_bool("send_data", True, "Check and send the config's data and model.")
_WAIT = flags.DEFINE_bool("wait", True, "Wait until the first step has run.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Check the config, and only print the commands.")

ARCHIVE = "rl4reason-job.tar.gz"
TRAIN = (".venv/bin/rl4reason", "train")

Status = dict[str, Any]  # As `agent.status` prints it.


class Launcher(Protocol):
  """Runs a job on one kind of machines."""

  def script(self, args: Sequence[str]) -> list[str]:
    """Returns the shell commands that start a job, given the flags of `rl4reason train`."""

  def status(self) -> list[Status]:
    """Returns the state of the job on each host."""

  def logs(self) -> list[str]:
    """Returns the end of each host's log."""

  def stop(self) -> None:
    """Makes the job save and stop, and waits for that."""


class AgentLauncher:
  """Inspects and stops a job by calling `launch.agent` on each of its hosts."""

  def agent_commands(self, action: str) -> list[list[str]]:
    """Returns, for each host, the command that runs one of the agent's actions there."""
    raise NotImplementedError

  def status(self) -> list[Status]:
    return [
      json.loads(text.splitlines()[-1]) if text.strip() else {"state": "none"}
      for text in self._on_every_host("status")
    ]

  def logs(self) -> list[str]:
    return self._on_every_host("logs")

  def stop(self) -> None:
    self._on_every_host("stop")

  def _on_every_host(self, action: str) -> list[str]:
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
      return list(pool.map(output_of, self.agent_commands(action)))


def output_of(command: Sequence[str]) -> str:
  """Runs a command and returns what it prints, or raises a `UserError` with its complaint."""
  done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
  if done.returncode:
    raise UserError(f"{command[0]} failed: {done.stderr.strip()[-500:]}")
  return done.stdout


def check_command(args: Sequence[str]) -> str:
  """Returns the shell command that checks a config and its data here, and sends nothing."""
  return _pack_command("", args)


def pack_commands(args: Sequence[str], *, project: bool = True) -> list[str]:
  """Returns the shell commands that check a config, and pack its job into the file $archive.

  Without `project`, only what it takes to install the library is packed.
  """
  return [
    f'archive="$(mktemp -d)/{ARCHIVE}"',
    """trap 'rm -r "${archive%/*}"' EXIT""",
    _pack_command(f'--archive="$archive" --project={project}', args),
  ]


def agent(*args: str) -> str:
  """Returns the shell command that runs an action of the agent in the job's folder."""
  return f"cd {shlex.quote(FOLDER.value)} && " + shlex.join([_PYTHON.value, ".job/agent.py", *args])


def agent_if_installed(action: str) -> str:
  """Returns a shell command that acts on a machine's job, and does nothing if it never had one."""
  return f"[ ! -e {shlex.quote(FOLDER.value)}/.job/agent.py ] || ({agent(action, 'train')})"


def install(default_extra: str) -> str:
  """Returns the shell command that unpacks the archive in a machine's home, and installs it."""
  folder, extra = shlex.quote(FOLDER.value), default_extra if _EXTRA.value is None else _EXTRA.value
  return (
    f"mkdir -p {folder} && rm -f {folder}/.job/*.whl && tar -xzf {ARCHIVE} -C {folder} && "
    f"rm {ARCHIVE} && {agent('install', _PYTHON.value, extra)}"
  )


def start(args: Sequence[str], *variables: str) -> str:
  """Returns the shell command that starts the installed job, with `variables` as NAME=VALUE."""
  return agent("start", "train", "env", *variables, *TRAIN, *args)


def run(make_launcher: Callable[[], Launcher]) -> None:
  """Runs a launcher's command line: `status`, `logs`, `stop`, or the flags of `train` after --."""

  def main(argv: list[str]) -> int:
    launcher, args = make_launcher(), argv[1:]
    try:
      if args == ["logs"]:
        _print_logs(launcher)
      elif args in (["status"], ["stop"]):
        if args == ["stop"]:
          launcher.stop()
        for host, status in enumerate(launcher.status() or [{"state": "none"}]):
          print(json.dumps({"host": host} | status))
      elif any(arg.partition("=")[0] == "--config" for arg in args):
        return _start(launcher, args)
      else:
        raise UserError(
          "Give status, logs or stop; or after --, the flags of `rl4reason train`, such as "
          "--config=NAME."
        )
    except (UserError, OSError) as error:
      print(f"error: {error}", file=sys.stderr)
      return 1
    return 0

  app.run(main)


def _pack_command(output: str, args: Sequence[str]) -> str:
  options = [f"--env={','.join(_ENV.value)}", f"--send_data={_SEND_DATA.value}", "--", *args]
  return f"{shlex.quote(sys.executable)} -m launch.pack {output} {shlex.join(options)}"


def _start(launcher: Launcher, args: Sequence[str]) -> int:
  script = "\n".join(["set -euo pipefail", *launcher.script(args)])
  if status := subprocess.call(["bash", "-c", check_command(args) if _DRY_RUN.value else script]):
    return status
  if _DRY_RUN.value:
    print(script)
  elif not _WAIT.value:
    print("The job was submitted, and may yet fail. Ask for its `status`.")
  else:
    try:
      _wait_for_first_step(launcher)
    except KeyboardInterrupt:
      print("The job goes on. Ask for its `status`, or `stop` it.", file=sys.stderr)
      return 130
  return 0


def _wait_for_first_step(launcher: Launcher) -> None:
  print("Waiting for the first step. Ctrl-C leaves the job running.", file=sys.stderr)
  pause = 0.2
  while True:
    statuses = launcher.status()
    states = {status["state"] for status in statuses}
    if states - {"queued", "running", "finished"}:
      _print_logs(launcher)
      launcher.stop()  # The other hosts would wait minutes for the one that failed.
      raise UserError("The job ended with an error. Its log is above.")
    if states == {"finished"}:
      print("The job has finished.")
      return
    if status := next((x for x in statuses if x.get("step")), None):
      print(f"Started: step {status['step']} of {status['steps']} has run.")
      return
    time.sleep(pause := min(1.3 * pause, 15))


def _print_logs(launcher: Launcher) -> None:
  logs = launcher.logs()
  for host, log in enumerate(logs):
    if log.strip():
      print(f"== host {host}\n" * (len(logs) > 1) + log.rstrip())
