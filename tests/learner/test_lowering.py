"""Each kind of step lowers for CUDA and for TPUs, as the programs that those devices would run."""

import re
import types

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import rl4reason
from rl4reason.devices.compiling import Compiled
from rl4reason.devices.topology import assuming_cudnn
from rl4reason.experiments.kinds import plan
from rl4reason.learner.apply_step import OptimizerStep
from rl4reason.models.model import Model
from rl4reason.runtime import settings
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.training import plan as planning
from tests import tiny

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
  assert any(call in text for text in texts) == (name in ("grpo_tiny", "vilasr_tiny"))


def test_float32_is_not_tf32(monkeypatch):
  changes = SMALL | {"model.dtype": "float32", "model.lora_rank": 2}
  texts = lowered(monkeypatch, "vilasr_tiny", "cuda", changes, "blockwise")
  products = re.findall(r"stablehlo.dot_general .*", "\n".join(texts))
  assert len(products) > 50 and [x for x in products if "HIGHEST, HIGHEST" not in x] == []
