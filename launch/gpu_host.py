"""Copies the checkout to a machine with GPUs over ssh, installs it, and starts a run.

python -m launch.gpu_host --host=USER@MACHINE --gpus=0,1 -- --config=grpo_gsm8k
"""

import shlex
from collections.abc import Sequence

from absl import flags

from launch import job

_HOST = flags.DEFINE_string("host", None, "The machine, as ssh knows it.", required=True)
_GPUS = flags.DEFINE_list("gpus", None, "Which GPUs to use (default: all).")


def script(args: Sequence[str]) -> list[str]:
  host = shlex.quote(_HOST.value)
  visible = f"CUDA_VISIBLE_DEVICES={shlex.quote(','.join(_GPUS.value))} " if _GPUS.value else ""
  return [
    *job.PACK,
    f'scp -- "$archive" {host}:',
    f"ssh -- {host} {shlex.quote(job.install('cuda'))}",
    f"ssh -- {host} {shlex.quote(job.in_background(args, visible))}",
    "echo 'Started. The log is rl4reason-job/train.log on that machine.'",
  ]


if __name__ == "__main__":
  job.run(script)
