"""The parts of `make bench-accelerator`. The one that is named prints lines of JSON."""

import dataclasses
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rl4reason
from benchmarks.speed.accelerator_workload import Workload
from rl4reason.runtime import settings
from rl4reason.workdirs.jsonl import read_rows

Figures = dict[str, Any]

# The mean difference in log-probabilities. A wrong cache or position gives ten times as much.
_MAX_LOGPROB_GAPS = {"bfloat16": 0.05, "float16": 0.01, "float32": 1e-3}


def devices() -> Figures:
  """Describes the devices, and fails if JAX cannot use the machine's accelerator."""
  import jax

  from rl4reason.devices.hardware import installed_versions
  from rl4reason.devices.properties import check_devices

  found = check_devices()
  return {"ok": True, "devices": found, "platform": jax.default_backend()} | installed_versions()


def kernels() -> Figures:
  """Compares each attention kernel for packs with plain attention."""
  check = rl4reason.doctor()["checks"]["kernels"]
  return {"ok": check["ok"], "detail": check["detail"]}


def sampler_against_trainer() -> Figures:
  """Compares the log-probabilities of the two, in each precision, on a small random model."""
  from benchmarks.speed.accelerator_speed import Trainer

  workload = dataclasses.replace(Workload.for_platform("cpu"), new_tokens=300)
  gaps = {dtype: Trainer(workload, dtype).step(0)["logprob_gap"] for dtype in _MAX_LOGPROB_GAPS}
  return {"ok": all(gaps[x] < _MAX_LOGPROB_GAPS[x] for x in gaps), "logprob_gaps": gaps}


def grpo_tiny() -> Figures:
  """Trains `grpo_tiny`, which must learn its task."""
  results, _ = _train("grpo_tiny", {})
  return {"ok": results["accuracy_after"] > 0.8, "accuracy": results["accuracy_after"]}


def es_tiny() -> Figures:
  """Trains `es_tiny`, which must improve on its start."""
  results, _ = _train("es_tiny", {})
  before, after = results["accuracy_before"], results["accuracy_after"]
  return {"ok": after > before + 0.2, "accuracy_before": before, "accuracy": after}


def matwm_tiny() -> Figures:
  """Trains the first steps of `matwm_tiny`, in which the world model's loss must fall."""
  _, rows = _train("matwm_tiny", {"steps": 4, "evaluation.final_episodes": 4})
  first, last = rows[0]["loss"], rows[-1]["loss"]
  return {"ok": last < first, "first_loss": first, "last_loss": last}


def vision() -> Figures:
  """Trains a vision model on traces, and then takes a step of RL in an environment that draws."""
  stages = [rl4reason.Stage("sft", {"method": "sft", "optimizer.learning_rate": 1e-2})]
  stages.append(rl4reason.Stage("rl", steps=1))
  _, rows = _train("vilasr_tiny", {"stages": stages, "steps": 5, "data.eval": None})
  first, last, tokens = rows[0]["loss"], rows[-2]["loss"], rows[-1]["generated_tokens"]
  return {"ok": last < first and tokens > 0, "first_loss": first, "last_loss": last}


def resume() -> Figures:
  """Stops a run halfway and resumes it, which must give the metrics of an unbroken run."""
  changes = {"steps": 4, "data.eval": None}
  _, whole = _train("grpo_tiny", changes)
  _, resumed = _train("grpo_tiny", changes | {"steps": 2}, changes)
  expected, found = ([[x["reward"], x["grad_norm"]] for x in rows] for rows in (whole, resumed))
  # A GPU's atomic sums may round in another order.
  return {"ok": bool(np.allclose(found, expected, rtol=1e-2)), "is_exact": found == expected}


def speed() -> Iterator[Figures]:
  """Times the workload's steps, then top-p and partial rollouts. Each result adds to the last."""
  import jax

  from benchmarks.speed.accelerator_speed import Trainer

  trainer = Trainer(Workload.for_platform(jax.default_backend()), "auto")
  steps = [trainer.step(seed) for seed in (0, 0)]
  is_right = steps[-1]["logprob_gap"] < _MAX_LOGPROB_GAPS[steps[-1]["dtype"]]
  figures = {"ok": is_right and 0 < steps[-1]["grad_norm"] < float("inf"), **steps[-1]}
  yield (figures := figures | {"seconds_first_step": steps[0]["seconds"]})
  yield (figures := figures | {"seconds_sample_with_top_p": trainer.seconds_with_top_p(0.95)})
  steps += [trainer.step(seed) for seed in (1, 2, 3)]  # Other lengths may need other programs.
  yield (figures := figures | {"programs_by_step": [x["programs"] for x in steps]})
  yield figures | {"by_staleness": trainer.with_partial_rollouts()}


def long_update() -> Figures:
  """Times an update on one sequence of 16,384 tokens, for Qwen3-0.6B's shape."""
  import jax

  from benchmarks.speed.accelerator_speed import Trainer

  figures = Trainer(Workload.long_update(jax.default_backend()), "auto").update_alone()
  return {"ok": 0 < figures["grad_norm"] < float("inf"), **figures}


def plain_loop() -> Figures:
  """Times the same step in plain transformers."""
  from benchmarks.speed.plain_loop import time_step

  platform = os.environ["RL4REASON_BENCHMARK_PLATFORM"]
  return {"ok": True, **time_step(Workload.for_platform(platform), platform)}


def _train(name: str, *runs: dict[str, Any]) -> tuple[Figures, list[Figures]]:
  """Trains a config once for each set of changes, in one workdir. Returns results and metrics."""
  with tempfile.TemporaryDirectory() as workdir:
    for changes in runs:
      config = rl4reason.load_config(name)
      settings.override(config, {"logging.tensorboard": False, "logging.pictures": False} | changes)
      results = rl4reason.train(config, workdir)
    return results, read_rows(Path(workdir, "metrics.jsonl"))


if __name__ == "__main__":
  logging.basicConfig()
  logging.getLogger("rl4reason").setLevel(logging.INFO)
  found = globals()[sys.argv[1]]()
  for figures in [found] if isinstance(found, dict) else found:
    print(json.dumps(figures), flush=True)
