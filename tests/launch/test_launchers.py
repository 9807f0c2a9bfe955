"""The launchers run for real, against stand-ins that treat local folders as the other machines.

tests/isolated/test_hosts.py launches real training.
"""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from launch import agent
from launch.wheel import installed_wheel

ROOT = Path(__file__).parents[2]
AWKWARD = '--config.prompt.instruction= it\'s "$(touch oops)" \\boxed{} & more'
TRAIN = ["--config=grpo_tiny", "--workdir=gs://bucket/run", AWKWARD]
FLAGS = {
  "tpu_vm": ["--tpu=pod", "--zone=somewhere", "--hosts=2"],
  "gpu_host": ["--host=me@box", "--gpus=2,3", "--extra=cuda"],
  "slurm": ["--nodes=2", "--sbatch=--partition=gpu"],
}
STAND_INS = {
  "gcloud": """workers=${7#--worker=}; [ "$workers" = all ] && workers='0 1'
    case $4 in
    describe) echo '10.0.0.7;10.0.0.8';;
    scp) for n in 0 1; do cp "$6" "$REMOTE/$n"; done;;
    ssh) for n in $workers; do (cd "$REMOTE/$n"; remote "${8#--command=}") || exit; done;;
    esac""",
  "scp": 'cp "$2" "$REMOTE/0"',
  "ssh": 'cd "$REMOTE/0"; remote "$3"',
  "remote": 'unset HF_TOKEN; bash -c "$1"',
  "sbatch": """last=${*: -1}
    SLURM_JOB_ID=7 setsid sh -c "${last#--wrap=}" >slurm-7.out 2>&1 & echo $! >batch; echo 7""",
  "scontrol": 'echo "   StdOut=$PWD/slurm-7.out"',
  "squeue": "[ -e rl4reason-job/.job/7.exit ] || echo RUNNING",
  "scancel": '[ "$1" = --signal=TERM ] && kill "$(cat pid)"',
  "srun": 'shift; "$@"',
  "fake-python": """[ "$2" = venv ] || exec "$PYTHON" "$@"
    mkdir -p .venv/bin; cp "$BIN/rl4reason" "$BIN/fake-pip" .venv/bin; mv .venv/bin/{fake-,}pip""",
  "fake-pip": 'echo "$@" >>pip.log',
  "rl4reason": """echo $$ >pid; env >env; printf "%s\\n" "$@" >args
    [ -e "$REMOTE/broken" ] && { echo 'error: No TPU.'; exit 1; }
    trap 'echo Saved.; exit 143' TERM
    [ "$TPU_WORKER_ID" = 0 ] || echo 'step 1/60 |#  | 00:01 spent'
    for _ in {1..600}; do sleep 0.1; done""",
}


@pytest.fixture
def launch(tmp_path):
  project, remote, folder = (tmp_path / name for name in ("project", "remote", "bin"))
  for path in (project, remote / "0", remote / "1", folder):
    path.mkdir(parents=True)
  for name, text in STAND_INS.items():
    (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
    (folder / name).chmod(0o755)
  env = os.environ | {"REMOTE": str(remote), "BIN": str(folder)}
  env["PYTHONPATH"] += f":{ROOT}"
  env |= {"PATH": f"{folder}:{env['PATH']}", "PYTHON": sys.executable}
  (tmp_path / "token").write_text("hf_secret")  # As `hf auth login` stores it.
  env = {name: x for name, x in env.items() if name != "HF_TOKEN"}
  env["HF_TOKEN_PATH"] = str(tmp_path / "token")

  def launch(name, *args):
    command = [sys.executable, "-m", f"launch.{name}", *FLAGS[name], "--python=fake-python", *args]
    return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)

  return launch


def states(result):
  return [json.loads(line)["state"] for line in result.stdout.splitlines()]


def test_a_slice_is_started_inspected_and_stopped(launch, tmp_path):
  assert states(launch("tpu_vm", "status")) == ["none"] * 2
  started = launch("tpu_vm", "--", *TRAIN)
  assert "Started: step 1 of 60" in started.stdout, started.stderr  # Though not worker 0's.
  for worker in "01":
    folder = tmp_path / "remote" / worker / "rl4reason-job"
    assert (folder / "args").read_text().splitlines() == ["train", *TRAIN]
    variables = (folder / "env").read_text().splitlines()
    assert {"TPU_WORKER_HOSTNAMES=10.0.0.7,10.0.0.8", f"TPU_WORKER_ID={worker}"} < {*variables}
    assert "hf_secret" not in str(variables) and ".whl[tpu,gcs]" in (folder / "pip.log").read_text()
  assert states(launch("tpu_vm", "status")) == ["running"] * 2
  assert states(launch("tpu_vm", "stop")) == ["stopped"] * 2
  assert launch("tpu_vm", "logs").stdout.count("Saved.") == 2


def test_a_slurm_job_gets_a_cuda_environment(launch, tmp_path):
  started = launch("slurm", "--", *TRAIN)
  assert "Started: step 1 of 60" in started.stdout, started.stderr
  assert (tmp_path / "project/args").read_text().splitlines() == ["train", *TRAIN]
  assert ".whl[cuda12,gcs]" in (tmp_path / "project/rl4reason-job/pip.log").read_text()
  assert states(launch("slurm", "stop")) == ["stopped"]
  assert "Saved." in launch("slurm", "logs").stdout


def test_a_job_gets_its_data_and_token_but_no_keys_and_its_failure_is_shown(launch, tmp_path):
  project, sent = tmp_path / "project", tmp_path / "remote/0/rl4reason-job"
  row = {"question": "What is this?", "answer": "1", "image": "pictures/a.png"}
  config = "import rl4reason\nopen('.env').close()\ndef get_config():\n"
  config += "  return rl4reason.load_config('grpo_gsm8k')"
  files = {".env": "K=1", "prod.env": "K=1", "id_rsa": "", "project.json": '{"private_key": "k"}'}
  files |= {"mine.py": config, ".gitignore": "data/", "data/other.jsonl": "{}", "new.py": ""}
  files |= {"data/train.jsonl": json.dumps(row), "../far/test.jsonl": json.dumps(row)}
  for name, text in files.items():
    (project / name).parent.mkdir(exist_ok=True)
    (project / name).write_text(text)
  for folder in (project / "data/pictures", tmp_path / "far/pictures"):
    folder.mkdir()
    Image.new("RGB", (4, 4)).save(folder / "a.png")
  subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
  (tmp_path / "remote/broken").touch()

  data = "--config.data.train=data/train.jsonl", "--config.data.eval=../far/test.jsonl"
  result = launch("gpu_host", "--", "--config=mine.py", *data)
  assert result.returncode == 1 and "error: No TPU." in result.stdout, result.stderr
  assert "Started" not in result.stdout and ".env" in result.stderr
  arrived = {name for name in files if (sent / name).exists()}
  assert arrived == {"mine.py", "new.py", "data/train.jsonl"}
  moved = sent / (sent / "args").read_text().split("--config.data.eval.path=")[1].strip()
  assert moved.with_name("pictures").joinpath("a.png").exists() and moved.is_relative_to(sent)
  assert (sent / "data/pictures/a.png").exists()
  variables = (sent / "env").read_text().splitlines()
  assert {"HF_TOKEN=hf_secret", "CUDA_VISIBLE_DEVICES=2,3"} < {*variables}
  stored = [x for x in (tmp_path / "remote").rglob("*") if x.is_file() and x.name != "env"]
  assert not any(b"hf_secret" in x.read_bytes() or x.suffix == ".gz" for x in stored)


def test_a_dry_run_prints_a_valid_script_and_does_nothing(launch, tmp_path):
  result = launch("tpu_vm", "--dry_run", "--", *TRAIN)
  assert result.returncode == 0 and "rl4reason train --config=grpo_tiny" in result.stdout
  assert subprocess.run(["bash", "-n"], input=result.stdout, text=True).returncode == 0
  assert not any((tmp_path / "remote").glob("*/*"))


def test_mistakes_are_refused_before_anything_is_copied(launch, tmp_path):
  assert "Did you mean 'steps'" in launch("gpu_host", "--", *TRAIN, "--config.stepz=3").stderr
  missing = launch("slurm", "--", *TRAIN, "--config.data.train=absent.jsonl")
  assert missing.returncode == 1 and "no file or folder absent.jsonl" in missing.stderr
  assert "must share a workdir" in launch("tpu_vm", "--", TRAIN[0], "--workdir=runs/a").stderr
  assert "--config=NAME" in launch("slurm").stderr
  assert not any((tmp_path / "remote").glob("*/*")) and not any((tmp_path / "project").iterdir())


def test_a_running_job_is_not_replaced_and_an_old_log_is_no_progress(tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  Path("train.log").write_text("step 9/60 |#  | 00:01 spent\n")
  agent.start("train", "sleep", "60")
  with pytest.raises(SystemExit, match="A job is running"):
    agent.start("train", "true")
  agent.stop("train")
  agent.status("train")
  assert json.loads(capsys.readouterr().out).items() >= {"state": "stopped", "step": None}.items()


def test_the_wheel_holds_the_code_the_configs_and_the_extras(tmp_path):
  name, content = installed_wheel()
  (tmp_path / name).write_bytes(content)
  with zipfile.ZipFile(tmp_path / name) as wheel:
    assert {"rl4reason/__init__.pyi", "rl4reason/configs/grpo_tiny.py"} < {*wheel.namelist()}
    metadata = wheel.read(name.replace("-py3-none-any.whl", ".dist-info/METADATA"))
  assert b"Requires-Dist: jax[tpu]" in metadata and installed_wheel()[1] == content
