"""Copies the checkout to every host of an existing TPU VM slice, installs it, and starts a run.

python -m launch.tpu_vm --tpu=NAME --zone=ZONE --hosts=16 -- --config=grpo_math_7b \\
  --workdir=gs://BUCKET/run
"""

import shlex
from collections.abc import Sequence

from absl import app, flags

from launch import job

_TPU = flags.DEFINE_string("tpu", None, "The slice's name.", required=True)
_ZONE = flags.DEFINE_string("zone", None, "Its zone.", required=True)
_PROJECT = flags.DEFINE_string("project", None, "Its project, if not gcloud's default.")
_HOSTS = flags.DEFINE_integer("hosts", None, "How many hosts it has.", 1, required=True)

_ADDRESS = "@ADDRESS@"


def script(args: Sequence[str]) -> list[str]:
  hosts = _HOSTS.value
  if hosts > 1 and not any(arg.partition("=")[0] == "--workdir" for arg in args):
    raise app.UsageError("The hosts must share a workdir. Add --workdir=gs://BUCKET/FOLDER.")
  name, project = shlex.quote(_TPU.value), [f"--project={_PROJECT.value}"] if _PROJECT.value else []

  def gcloud(verb: str) -> str:
    return shlex.join(
      ["gcloud", "compute", "tpus", "tpu-vm", verb, f"--zone={_ZONE.value}", *project]
    )

  def ssh(worker: int | str, command: str) -> str:
    quoted = shlex.quote(command).replace(_ADDRESS, """'"${addresses[0]}"'""")
    return f"{gcloud('ssh')} {name} --worker={worker} --command={quoted}"

  cluster = [f"--hosts={hosts}", f"--coordinator={_ADDRESS}:{job.PORT.value}"]
  return [
    f"found=$({gcloud('describe')} {name} --format='value(networkEndpoints[].ipAddress)')",
    "IFS=';' read -ra addresses <<<\"$found\"",
    f"[ ${{#addresses[@]}} = {hosts} ] || "
    '{ echo "It has ${#addresses[@]} hosts." >&2; exit 1; }',
    *job.PACK,
    f'{gcloud("scp")} "$archive" {name}: --worker=all',
    ssh("all", job.install("tpu")),
    "starts=()",
    *(
      ssh(i, job.in_background([*args, *cluster, f"--host-id={i}"])) + " & starts+=($!)"
      for i in range(hosts)
    ),
    'for start in "${starts[@]}"; do wait "$start"; done',
    "echo 'Started. The log is rl4reason-job/train.log on worker 0.'",
  ]


if __name__ == "__main__":
  job.run(script)
