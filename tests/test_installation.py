"""A wheel, a git URL and each notebook install into new environments: `make test-install`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.install


def call(*command, cwd):
  ours = ("PYTHON", "JAX_NUM", "XLA_FLAGS")  # Another jaxlib may not know the tests' flags.
  env = {name: x for name, x in os.environ.items() if not name.startswith(ours)}
  done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
  assert done.returncode == 0, done.stderr[-3000:]
  return done.stdout


@pytest.mark.parametrize("python", ["python3.11", "python3.15"])  # The oldest and the newest.
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_committed_package_trains_the_quick_start(way, python, tmp_path):
  if not shutil.which(python):
    pytest.skip(f"{python} is not installed.")
  source, scripts = f"git+{ROOT.as_uri()}", tmp_path / "env/bin"
  call(python, "-m", "venv", "env", cwd=tmp_path)
  if way == "wheel":
    call(scripts / "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    (source,) = tmp_path.glob("rl4reason-*.whl")
  call(scripts / "pip", "install", "--no-compile", source, cwd=tmp_path)
  assert "torch" not in call(scripts / "pip", "freeze", cwd=tmp_path)
  assert "grpo_quickstart" in call(scripts / "rl4reason", "configs", cwd=tmp_path)
  launcher = "-m", "launch.gpu_host", "--host=box", "--dry_run", "--", "--config=grpo_tiny"
  assert "train --config=grpo_tiny" in call(scripts / "python", *launcher, cwd=tmp_path)
  short = [
    f"--config.{x}" for x in ("steps=1", "evaluation.problems=2", "sampling.max_new_tokens=4")
  ]
  call(scripts / "rl4reason", "train", "--config=grpo_quickstart", *short, cwd=tmp_path)
  assert json.loads((tmp_path / "runs/grpo_quickstart/results.json").read_text())["steps"] == 1


# What Colab's GPU runtime pins, of the packages that matter here. Its own Python is 3.13.
COLAB = ["jax==0.7.2", "jaxlib==0.7.2", "jax-cuda12-plugin==0.7.2", "flax==0.11.2", "numpy==2.1.3"]
COLAB += ["ipykernel==6.17.1", "ipython==7.34.0", "matplotlib==3.10.0", "nbclient==0.10.4"]
# Colab imports NumPy before the first cell.
RUN_NOTEBOOK = """
import sys, nbclient, nbformat
notebook = nbformat.read(sys.argv[1], 4)
notebook.cells.insert(0, nbformat.v4.new_code_cell("import numpy"))
nbclient.execute(notebook, timeout=1800)
nbformat.write(notebook, "executed.ipynb")
"""


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
  if not (python := shutil.which("python3.13")):
    pytest.skip("Colab's environment needs python3.13.")
  folder = tmp_path_factory.mktemp("colab")
  call(python, "-m", "venv", folder, cwd=folder)
  call(folder / "bin/pip", "install", "--no-compile", *COLAB, cwd=folder)
  return folder / "bin"


@pytest.mark.parametrize("path", sorted(ROOT.glob("colabs/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_installs_itself_beside_colabs_packages(colab, path, tmp_path, monkeypatch):
  monkeypatch.setenv("SHORT", "1")
  monkeypatch.setenv("RL4REASON_SOURCE", f"git+{ROOT.as_uri()}")
  monkeypatch.setenv("PATH", f"{colab}:{os.environ['PATH']}")
  call(colab / "pip", "uninstall", "--yes", "rl4reason", cwd=tmp_path)
  call(colab / "python", "-c", RUN_NOTEBOOK, path, cwd=tmp_path)
  shown = (tmp_path / "executed.ipynb").read_text()
  assert "devices: ok" in shown and "versions: ok" in shown and "kernels: ok" in shown
  assert any(tmp_path.glob("runs/**/results.json"))
  listed = json.loads(call(colab / "pip", "list", "--format=json", cwd=tmp_path))
  versions = {x["name"].replace("_", "-"): x["version"] for x in listed}
  assert versions["jax-cuda12-plugin"] == versions["jaxlib"] != "0.7.2"
