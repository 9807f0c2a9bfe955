"""Submits a run to Slurm, with one process on each node. The nodes must see this folder.

python -m launch.slurm --nodes=4 --gpus_per_node=8 --time=24:00:00 -- --config=grpo_math_7b
python -m launch.slurm status|logs|stop
"""

import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from launch import agent, job
from rl4reason.devices.hardware import installed_versions
from rl4reason.runtime.errors import UserError

_NODES = flags.DEFINE_integer("nodes", 1, "How many nodes to ask for.", 1)
_GPUS = flags.DEFINE_integer("gpus_per_node", 8, "How many GPUs to ask for on each.", 1)
_TIME = flags.DEFINE_string("time", "24:00:00", "The time limit.")
_WARNING = flags.DEFINE_integer("warning", 600, "Seconds before it at which to save and stop.", 1)
_SBATCH = flags.DEFINE_multi_string("sbatch", [], "An option such as --partition=gpu.")
_JOB = flags.DEFINE_integer("job", None, "The job for status, logs or stop (default: the latest).")


class Slurm:
  """The `Launcher` for a Slurm cluster. Each job's log path and exit status are kept in files."""

  def __init__(self) -> None:
    self._state = Path(job.FOLDER.value, agent.STATE)

  def script(self, args: Sequence[str]) -> list[str]:
    state = shlex.quote(str(self._state))
    if any("cuda" in name for name in installed_versions()):
      setup, program = [job.check_command(args)], [sys.executable, "-m", "rl4reason", "train"]
    else:
      # This Python would use the CPU, so the job gets its own. A login node cannot tell which
      # driver the others have, and CUDA 12 suits them all.
      setup = [*job.pack_commands(args, project=False), f'mv "$archive" {job.ARCHIVE}']
      setup.append(f"({job.install('cuda12')})")
      program = [f"{job.FOLDER.value}/{job.TRAIN[0]}", "train"]
    # A host that exits first must not have the others killed while they are saving.
    step = shlex.join(["srun", "--kill-on-bad-exit=0", *program, *args])
    batch = (
      f"JAX_COORDINATOR_PORT={job.PORT.value} {step}; "
      f'status=$?; echo $status >{state}/"$SLURM_JOB_ID.exit"; exit $status'
    )
    options = [
      *("--job-name=rl4reason", f"--nodes={_NODES.value}", "--ntasks-per-node=1", "--exclusive"),
      *(f"--gpus-per-node={_GPUS.value}", f"--time={_TIME.value}", "--parsable"),
      *(f"--signal=TERM@{_WARNING.value}", "--requeue", "--open-mode=append", *_SBATCH.value),
    ]
    return [
      *setup,
      f"mkdir -p {state}",
      f"id=$({shlex.join(['sbatch', *options, f'--wrap={batch}'])} | cut -d';' -f1)",
      f'echo "$id" >{state}/latest',
      f'scontrol show job "$id" >{state}/"$id.job"',
      'echo "Submitted job $id." >&2',
    ]

  def status(self) -> list[job.Status]:
    number = self._number()
    queued, ended = _queue_state(number), self._state / f"{number}.exit"
    code = int(ended.read_text()) if ended.exists() and not queued else None
    state = "queued" if queued == "PENDING" else "running" if queued else agent.state_of(code)
    return [{"job": number, "state": state, "exit_status": code} | agent.progress(self._log())]

  def logs(self) -> list[str]:
    return [agent.last_lines(self._log())]

  def stop(self) -> None:
    number = self._number()
    if not (queued := _queue_state(number)):
      return
    if queued == "PENDING":
      (self._state / f"{number}.exit").write_text("143")
    # A plain scancel would kill a running job within seconds, before it has saved.
    job.output_of(["scancel", *([] if queued == "PENDING" else ["--signal=TERM"]), str(number)])
    while _queue_state(number):
      time.sleep(1)

  def _number(self) -> int:
    latest = self._state / "latest"
    number = _JOB.value or (int(latest.read_text()) if latest.exists() else 0)
    if not (self._state / f"{number}.job").exists():
      raise UserError("No such job was submitted from this folder.")
    return number

  def _log(self) -> str:
    path = re.search(r"StdOut=(.+)", (self._state / f"{self._number()}.job").read_text())
    return agent.read_end(Path(path[1].replace("%j", str(self._number())))) if path else ""


def _queue_state(number: int) -> str:
  """Returns a job's state, such as PENDING, or "" once it has left the queue."""
  command = ["squeue", "--noheader", f"--jobs={number}", "--format=%T"]
  done = subprocess.run(command, capture_output=True, text=True)
  if done.returncode and "Invalid job id" not in done.stderr:
    raise UserError(f"squeue failed: {done.stderr.strip()}")
  return done.stdout.strip()


if __name__ == "__main__":
  job.run(Slurm)
