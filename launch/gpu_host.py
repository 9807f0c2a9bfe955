"""Copies this project to a machine with GPUs over ssh, installs it, and starts a run.

python -m launch.gpu_host --host=USER@MACHINE --gpus=0,1 -- --config=grpo_gsm8k
python -m launch.gpu_host --host=USER@MACHINE status|logs|stop
"""

import shlex
from collections.abc import Sequence

from absl import flags

from launch import job

_HOST = flags.DEFINE_string("host", None, "The machine, as ssh knows it.", required=True)
_GPUS = flags.DEFINE_list("gpus", None, "Which GPUs to use (default: all).")


class GpuHost(job.AgentLauncher):
  """The `Launcher` for one machine that ssh reaches."""

  def script(self, args: Sequence[str]) -> list[str]:
    visible = [f"CUDA_VISIBLE_DEVICES={','.join(_GPUS.value)}"] if _GPUS.value else []
    return [
      *job.pack_commands(args),
      shlex.join(_ssh(job.agent_if_installed("check_idle"))),
      f'scp -- "$archive" {shlex.quote(_HOST.value)}:',
      shlex.join(_ssh(job.install("auto"))),
      shlex.join(_ssh(job.start(args, *visible))),
    ]

  def agent_commands(self, action: str) -> list[list[str]]:
    return [_ssh(job.agent_if_installed(action))]


def _ssh(command: str) -> list[str]:
  return ["ssh", "--", _HOST.value, command]


if __name__ == "__main__":
  job.run(GpuHost)
