"""A self-check and a speed test of this machine's GPUs or TPU, on random weights and offline.

On a CPU it runs in a shrunken form. It fails if a check does.
"""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import rl4reason
from benchmarks.record import ROOT, record
from rl4reason.models.cost import layer_weights
from rl4reason.models.decoder import Decoder
from rl4reason.models.hf_config import read_architecture
from rl4reason.models.model import Model
from rl4reason.models.packed.prefix_tree import attend_packed
from rl4reason.models.published import HF_CONFIGS
from rl4reason.models.tokenizer import scratch_tokenizer
from rl4reason.models.weights import init_params
from rl4reason.rollouts.groups import Group
from rl4reason.runtime.devices import chip_of, memory_bytes
from rl4reason.runtime.mesh import make_mesh, shard_count
from rl4reason.sampling.packing import pack
from rl4reason.sampling.sampler import sample

_RECORD = flags.DEFINE_bool("record", True, "Also write the figures to benchmarks/results.")

_SHAPE = HF_CONFIGS["Qwen/Qwen2.5-1.5B"]
_SIZES = {"prompts": 16, "group": 8, "prompt_tokens": 256, "new_tokens": 512, "plain_batch": 8}
_SMALL_SHAPE = _SHAPE | {
  "vocab_size": 1024,
  "hidden_size": 192,
  "intermediate_size": 512,
  "num_hidden_layers": 2,
  "num_attention_heads": 6,
}
_SMALL_SIZES = {"prompts": 2, "group": 4, "prompt_tokens": 64, "new_tokens": 32, "plain_batch": 8}
# bfloat16 keeps 8 bits. A wrong mask, cache or position gives errors ten times these.
_MOST_ATTENTION_ERROR, _MOST_LOGPROB_GAP = 0.03, 0.05


def _attention_error(model: Model) -> float:
  """The largest error of the packed kernel's output and gradients, as a share of their size."""
  arch, rng, size = model.decoder.arch, np.random.default_rng(0), 1536
  prompts = [rng.integers(10**6, size=n) for n in (300, 77)]
  rows = [np.append(x, rng.integers(10**6, size=n)) for x in prompts for n in (9, 130, 400)]
  packs = pack([rows], size, model.kernel)
  visible = np.eye(size, dtype=bool)
  for path in packs.paths[0]:
    visible[np.ix_(path, path)] |= np.tri(len(path), dtype=bool)
  real = (np.arange(size) < packs.count)[:, None, None]
  shape = 1, arch.kv_heads, size, arch.heads // arch.kv_heads, arch.head_width
  q, d_out = rng.normal(size=(2, *shape)).astype(jnp.bfloat16)
  k, v = rng.normal(size=(2, *shape[:3], shape[4])).astype(jnp.bfloat16)

  def plain(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = jnp.einsum("bktrh,bksh->bktrs", q, k, precision="highest") * shape[4] ** -0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
    return jnp.einsum("bktrs,bksh->bktrh", weights, v, precision="highest")

  def outputs(attend: Any, dtype: Any) -> list[np.ndarray]:
    def both(*inputs: jax.Array) -> Any:
      out, pull = jax.vjp(lambda *x: jnp.where(real, attend(*x), 0), *inputs[:3])
      return out, *pull(inputs[3])

    results = jax.jit(both)(*(x.astype(dtype) for x in (q, k, v, d_out)))
    return [np.asarray(x, np.float32) for x in results]

  prefix_tree = jax.tree.map(jnp.asarray, packs.prefix_tree)
  found = outputs(lambda q, k, v: attend_packed(q, k, v, prefix_tree), jnp.bfloat16)
  pairs = zip(found, outputs(plain, np.float32), strict=True)
  return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def _ours(model: Model, sizes: dict[str, int]) -> dict[str, Any]:
  """The figures of a step, after one that compiles."""
  arch, rng = model.decoder.arch, np.random.default_rng(0)
  sampling = rl4reason.SamplingConfig(sizes["new_tokens"], ignore_stop_tokens=True)
  group_tokens = sizes["prompt_tokens"] + sizes["group"] * sizes["new_tokens"]
  learner = rl4reason.make_learner(
    model,
    rl4reason.Objective(),
    rl4reason.make_optimizer(rl4reason.OptimizerConfig()),
    micro_batch_tokens=group_tokens * (1 if model.decoder.remat else 2),
  )
  state = learner.init(model)
  jax.tree.map(lambda x: x.delete(), model.variables)  # The state has its own copy.
  advantages = [np.arange(sizes["group"]) % 2 - 0.5] * sizes["prompts"]
  for step in range(2):
    prompts = rng.integers(arch.vocab_size, size=(sizes["prompts"], sizes["prompt_tokens"]))
    starts = [Group.start(prompt, [()] * sizes["group"]) for prompt in prompts]
    starts = [dataclasses.replace(start, sampling=sampling) for start in starts]
    started = time.perf_counter()
    sampled = sample(learner.model(state), starts, sampling, jax.random.key(step))
    middle = time.perf_counter()
    state, metrics = learner.train_step(state, learner.make_batch(sampled.groups, advantages))
    seconds = middle - started, time.perf_counter() - middle

  # Each step must read every data shard's weights, each prompt's cache and each row's so far.
  weights = (layer_weights(arch) + arch.vocab_size * arch.width) * shard_count(model.mesh, "batch")
  tokens = sizes["prompts"] * (group_tokens + sizes["prompt_tokens"]) / 2
  read = (
    2 * sizes["new_tokens"] * (weights + tokens * 2 * arch.layers * arch.kv_heads * arch.head_width)
  )
  chip, count = chip_of(jax.devices()[0]), model.mesh.size
  update_rate, read_rate = metrics["flops_per_second_update"], read / seconds[0]
  return {
    "seconds_sample": seconds[0],
    "seconds_update": seconds[1],
    "tokens_per_second": sampled.stats.tokens / seconds[0],
    "flops_per_second_update": update_rate,
    "mfu": chip and update_rate / (count * chip.flops),
    "bytes_per_second_sample": read_rate,
    "bandwidth_use": chip and read_rate / (count * chip.bandwidth),
    "logprob_gap": metrics["logprob_gap"],
    "grad_norm": metrics["grad_norm"],
  }


def _plain_loop(hf_config: dict[str, Any], sizes: dict[str, int], platform: str) -> dict[str, Any]:
  if platform == "tpu" or not importlib.util.find_spec("torch"):
    return {"not_run": "It needs torch, and a GPU or CPU."}
  command = [sys.executable, "-m", "benchmarks.plain_loop", *map(json.dumps, (hf_config, sizes))]
  result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
  if result.returncode:
    return {"not_run": result.stderr.strip().rpartition("\n")[2]}
  figures = json.loads(result.stdout.splitlines()[-1])
  return figures if figures["platform"] == platform else {"not_run": "torch uses another device."}


def _platform() -> str:
  """Asked of another process, since JAX would take most of a card before the plain loop ran."""
  command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
  return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def main(_: list[str]) -> None:
  os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
  platform = _platform()
  hf_config, sizes = (_SMALL_SHAPE, _SMALL_SIZES) if platform == "cpu" else (_SHAPE, _SIZES)
  plain = _plain_loop(hf_config, sizes, platform)

  arch, mesh = read_architecture(hf_config, "The benchmark's model"), make_mesh()
  decoder = Decoder(arch, "bfloat16", remat=memory_bytes(mesh) < 70 * 2**30)
  variables = {"params": init_params(arch, mesh, jax.random.key(0))}
  model = Model(decoder, variables, scratch_tokenizer(""), mesh, hf_config, {})
  error, ours = _attention_error(model), _ours(model, sizes)
  checks = {
    "attention": error < _MOST_ATTENTION_ERROR,
    "sampler_against_trainer": ours["logprob_gap"] < _MOST_LOGPROB_GAP,
    "gradient": 0 < ours["grad_norm"] < float("inf"),
  }
  for figures in (ours, plain):
    if "not_run" not in figures:
      figures["seconds"] = figures["seconds_sample"] + figures["seconds_update"]
  summary = {
    "devices": f"{mesh.size} x {jax.devices()[0].device_kind}",
    "shrunken": platform == "cpu",
    "sizes": sizes,
    "kernel": model.kernel,
    "checks": checks,
    "attention_error": error,
    "rl4reason": ours,
    "plain_loop": plain,
    "speedup": plain["seconds"] / ours["seconds"] if "seconds" in plain else None,
  }
  if _RECORD.value and platform != "cpu":
    record(f"accelerator_{platform}", "make bench-accelerator", summary)
  else:
    print(json.dumps(summary, indent=2))
  if failed := [name for name, passed in checks.items() if not passed]:
    sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
  app.run(main)
