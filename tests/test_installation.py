"""A wheel, and a git URL, each install into a new environment. `make test-install` runs these."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.install


def call(*command, cwd):
  env = {name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "JAX_NUM"))}
  done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
  assert done.returncode == 0, done.stderr[-3000:]
  return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_committed_package_trains_the_quick_start(way, tmp_path):
  source, scripts = f"git+{ROOT.as_uri()}", tmp_path / "env/bin"
  call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
  if way == "wheel":
    call(scripts / "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    (source,) = tmp_path.glob("rl4reason-*.whl")
  call(scripts / "pip", "install", "--no-compile", source, cwd=tmp_path)
  assert "torch" not in call(scripts / "pip", "freeze", cwd=tmp_path)
  assert "grpo_quickstart" in call(scripts / "rl4reason", "configs", cwd=tmp_path)
  short = [
    f"--config.{x}" for x in ("steps=1", "evaluation.problems=2", "sampling.max_new_tokens=4")
  ]
  call(scripts / "rl4reason", "train", "--config=grpo_quickstart", *short, cwd=tmp_path)
  assert json.loads((tmp_path / "runs/grpo_quickstart/results.json").read_text())["steps"] == 1
