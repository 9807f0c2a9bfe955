"""Starts a run in the background on this machine, as one process or as several hosts.

python -m launch.local --hosts=2 -- --config=grpo_tiny
python -m launch.local status|logs|stop
"""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from launch import agent, job

_HOSTS = flags.DEFINE_integer("hosts", 1, "How many processes. Several rehearse a larger job.", 1)


class Local(job.AgentLauncher):
  """The `Launcher` that runs this Python in this folder, and so installs and copies nothing."""

  def script(self, args: Sequence[str]) -> list[str]:
    hosts, folder = _HOSTS.value, shlex.quote(job.FOLDER.value)
    commands = [job.check_command(args), f"mkdir -p {folder}"]
    commands += [*map(shlex.join, self.agent_commands("check_idle")), f"rm -rf {folder}/.job"]
    for host in range(hosts):
      cluster = f"--hosts={hosts}", f"--host-id={host}", f"--coordinator=127.0.0.1:{job.PORT.value}"
      train = [sys.executable, "-m", "rl4reason", "train", *args, *cluster]
      commands.append(shlex.join(_agent("start", host, "env", "-C", str(Path.cwd()), *train)))
    return commands

  def agent_commands(self, action: str) -> list[list[str]]:
    started = list(Path(job.FOLDER.value, agent.STATE).glob("train-*.offset"))
    return [_agent(action, host) for host in range(len(started))]


def _agent(action: str, host: int, *args: str) -> list[str]:
  in_folder = "env", "-C", job.FOLDER.value
  return [*in_folder, sys.executable, "-I", agent.__file__, action, f"train-{host}", *args]


if __name__ == "__main__":
  job.run(Local)
