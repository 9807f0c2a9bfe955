"""Copies this project to every host of an existing TPU VM slice, installs it, and starts a run.

python -m launch.tpu_vm --tpu=NAME --zone=ZONE --hosts=16 -- --config=grpo_math_7b \\
  --workdir=gs://BUCKET/run
python -m launch.tpu_vm --tpu=NAME --zone=ZONE --hosts=16 status|logs|stop
"""

import shlex
from collections.abc import Sequence

from absl import flags

from launch import job
from rl4reason.cli import train
from rl4reason.cli.main import parse_command
from rl4reason.runtime.errors import UserError

_TPU = flags.DEFINE_string("tpu", None, "The slice's name.", required=True)
_ZONE = flags.DEFINE_string("zone", None, "Its zone.", required=True)
_PROJECT = flags.DEFINE_string("project", None, "Its project, if not gcloud's default.")
_HOSTS = flags.DEFINE_integer("hosts", None, "How many hosts it has.", 1, required=True)

_ADDRESSES = "@ADDRESSES@"  # The script puts the workers' addresses in its place.


class TpuVm(job.AgentLauncher):
  """The `Launcher` for the workers of a TPU slice, which gcloud reaches."""

  def script(self, args: Sequence[str]) -> list[str]:
    hosts, name = _HOSTS.value, shlex.quote(_TPU.value)
    # An absolute path may be a network folder. The hosts check that when they start.
    if hosts > 1 and not (parse_command(train, args).workdir or "").startswith(("gs://", "/")):
      raise UserError("The hosts must share a workdir. Add --workdir=gs://BUCKET/FOLDER.")

    def start(worker: int) -> str:
      # JAX's detection of clusters reads these.
      cluster = f"TPU_WORKER_HOSTNAMES={_ADDRESSES}", f"TPU_WORKER_ID={worker}"
      variables = [*cluster, f"JAX_COORDINATOR_PORT={job.PORT.value}"] if hosts > 1 else []
      command = shlex.join(_ssh(worker, job.start(args, *variables)))
      return command.replace(_ADDRESSES, """'"${found//;/,}"'""", hosts > 1) + " & starts+=($!)"

    return [
      *job.pack_commands(args),
      f"found=$({shlex.join(_gcloud('describe'))} {name} "
      "--format='value(networkEndpoints[].ipAddress)')",
      "IFS=';' read -ra addresses <<<\"$found\"",
      f"[ ${{#addresses[@]}} = {hosts} ] || "
      '{ echo "It has ${#addresses[@]} hosts." >&2; exit 1; }',
      shlex.join(_ssh("all", job.agent_if_installed("check_idle"))),
      f'{shlex.join(_gcloud("scp"))} "$archive" {name}: --worker=all',
      shlex.join(_ssh("all", job.install("tpu"))),
      "starts=()",
      *map(start, range(hosts)),
      'for start in "${starts[@]}"; do wait "$start"; done',
    ]

  def agent_commands(self, action: str) -> list[list[str]]:
    return [_ssh(worker, job.agent_if_installed(action)) for worker in range(_HOSTS.value)]


def _gcloud(verb: str) -> list[str]:
  project = [f"--project={_PROJECT.value}"] if _PROJECT.value else []
  return ["gcloud", "compute", "tpus", "tpu-vm", verb, f"--zone={_ZONE.value}", *project]


def _ssh(worker: int | str, command: str) -> list[str]:
  return [*_gcloud("ssh"), _TPU.value, f"--worker={worker}", f"--command={command}"]


if __name__ == "__main__":
  job.run(TpuVm)
