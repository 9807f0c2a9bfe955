"""Adapters go to PEFT and come back from it."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import rl4reason
from tests import tiny

TOKENS = np.array([[1, 5, 9, 7, 12, 6]])


def ours(path):
  model = rl4reason.load_model(path, tiny.mesh())
  return np.asarray(tiny.plain_logits(model.decoder, model.variables, TOKENS))


def theirs(model):
  with torch.no_grad():
    return model(torch.tensor(TOKENS)).logits.numpy()


@pytest.fixture(scope="module")
def base(tmp_path_factory, model):
  rl4reason.export(model, folder := tmp_path_factory.mktemp("base"))
  return folder


@pytest.mark.parametrize("is_scratch", [False, True])
def test_an_exported_adapter_gives_our_logits_in_peft(run, base, tmp_path, is_scratch):
  config = tiny.config(method="sft", steps=2, data__eval=None, model__lora_rank=2)
  config.model.path, config.model.lora_alpha = None if is_scratch else base, 5.0
  rl4reason.train(config, tmp_path / "run")
  folder = tmp_path / "adapter"
  assert run("export", f"--workdir={tmp_path}/run", f"--output={folder}", "--adapter")[0] == 0
  assert (folder / "base_model").exists() == is_scratch

  loaded, expected = peft.AutoPeftModelForCausalLM.from_pretrained(folder), ours(tmp_path / "run")
  np.testing.assert_allclose(theirs(loaded), expected, atol=1e-4)
  np.testing.assert_allclose(ours(folder), expected, atol=1e-5)
  with loaded.disable_adapter():
    assert np.abs(theirs(loaded) - expected).max() > 0.01


def test_pefts_own_adapter_starts_a_run_and_other_kinds_are_refused(base, tmp_path):
  torch.manual_seed(0)
  options = {"r": 4, "use_rslora": True, "layers_to_transform": [1], "init_lora_weights": False}
  config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], **options)
  adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
  adapted.save_pretrained(folder := tmp_path / "adapter")
  rl4reason.train(tiny.config(steps=0, data__eval=None, model__path=folder), tmp_path / "run")
  np.testing.assert_allclose(ours(tmp_path / "run"), theirs(adapted), atol=1e-4)

  settings = json.loads((folder / "adapter_config.json").read_text())
  (folder / "adapter_config.json").write_text(json.dumps(settings | {"use_dora": True}))
  with pytest.raises(rl4reason.UserError, match="not a plain LoRA adapter: see use_dora"):
    rl4reason.load_model(folder)
  with pytest.raises(rl4reason.UserError, match="trained without LoRA"):
    rl4reason.export(tmp_path / "run", tmp_path / "none", adapter=True)
