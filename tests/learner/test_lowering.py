"""Each kind of step lowers for CUDA and for TPUs, as the programs that those devices would run."""

import re
import types

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import rl4reason
from rl4reason.devices import memory_plan
from rl4reason.devices.compiling import Compiled
from rl4reason.devices.topology import assuming_cudnn
from rl4reason.experiments.kinds import plan
from rl4reason.learner.apply_step import OptimizerStep
from rl4reason.models.config import ModelConfig
from rl4reason.models.loading import architecture_of
from rl4reason.models.model import Model
from rl4reason.runtime import settings
from rl4reason.sampling.decoding import kv_cache
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.training import plan as planning
from tests import shared, tiny

KERNELS = {"cuda": ("cudnn", "__cudnn$fmha"), "tpu": ("pallas", "tpu_custom_call")}
SMALL = {"prompts_per_step": 2, "samples_per_prompt": 2, "sampling.max_new_tokens": 8}
SMALL |= {
  "data.max_prompt_tokens": 64,
  "model.scratch.layers": 1,
  "model.scratch.heads": 4,
  "stages": (),
}


def lowered(monkeypatch, name, platform, changes, kernel):
  """Plans a config, lowering its programs instead of compiling them, and returns their texts."""
  texts, whole = [], NamedSharding(tiny.mesh(), PartitionSpec())
  sizes = ("temp", "output", "alias", "argument", "generated_code")
  stats = types.SimpleNamespace(**{f"{x}_size_in_bytes": 0 for x in sizes})

  def lower(function, *inputs):
    program = function.trace(*inputs).lower(lowering_platforms=(platform,))
    texts.append(program.as_text())
    return types.SimpleNamespace(
      out_info=program.out_info,
      output_shardings=jax.tree.map(lambda _: whole, program.out_info),
      memory_analysis=lambda: stats,
    )

  def accelerator_tuning(model, tokens):
    mesh = types.SimpleNamespace(devices=np.array([types.SimpleNamespace(platform=platform)]))
    return tuning_for(types.SimpleNamespace(mesh=mesh), tokens)

  monkeypatch.setattr(Compiled, "ahead_of_time", lower)
  monkeypatch.setattr(OptimizerStep, "compile", lambda x, p, s: lower(x.apply_step, p, s, p, {}))
  monkeypatch.setattr(planning, "tuning_for", accelerator_tuning)
  monkeypatch.setattr(Model, "kernel", kernel)
  monkeypatch.setattr(
    kv_cache, "reads_pages_fused", lambda _, x, __: kernel == "cudnn" and not x.window
  )
  settings.override(config := rl4reason.load_config(name), changes)
  with assuming_cudnn():
    plan(config, jax.devices()[:1])  # Nothing is compiled, so its sizes mean nothing.
  return texts


@pytest.mark.parametrize("platform", KERNELS)
@pytest.mark.parametrize("name", ["grpo_tiny", "vilasr_tiny", "es_tiny", "matwm_tiny"])
def test_a_step_lowers(monkeypatch, name, platform):
  kernel, call = KERNELS[platform]
  changes = {} if name == "matwm_tiny" else SMALL | {"model.dtype": "bfloat16"}
  texts = lowered(monkeypatch, name, platform, changes, kernel)
  assert any("dot_general" in text for text in texts)
  is_fused = name in ("grpo_tiny", "vilasr_tiny") or (name, platform) == ("es_tiny", "cuda")
  assert any(call in text for text in texts) == is_fused


def test_a_t4_multiplies_in_float16(monkeypatch):
  changes = SMALL | {"model.dtype": "float16", "model.lora_rank": 2}
  texts = lowered(monkeypatch, "grpo_tiny", "cuda", changes, "blockwise")
  products = re.findall(r"stablehlo.dot_general .* : \((.*)\) ->", "\n".join(texts))
  assert len(products) > 50 and [x for x in products if x.count("xf16>") != 2] == []


def test_float32_is_not_tf32(monkeypatch):
  changes = SMALL | {"model.dtype": "float32", "model.lora_rank": 2}
  texts = lowered(monkeypatch, "vilasr_tiny", "cuda", changes, "blockwise")
  products = re.findall(r"stablehlo.dot_general .*", "\n".join(texts))
  assert len(products) > 50 and [x for x in products if "HIGHEST, HIGHEST" not in x] == []


PUBLISHED = (
  *("Llama3", "Mistral-7B-Instruct-v0.3", "Olmo-3.1-32B-Instruct", "Qwen2.5-Instruct", "Qwen3"),
  *("Qwen2.5-VL-Instruct", "Qwen3-30B-A3B", "Qwen3-VL-30B-A3B-Instruct", "Qwen3.5-27B"),
  *("Qwen3.5-35B-A3B", "Qwen3.5-9B", "phi-4"),
)


@pytest.mark.parametrize("platform", KERNELS)
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5_moe", *tiny.slow(*PUBLISHED)])
def test_a_family_lowers(monkeypatch, tmp_path, name, platform):
  families = None if name in PUBLISHED else pytest.importorskip("tests.families")  # It needs torch.
  folder = (
    families.save_random(tmp_path, name) if families else shared.path(f"model_configs/{name}")
  )
  kernel, call = KERNELS[platform]
  changes = SMALL | {"model.path": folder, "model.dtype": "bfloat16", "model.lora_rank": 2}
  if platform == "cuda" and architecture_of(ModelConfig(folder)).head_width > 128:
    kernel, call = "blockwise", "dot_general"
  monkeypatch.setattr(planning, "memory_bytes", lambda mesh: 2**40)
  monkeypatch.setattr(memory_plan, "memory_bytes", lambda mesh: 2**40)
  assert any(call in text for text in lowered(monkeypatch, "grpo_tiny", platform, changes, kernel))
