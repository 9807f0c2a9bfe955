"""Compiles full-size runs for GPUs or TPU slices that are not here, and records their memory.

For a GPU it also reads the optimised programs. It compares the bytes that a decode step moves with
the weights and the cache, and the FLOPs of the gradient's products with those that it needs.
"""

import collections
import json
import os
import time
from pathlib import Path
from typing import Any
from unittest import mock

from absl import app, flags

import rl4reason
from benchmarks.record import RESULTS, record
from benchmarks.speed.hlo import Instruction, Program
from rl4reason.runtime import settings

_PLATFORM = flags.DEFINE_enum("platform", "gpu", ["gpu", "tpu"], "Which plans to compile.")
_ONLY = flags.DEFINE_list("only", None, "The names of the plans to compile again (default: all).")
_DATA = flags.DEFINE_string("data", "data", "May hold model_configs/NAME, in place of the hub's.")

_TOP_P_ROUNDS = 3  # Of rejection, until the last of 512 rows at a top-p of 0.95 has its token.
_L2_BYTES = 25 * 2**20  # Half of an H100's cache. A smaller temporary array may never leave it.
_DUMP = flags.DEFINE_string("dump", None, "A folder for the optimised programs.")

_LORA = {"model.lora_rank": 16}
# By platform and name: the topology, a shipped config or a model, and the changes to it.
_PLANS: dict[str, dict[str, tuple[str, str, dict[str, Any]]]] = {
  "gpu": {
    "1.5b_full": ("h100", "Qwen/Qwen2.5-1.5B", {}),
    "7b_lora": ("h100", "Qwen/Qwen2.5-7B", _LORA),
    "7b_full": ("h100", "Qwen/Qwen2.5-7B", {}),
    "0.5b_lora": ("t4", "Qwen/Qwen2.5-0.5B", _LORA),
    "7b_nf4": (
      "t4",
      "Qwen/Qwen2.5-7B",
      _LORA | {"model.quantise": "nf4", "sampling.max_new_tokens": 1024},
    ),
    "qwen3.5_9b_lora": ("h100", "Qwen/Qwen3.5-9B", _LORA),
    "30b_a3b_lora": ("h100:8", "Qwen/Qwen3-30B-A3B", _LORA),
  },
  "tpu": {
    "grpo_math_7b": ("v5e:8x8", "grpo_math_7b", {}),
    "es_math_32b": ("v5e:16x16", "es_math_32b", {}),
  },
}


def _config(name: str, changes: dict[str, Any]) -> "rl4reason.Config":
  """Returns a shipped config, or for a model's name 128 x 8 responses of 8,192 tokens."""
  if "/" not in name:
    return rl4reason.load_config(name)
  config = rl4reason.Config(prompts_per_step=128)
  local = os.path.join(_DATA.value, "model_configs", name.partition("/")[2])
  base = {
    "model.path": local if os.path.isdir(local) else name,
    "data.train": "unread.jsonl",
    "sampling.max_new_tokens": 8192,
  }
  settings.override(config, base | changes)
  return config


def _decode_traffic(text: str, weights: Any, cache: Any, arch: Any) -> dict[str, Any]:
  """Returns the bytes of a step on a full cache with top-p, and the least that it could move."""
  import jax

  from rl4reason.devices.mesh import bytes_per_device

  moved = Program(text).traffic(lambda x: _TOP_P_ROUNDS if "_sample_next" in x.source else 1)
  outside = weights.outside.variables["params"]
  unread = [outside.get("vision"), None if arch.tied_head else outside["embedding"]]
  held = {bytes_per_device(x) for x in jax.tree.leaves((weights, cache))}
  # A recurrent state must be written as well as read.
  states = [pool for i, pool in enumerate(cache) if arch.kind(i).is_recurrent]
  return {
    "weights": bytes_per_device(weights) - bytes_per_device(unread),
    "cache": bytes_per_device((cache, states)),
    "moved": moved.total(),
    "moved_beyond_l2": sum(n for size, n in moved.items() if size in held or size > _L2_BYTES),
  }


def _gradient_flops(text: str, memory: Any) -> dict[str, Any]:
  """Returns the FLOPs of a full pack's products with weights, and those that it needs."""
  from rl4reason.models.architecture import forward_flops
  from rl4reason.models.attention.packing import bucket, power_of_two
  from rl4reason.models.logprobs import logit_chunks

  arch, tokens = memory.model.decoder.arch, memory.config.micro_batch_tokens
  tokens = max(tokens, bucket(memory.update.longest, 128, per_doubling=4))

  def trips(loop: Instruction) -> float:
    if "experts" in loop.source:  # An expert's last tile is half empty, on average.
      count = arch.experts.count / memory.model.mesh.shape["expert"]
      rows = tokens * arch.experts.active
      tile = min(max(power_of_two(int(rows * arch.experts.count / count / count)) // 2, 16), 512)
      return float((rows / tile + count / 2) / 16)
    is_attention = "layers" in loop.source  # Or the delta rule.
    return 0 if is_attention else tokens / logit_chunks(memory.model.mesh).tokens

  by_dtype = collections.Counter[str]()
  for dtype, flops in Program(text).products(trips):
    by_dtype[dtype] += round(flops)
  passes = 2 if memory.config.model.lora_rank else 3
  return {
    "by_dtype": dict(by_dtype),
    "needed": passes * forward_flops(arch, tokens, 0, tokens),
    "cudnn_calls": text.count('target="__cudnn$fmha'),
  }


def _plan(topology: str, name: str, changes: dict[str, Any]) -> dict[str, Any]:
  from rl4reason.devices.topology import compile_only_devices
  from rl4reason.learner.learner import Learner
  from rl4reason.training import plan

  started, programs, sampled = time.perf_counter(), dict[str, Any](), list[Any]()
  compile_update, plan_sampler = Learner.compile, plan.plan_sampler

  def keep_update(*args: Any) -> Any:
    programs.update(compiled := compile_update(*args))
    return compiled

  def keep_sampler(model: Any, weights: Any, *args: Any) -> Any:
    sampled[:] = weights, (found := plan_sampler(model, weights, *args)).cache, model.decoder.arch
    programs["decode"] = found.decode
    return found

  with (
    compile_only_devices(topology) as devices,
    mock.patch.object(Learner, "compile", keep_update),
    mock.patch.object(plan, "plan_sampler", keep_sampler),
  ):
    found: dict[str, Any] = {"topology": topology, "of": name, "changes": changes}
    found |= plan.plan(_config(name, changes), devices)
    if found["fits"]:
      (memory,) = plan.sized_stages(_config(name, changes), devices)
      found["formula_bytes_for_update"] = int(memory.peak)
    if found["fits"] and devices[0].platform == "gpu":
      decode, gradient = (programs[name].as_text() for name in ("decode", "gradient"))
      if folder := _DUMP.value:
        for kind, text in {"decode": decode, "gradient": gradient}.items():
          Path(folder, f"{name.replace('/', '_')}.{topology}.{kind}.hlo").write_text(text)
      found["decode_bytes"] = _decode_traffic(decode, *sampled)
      found["decode_dtypes"] = sorted({x for x, _ in Program(decode).products(lambda _: 1)})
      found["gradient_flops"] = _gradient_flops(gradient, memory)
  return found | {"seconds_to_compile": round(time.perf_counter() - started)}


def main(_: list[str]) -> None:
  os.environ["JAX_PLATFORMS"] = "cpu"  # JAX must not have been imported yet.
  name = f"plans_{_PLATFORM.value}"
  stored = RESULTS / f"{name}.json"
  plans = json.loads(stored.read_text())["plans"] if _ONLY.value and stored.exists() else {}
  for label, case in _PLANS[_PLATFORM.value].items():
    if not _ONLY.value or label in _ONLY.value:
      plans[label] = _plan(*case)
      print(label, json.dumps(plans[label]), flush=True)
      command = "make bench-plans" + "-tpu" * (_PLATFORM.value == "tpu")
      record(name, command, {"status": "compiled only", "plans": plans}, show=False)


if __name__ == "__main__":
  app.run(main)
