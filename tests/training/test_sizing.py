import importlib

import jax
import pytest

import rl4reason
from rl4reason.devices import memory_plan, properties
from rl4reason.learner import sizing as update_sizing
from rl4reason.models import placement
from rl4reason.runtime import settings
from rl4reason.training import plan, sizing
from tests import shared, tiny

GIB = 2**30


def with_memory(monkeypatch, size):
  for module in (sizing, plan, memory_plan, update_sizing, placement):
    monkeypatch.setattr(module, "memory_bytes", lambda mesh: size)


def sizes(**changes):
  config = rl4reason.Config()
  base = {"model.path": "Qwen/Qwen2.5-0.5B", "data.train": "x", "sampling.max_new_tokens": 1024}
  settings.override(config, base | {key.replace("__", "."): x for key, x in changes.items()})
  (stage,) = plan.sized_stages(config, jax.devices()[:1])
  chosen = stage.config.micro_batch_tokens, stage.config.sampling.max_rows
  return stage.model.decoder.remat, *chosen, stage.fits()


def test_less_memory_turns_on_remat_and_then_lowers_the_sizes(monkeypatch):
  with_memory(monkeypatch, 80 * GIB)
  assert sizes(model__dtype="float32") == (False, 2048, 128, True)
  with_memory(monkeypatch, 14 * GIB)
  assert sizes(model__dtype="float32") == (True, 2048, 128, True)
  with_memory(monkeypatch, 5 * GIB)
  assert not sizes(model__dtype="float32")[-1]
  remat, _, rows, fits = sizes(
    model__dtype="float32", model__lora_rank=8, sampling__max_new_tokens=2048
  )
  assert remat and 8 <= rows < 128 and fits


def test_what_the_user_chose_is_kept(monkeypatch):
  with_memory(monkeypatch, 5 * GIB)
  chosen = sizes(model__remat=False, micro_batch_tokens=2048, sampling__max_rows=128)
  assert chosen == (False, 2048, 128, False)


def test_a_run_that_does_not_fit_gets_settings_that_do(monkeypatch, run):
  config = tiny.config(data__max_prompt_tokens=32, prompts_per_step=2, samples_per_prompt=2)
  config.model.scratch.width, config.model.scratch.layers = 1024, 1
  (stage,) = plan.sized_stages(config, jax.devices()[:1])
  with_memory(monkeypatch, int(0.95 * stage.update.resident))
  found = plan.plan(config, jax.devices()[:1])
  assert not found["fits"] and "alone are too large" in found["refused"]
  assert "--config.model.lora_rank=16" in found["suggestion"]["flags"]
  assert found["suggestion"]["bytes_per_device"] <= found["device_bytes"]
  assert run("configs", "--config=grpo_tiny", *found["suggestion"]["flags"])[0] == 0


def test_a_plan_compiles_a_full_pack_though_the_longest_rows_leave_it_half_empty(monkeypatch):
  shapes = []

  def note_shape(self, params, inputs, _):
    shapes.append(inputs[1].packed.tokens.shape)
    raise InterruptedError

  monkeypatch.setattr("rl4reason.devices.compiling.Compiled.ahead_of_time", note_shape)
  config = rl4reason.Config(micro_batch_tokens=16_384, prompts_per_step=2, samples_per_prompt=2)
  changes = {"model.path": "Qwen/Qwen2.5-0.5B", "data.train": "x", "sampling.max_new_tokens": 8192}
  settings.override(config, changes)
  with_memory(monkeypatch, 80 * GIB)
  with pytest.raises(InterruptedError):
    plan.plan(config, jax.devices()[:1])
  assert shapes == [(1, 16_384)]


def test_a_python_loop_gets_the_packs_that_train_would_choose(monkeypatch):
  config = rl4reason.Config()
  settings.override(config, {"model.path": "Qwen/Qwen2.5-0.5B", "data.train": "x"})
  config.data.max_prompt_tokens, config.sampling.max_new_tokens = 32, 32
  config.model.dtype, config.model.remat, chosen = "float32", False, []
  for gib in (80, 14):
    with_memory(monkeypatch, gib * GIB)
    (stage,) = plan.sized_stages(config, jax.devices()[:1])
    optimizer = rl4reason.make_optimizer(config.optimizer)
    learner = rl4reason.make_learner(stage.model, config.objective, optimizer)
    chosen.append(learner._micro_batch_tokens)
    assert chosen[-1] == stage.config.micro_batch_tokens
  assert chosen[0] > chosen[1]


@pytest.mark.parametrize(
  ("name", "changes", "expected"),
  [
    ("Qwen/Qwen2.5-7B", {}, (8, 1, 1)),
    ("Qwen/Qwen2.5-32B", {}, (2, 4, 1)),
    ("Qwen/Qwen2.5-32B", {"model.quantise": "nf4"}, (8, 1, 1)),
    ("Qwen/Qwen2.5-32B", {"mesh.fsdp": 8}, (8, 1, 1)),
    ("model_configs/Qwen3-30B-A3B", {}, (2, 1, 4)),
    ("model_configs/Qwen3-30B-A3B", {"method": "es"}, (2, 4, 1)),
  ],
)
def test_the_default_mesh_leaves_each_data_shard_room_for_its_weights(
  monkeypatch, name, changes, expected
):
  with_memory(monkeypatch, 72 * GIB)
  path = name if name.startswith("Qwen") else shared.path(name)
  base = {"model.path": path, "data.train": "x", "model.dtype": "bfloat16", "model.lora_rank": 4}
  settings.override(config := rl4reason.Config(), base | changes)
  (stage,) = plan.sized_stages(config, jax.devices())
  assert tuple(stage.model.mesh.shape[x] for x in ("fsdp", "tensor", "expert")) == expected


def test_the_doctor_refuses_a_host_that_cannot_hold_what_it_loads(monkeypatch):
  changes = {"model.path": "Qwen/Qwen2.5-7B", "data.train": "x", "model.lora_rank": 4}
  settings.override(config := rl4reason.Config(), changes)
  with_memory(monkeypatch, 72 * GIB)
  monkeypatch.setattr(properties, "host_memory_bytes", lambda: 6 * GIB)
  with pytest.raises(rl4reason.UserError, match=r"host has 6\.0 GiB, and needs about"):
    importlib.import_module("rl4reason.experiments.doctor")._memory(config)
