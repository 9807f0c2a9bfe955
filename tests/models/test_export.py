"""What is shipped is what was trained."""

import dataclasses
import json
import os
import shutil

import huggingface_hub
import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from huggingface_hub.errors import EntryNotFoundError

import rl4reason
from rl4reason import UserError
from rl4reason.models.loading import tokenizer_of
from rl4reason.models.precision import round_weight
from rl4reason.models.weights import init_lora
from rl4reason.sampling.prompts import Prompter
from tests import tiny


def flat(folder):
  tensors = safetensors.numpy.load_file(folder / "model.safetensors")
  return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def edit_json(path, **changes):
  path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
  ("dtype", "rank", "is_published"),
  [("bfloat16", 0, True), ("bfloat16", 2, True), ("bfloat16", 0, False), ("float16", 0, True)],
)
def test_the_default_export_keeps_small_updates(model, tmp_path, dtype, rank, is_published):
  if is_published:  # Rounded to the nearest, and by someone else.
    model = model.with_variables(**jax.tree.map(lambda x: x.astype(dtype), model.variables))
  rl4reason.export(model, tmp_path / "base", dtype=dtype)
  if is_published:
    (tmp_path / "base/rl4reason.json").unlink()
  config = tiny.config(
    steps=2, data__eval=None, model__lora_rank=rank, reward=lambda _, x: x.tokens[0]
  )
  config.model.path, config.optimizer.learning_rate = tmp_path / "base", 2e-5
  rl4reason.train(config, tmp_path / "run")
  rl4reason.export(tmp_path / "run", tmp_path / "served")
  rl4reason.export(tmp_path / "run", tmp_path / "master", dtype="float32")
  base, served, master = (flat(tmp_path / x) for x in ("base", "served", "master"))
  assert (served.dtype, master.dtype) == (dtype, "float32")
  change = master - base.astype("f")
  assert (served.astype("f") - base.astype("f")) @ change / (change @ change) == pytest.approx(
    1, abs=0.3
  )
  if dtype == "bfloat16" and is_published:
    evaluated = rl4reason.load_model(tmp_path / "run", tiny.mesh(), dtype=dtype).for_inference()
    assert rl4reason.load_model(tmp_path / "served", tiny.mesh()).version == evaluated.version

  # A workdir need not have stored its base's dtype.
  edit_json(tmp_path / "run/base_model/checksums.json", dtype=None)
  rl4reason.export(tmp_path / "run", tmp_path / "again")
  assert flat(tmp_path / "again").dtype == dtype


def test_a_trained_model_in_memory_is_exported_in_its_bases_dtype(model, tmp_path):
  rl4reason.export(model, tmp_path / "base", dtype="bfloat16")
  base = rl4reason.load_model(tmp_path / "base", tiny.mesh())
  learner = rl4reason.make_learner(base, rl4reason.Objective(), optax.sgd(0))
  rl4reason.export(learner.model(learner.init(base)), tmp_path / "trained")
  rl4reason.export(model, tmp_path / "scratch")
  assert [flat(tmp_path / x).dtype for x in ("trained", "scratch")] == ["bfloat16", "float32"]


def test_an_export_fills_an_empty_folder_in_place_and_all_its_files_can_be_read(model, tmp_path):
  (tmp_path / "lost+found").mkdir()
  inode = tmp_path.stat().st_ino
  rl4reason.export(model, tmp_path)
  assert tmp_path.stat().st_ino == inode
  assert len({x.stat().st_mode for x in tmp_path.iterdir() if x.is_file()}) == 1


def test_weights_that_hold_nan_are_neither_written_nor_loaded(model, tmp_path):
  broken = model.with_variables(**jax.tree.map(lambda x: x * np.nan, model.variables))
  with pytest.raises(UserError, match="holds NaN"):
    rl4reason.export(broken, tmp_path)
  rl4reason.export(model, tmp_path)
  tensors = safetensors.numpy.load_file(path := tmp_path / "model.safetensors")
  safetensors.numpy.save_file({name: x * np.inf for name, x in tensors.items()}, path)
  with pytest.raises(UserError, match="holds NaN"):
    rl4reason.load_model(tmp_path)


def test_rounding_keeps_every_nan():
  bits = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001])
  assert np.isnan(np.float32(round_weight(jax.numpy.asarray(bits.view("f")), "bfloat16"))).all()


def test_an_export_states_its_rope_for_transformers_4_too(model, tmp_path):
  rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
  config = {name: x for name, x in model.hf_config.items() if name != "rope_theta"} | rope
  rl4reason.export(dataclasses.replace(model, hf_config=config), tmp_path)
  assert json.loads((tmp_path / "config.json").read_text())["rope_theta"] == 5e5


@pytest.fixture
def adapter(model, tmp_path):
  lora = init_lora(model.decoder.arch, model.mesh, 2, jax.random.key(0))
  tuned = model.with_variables(lora=jax.tree.map(lambda x: x + 0.1, lora)).with_decoder(
    lora_scale=1.0
  )
  rl4reason.export(tuned, tmp_path / "adapter", adapter=True)
  return tmp_path / "adapter"


def test_an_adapters_own_chat_template_is_used(adapter):
  template = adapter / "chat_template.jinja"
  template.write_text("9 " + template.read_text())
  tokenizers = rl4reason.load_model(adapter).tokenizer, tokenizer_of(rl4reason.ModelConfig(adapter))
  assert all(Prompter(x, rl4reason.PromptConfig()).render("1").startswith("9 ") for x in tokenizers)


@pytest.mark.parametrize("option", [{"init_lora_weights": "lora_ga"}, {"use_a_new_idea": True}])
def test_an_adapter_with_an_unknown_option_is_refused(adapter, option):
  edit_json(adapter / "adapter_config.json", **option)
  with pytest.raises(UserError, match=next(iter(option))):
    rl4reason.load_model(adapter)


def test_an_adapter_loads_by_its_hub_name(adapter, tmp_path, monkeypatch):
  cached = tmp_path / "commit"

  def download(repository, name, revision):
    if not (adapter / name).exists():
      raise EntryNotFoundError(name)
    cached.mkdir(exist_ok=True)
    return shutil.copy(adapter / name, cached)

  def snapshot(repository, revision, allow_patterns):
    for path in (x for pattern in allow_patterns for x in adapter.glob(pattern)):
      os.renames(shutil.copy(path, tmp_path), cached / path.relative_to(adapter))
    return cached

  monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
  monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
  assert rl4reason.load_model("some/adapter").version == rl4reason.load_model(adapter).version
