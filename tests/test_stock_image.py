"""Training from a source tree imports no package that it does not use."""

import json
import os
import subprocess
import sys
from pathlib import Path

# None of these comes with jax, flax, optax, orbax, transformers or torch.
ABSENT = "PIL gcsfs google_crc32c latex2sympy2_extended lazy_loader math_verify matplotlib pandas"
ABSENT += " pyarrow sklearn tensorboardX tensorflow_datasets wandb rl4reason.configs"


def test_the_accelerator_benchmark_resumes_a_run_and_reports_each_part_by_itself(tmp_path):
  hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))"
  (tmp_path / "sitecustomize.py").write_text(hide)
  env = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_NUM_CPU_DEVICES": "1"}
  command = [sys.executable, "-m", "benchmarks.speed.accelerator", "--parts=vision,resume"]
  done = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True)
  parts = json.loads(done.stdout)
  assert parts["resume"]["ok"] and parts["resume"]["is_exact"], parts
  assert done.returncode == 1 and "PIL" in parts["vision"]["error"]
