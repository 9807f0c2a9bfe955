"""Submits a run to Slurm, one process a node. The nodes must see this checkout and its .venv.

python -m launch.slurm --nodes=4 --gpus_per_node=8 --time=24:00:00 -- --config=grpo_math_7b
"""

import shlex
from collections.abc import Sequence

from absl import flags

from launch import job

_NODES = flags.DEFINE_integer("nodes", 1, "How many.", 1)
_GPUS = flags.DEFINE_integer("gpus_per_node", 8, "How many.", 1)
_TIME = flags.DEFINE_string("time", "24:00:00", "The time limit.")
_WARNING = flags.DEFINE_integer("warning", 600, "Seconds before it at which to save and stop.", 1)
_SBATCH = flags.DEFINE_multi_string("sbatch", [], "An option such as --partition=gpu.")


def script(args: Sequence[str]) -> list[str]:
  # Each task's own shell fills in its id.
  task = (
    f'exec {job.train(args)} --hosts={_NODES.value} --host-id="$SLURM_PROCID" --coordinator="$1"'
  )
  batch = (
    'first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1); '
    f'srun bash -c {shlex.quote(task)} task "$first:{job.PORT.value}"'
  )
  options = [
    *("--job-name=rl4reason", f"--nodes={_NODES.value}", "--ntasks-per-node=1", "--exclusive"),
    *(f"--gpus-per-node={_GPUS.value}", f"--time={_TIME.value}"),
    *(f"--signal=TERM@{_WARNING.value}", "--requeue", "--open-mode=append", *_SBATCH.value),
  ]
  return [shlex.join(["sbatch", *options, f"--wrap={batch}"])]


if __name__ == "__main__":
  job.run(script)
