"""Compiles full-size runs for GPUs or TPU slices that are not here, and records their memory.

For a GPU it also reads the optimised programs: the gradient must call cuDNN where the card has it,
and the decoding loop must make no float32 copy of a weight matrix or of the cache.
"""

import json
import math
import os
import re
import time
from typing import Any
from unittest import mock

from absl import app, flags

import rl4reason
from benchmarks.record import RESULTS, record
from rl4reason.runtime import settings

_PLATFORM = flags.DEFINE_enum("platform", "gpu", ["gpu", "tpu"], "Which plans to compile.")
_ONLY = flags.DEFINE_list("only", None, "The names of the plans to compile again (default: all).")
_DATA = flags.DEFINE_string("data", "data", "May hold model_configs/NAME, in place of the hub's.")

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
    "30b_a3b_lora": ("h100:8", "Qwen/Qwen3-30B-A3B", _LORA | {"mesh.expert": 8}),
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


def _float32_arrays(program: str) -> list[tuple[int, ...]]:
  """Returns the shapes of the float32 arrays that a program holds in memory, largest first."""
  computations = program.split("\n\n")
  fused = set(re.findall(r"fusion\(.*calls=%?([\w.-]+)", program))
  held = [x for x in computations if x.split() and x.split()[0].lstrip("%") not in fused]
  results = re.findall(r"(?m)^\s*(?:ROOT )?%?[\w.-]+ = (\(.*?\)|\S+) [\w-]+\(", "\n".join(held))
  shapes = {
    tuple(map(int, x.split(","))) for x in re.findall(r"f32\[([\d,]+)\]", " ".join(results))
  }
  return sorted(shapes, key=math.prod, reverse=True)


def _read_programs(programs: dict[str, Any], arch: Any, cache: Any) -> dict[str, Any]:
  """Looks for cuDNN's calls, and for float32 arrays of the size of a weight matrix or a pool."""
  sizes = {arch.width * x for x in (arch.vocab_size, arch.mlp_width, arch.heads * arch.head_width)}
  sizes |= {arch.layers * x for x in sizes} | {math.prod(cache[0][0].shape)}
  arrays = _float32_arrays(programs["decode"].as_text())
  return {
    "cudnn_calls": len(re.findall(r'target="__cudnn\$fmha', programs["gradient"].as_text())),
    "float32_copies_in_decode": [x for x in arrays if math.prod(x) in sizes],
    "largest_float32_arrays_in_decode": arrays[:3],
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

  def keep_sampler(model: Any, *args: Any) -> Any:
    sampled[:] = model.decoder.arch, (found := plan_sampler(model, *args)).cache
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
      estimate = memory.update(memory.config.micro_batch_tokens, memory.model.decoder.remat)
      found["formula_bytes_for_update"] = int(estimate)
    if found["fits"] and devices[0].platform == "gpu" and memory.model.decoder.dtype != "float32":
      found |= _read_programs(programs, *sampled)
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
