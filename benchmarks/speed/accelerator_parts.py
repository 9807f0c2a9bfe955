"""The parts of `make bench-accelerator`. The one that is named prints its figures as JSON."""

import dataclasses
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import rl4reason
from benchmarks.speed.accelerator_workload import Workload
from rl4reason.runtime import settings
from rl4reason.workdirs.jsonl import read_rows

Figures = dict[str, Any]

# The mean difference in log-probabilities. A wrong cache or position gives ten times as much.
_MAX_LOGPROB_GAPS = {"bfloat16": 0.05, "float32": 1e-3}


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
  """Compares the log-probabilities of the two, in both precisions, on a small random model."""
  workload = dataclasses.replace(Workload.for_platform("cpu"), new_tokens=300)
  gaps = {dtype: _steps(workload, dtype, 1)["logprob_gap"] for dtype in _MAX_LOGPROB_GAPS}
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


def speed() -> Figures:
  """Times the workload's step, after one that compiles."""
  import jax

  figures = _steps(Workload.for_platform(jax.default_backend()), "auto", 2)
  is_right = figures["logprob_gap"] < _MAX_LOGPROB_GAPS[figures["dtype"]]
  return {"ok": is_right and 0 < figures["grad_norm"] < float("inf"), **figures}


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


def _steps(workload: Workload, dtype: Any, count: int) -> Figures:
  """Takes `count` steps with the sizes that `train` would choose. Returns the last's figures."""
  import jax

  from rl4reason.devices.mesh import make_mesh, shard_count
  from rl4reason.devices.properties import chip_of
  from rl4reason.models.architecture import layer_weights
  from rl4reason.models.decoder import Decoder
  from rl4reason.models.hf.config import read_architecture
  from rl4reason.models.precision import compute_dtype
  from rl4reason.models.tokenizer import scratch_tokenizer
  from rl4reason.models.weights import init_params
  from rl4reason.sampling.sampler import sample
  from rl4reason.training.sizing import needs_remat, with_sizes

  arch, mesh = read_architecture(workload.hf_config, "The benchmark's model"), make_mesh()
  # The stop token lies past the known ones, so it comes only where a script forces it.
  stop, rng = arch.vocab_size - 1, np.random.default_rng(0)
  arch, dtype = dataclasses.replace(arch, known_tokens=stop), compute_dtype(dtype, arch, mesh)
  tokenizer = dataclasses.replace(scratch_tokenizer(""), stop_ids=(stop,))
  variables = {"params": init_params(arch, mesh, jax.random.key(0))}
  model = rl4reason.Model(Decoder(arch, dtype), variables, tokenizer, mesh, workload.hf_config, {})
  config = rl4reason.Config()
  config.data.max_prompt_tokens = workload.prompt_tokens
  config.sampling.max_new_tokens = workload.new_tokens
  model = model.with_decoder(remat=needs_remat(model, [config]))
  config = with_sizes(config, model)
  optimizer = rl4reason.make_optimizer(config.optimizer)
  learner = rl4reason.make_learner(
    model, config.objective, optimizer, micro_batch_tokens=config.micro_batch_tokens
  )
  state = learner.init(model)
  jax.tree.map(lambda x: x.delete(), variables)  # The state has its own copy.

  lengths, seconds = workload.lengths(), []
  for step in range(count):
    # A script belongs to a group, so each row is a group. Equal prompts are still shared.
    prompts = rng.integers(stop, size=(workload.prompts, workload.prompt_tokens))
    starts = [
      rl4reason.Group.start(prompt, [()], np.array([-1] * (length - 1) + [stop]))
      for prompt, own in zip(prompts, lengths, strict=True)
      for length in own
    ]
    starts = [dataclasses.replace(start, sampling=config.sampling) for start in starts]
    advantages = [[row % 2 - 0.5] for row in range(lengths.size)]
    started = time.perf_counter()
    sampled = sample(learner.model(state), starts, config.sampling, jax.random.key(step))
    middle = time.perf_counter()
    state, metrics = learner.train_step(state, learner.make_batch(sampled.groups, advantages))
    seconds.append((middle - started, time.perf_counter() - middle))
    print(f"Step {step} took {seconds[-1]} seconds.", file=sys.stderr, flush=True)

  # Each decoding step must read every data shard's weights, and each live prompt and row once.
  weights = (layer_weights(arch) + arch.vocab_size * arch.width) * shard_count(mesh, "batch")
  tokens = (workload.prompt_tokens * lengths.max(1)).sum() + (lengths**2 / 2).sum()
  values = (
    sampled.stats.decode_steps * weights
    + tokens * 2 * arch.layers * arch.kv_heads * arch.head_width
  )
  (sampling, update), chip = seconds[-1], chip_of(jax.devices()[0])
  read_rate = float(values) * np.dtype(dtype).itemsize / sampling
  return {
    "dtype": dtype,
    "kernel": model.kernel,
    "remat": model.decoder.remat,
    "micro_batch_tokens": config.micro_batch_tokens,
    "seconds_first_step": sum(seconds[0]),
    "seconds": sampling + update,
    "seconds_sample": sampling,
    "seconds_update": update,
    "tokens_per_second": sampled.stats.tokens / sampling,
    "mfu": chip and metrics["flops_per_second_update"] / (mesh.size * chip.flops),
    "bandwidth_use": chip and read_rate / (mesh.size * chip.bandwidth),
    "logprob_gap": metrics["logprob_gap"],
    "grad_norm": metrics["grad_norm"],
  }


if __name__ == "__main__":
  logging.basicConfig()
  logging.getLogger("rl4reason").setLevel(logging.INFO)
  print(json.dumps(globals()[sys.argv[1]]()))
