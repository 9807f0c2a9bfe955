"""The scripts run for real, against stand-ins that treat a local folder as the other machine."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
AWKWARD = '--config.prompt.instruction= it\'s "$(touch oops)" \\boxed{} & more'
TRAIN = ["--config=grpo_tiny", "--workdir=gs://bucket/run", AWKWARD]
FLAGS = {
  "tpu_vm": ["--tpu=pod", "--zone=somewhere", "--hosts=2"],
  "gpu_host": ["--host=me@box", "--gpus=2,3"],
  "slurm": ["--nodes=2", "--sbatch=--partition=gpu"],
}
STAND_INS = {
  "gcloud": """case $4 in
    describe) echo '10.0.0.7;10.0.0.8';;
    scp) cp "$6" "$REMOTE";;
    ssh) cd "$REMOTE"; bash -c "${8#--command=}";;
    esac""",
  "scp": 'cp "$2" "$REMOTE"',
  "ssh": 'cd "$REMOTE"; bash -c "$3"',
  "sbatch": 'last=${*: -1}; cd "$REMOTE"; fake-python; sh -c "${last#--wrap=}"',
  "scontrol": "printf 'node1\\nnode2\\n'",
  "srun": 'for id in 0 1; do SLURM_PROCID=$id "$@"; done',
  "fake-python": 'd=.venv/bin; mkdir -p $d; cp "$BIN/rl4reason" $d; ln -sf /bin/true $d/pip',
  "rl4reason": 'printf "%s\\n" "$CUDA_VISIBLE_DEVICES" "$@" >"$REMOTE/$$"; mv "$REMOTE/$$"{,.args}',
}


@pytest.fixture
def launch(tmp_path):
  checkout, remote, folder = (tmp_path / name for name in ("checkout", "remote", "bin"))
  for path in (checkout, remote, folder):
    path.mkdir()
  for name, text in STAND_INS.items():
    (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
    (folder / name).chmod(0o755)
  subprocess.run(["git", "init", "--quiet"], cwd=checkout, check=True)
  (checkout / "my data.jsonl").write_text("{}")
  env = os.environ | {"PYTHONPATH": str(ROOT), "REMOTE": str(remote), "BIN": str(folder)}
  env |= {"PATH": f"{folder}:{env['PATH']}", "CUDA_VISIBLE_DEVICES": ""}

  def launch(name, *flags, train=TRAIN):
    command = [sys.executable, "-m", f"launch.{name}", *FLAGS[name], "--python=fake-python", *flags]
    return subprocess.run(
      [*command, "--", *train], cwd=checkout, env=env, capture_output=True, text=True
    )

  return launch


def started(remote, count):
  deadline = time.monotonic() + 30
  while len(files := list(remote.glob("*.args"))) < count and time.monotonic() < deadline:
    time.sleep(0.02)
  return sorted(path.read_text().splitlines() for path in files)


@pytest.mark.parametrize("name", FLAGS)
def test_a_dry_run_prints_a_valid_script_and_does_nothing(launch, tmp_path, name):
  result = launch(name, "--dry_run")
  assert result.returncode == 0 and "rl4reason train --config=grpo_tiny" in result.stdout
  assert subprocess.run(["bash", "-n"], input=result.stdout, text=True).returncode == 0
  assert not any((tmp_path / "remote").iterdir())


@pytest.mark.parametrize(("name", "first"), [("tpu_vm", "10.0.0.7"), ("slurm", "node1")])
def test_each_host_gets_the_same_arguments_and_its_own_id(launch, tmp_path, name, first):
  assert launch(name).returncode == 0
  runs = started(tmp_path / "remote", 2)
  assert [run[1:5] for run in runs] == [["train", *TRAIN]] * 2
  assert [set(run[5:]) for run in runs] == [
    {"--hosts=2", f"--host-id={i}", f"--coordinator={first}:8476"} for i in range(2)
  ]


def test_a_gpu_host_gets_uncommitted_files_and_the_chosen_gpus(launch, tmp_path):
  assert launch("gpu_host").returncode == 0
  assert started(tmp_path / "remote", 1) == [["2,3", "train", *TRAIN]]
  assert (tmp_path / "remote/rl4reason-job/my data.jsonl").exists()


def test_mistakes_are_refused_before_anything_is_copied(launch, tmp_path):
  assert "It has 2 hosts" in launch("tpu_vm", "--hosts=3").stderr
  assert "must share a workdir" in launch("tpu_vm", train=TRAIN[:1]).stderr
  assert "--config=NAME" in launch("slurm", train=[]).stderr
  assert not any((tmp_path / "remote").iterdir())


def test_uncommitted_keys_stay_here(launch, tmp_path):
  files = {".env": "K=1", "prod.env": "K=1", "id_rsa": "", "project.json": '{"private_key": "k"}'}
  for name, text in files.items():
    (tmp_path / "checkout" / name).write_text(text)
  assert ".env" in launch("gpu_host").stderr
  sent = {path.name for path in (tmp_path / "remote/rl4reason-job").iterdir()}
  assert "my data.jsonl" in sent and not sent & files.keys()
