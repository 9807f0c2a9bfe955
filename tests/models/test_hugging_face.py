"""Import and export, against transformers itself."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

import rl4reason
from rl4reason import UserError
from rl4reason.devices.mesh import bytes_per_device
from rl4reason.models.hf.weights import write_params
from rl4reason.models.model import write_folder
from tests import tiny
from tests.families import VOCAB, save_random

TOKENS = np.random.default_rng(0).integers(0, VOCAB, (2, 70))


def their_logits(path, tokens=TOKENS):
  load = transformers.AutoModelForCausalLM.from_pretrained
  model, report = load(path, dtype=torch.float32, output_loading_info=True)
  assert not any(report.values())
  with torch.no_grad():
    return model(torch.tensor(tokens)).logits.numpy()


def our_logits(model, tokens=TOKENS):
  return np.asarray(tiny.plain_logits(model.decoder, model.variables, tokens))


def load(path):
  return rl4reason.load_model(path, tiny.mesh(), dtype="float32")


def edit_json(path, **fields):
  path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_weights(folder, change):
  tensors = safetensors.numpy.load_file(folder / "model.safetensors")
  change(tensors)
  safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
  return save_random(tmp_path / "model", "qwen3")


@pytest.mark.parametrize(
  "name",
  [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    *tiny.slow("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"),
    *tiny.slow("ibm-granite/granite-4.0-350m"),
  ],
)
def test_real_models_match(name):
  model = load(name)
  tokens = model.tokenizer.encode("Amy has 17 apples and buys 5 more, so she has 17 + 5 = 22.")[
    None
  ]
  gap = np.abs(our_logits(model, tokens) - their_logits(name, tokens)).max()
  print(f"largest logit gap on {name}: {gap:.1e}")
  assert gap < 1e-3


@pytest.mark.slow
def test_a_real_model_and_its_export_answer_as_in_transformers(tmp_path):
  model, question = load("HuggingFaceTB/SmolLM2-135M-Instruct"), "What is the capital of France?"
  write_folder(model, tmp_path)
  chat = transformers.pipeline("text-generation", tmp_path, device="cpu")
  reply = chat([{"role": "user", "content": question}], max_new_tokens=12, do_sample=False)
  (ours,) = rl4reason.generate(model, [question], max_new_tokens=12)
  assert ours == reply[0]["generated_text"][-1]["content"] and "Paris" in ours


def test_many_bfloat16_files_load_straight_into_shards_and_back(tmp_path):
  source = save_random(tmp_path / "source", "qwen2", torch.bfloat16, max_shard_size="8KB")
  assert len(list(source.glob("*.safetensors"))) > 2
  model, expected = rl4reason.load_model(source, tiny.mesh(1, 4, 2)), their_logits(source)
  assert bytes_per_device(model.variables) < bytes_per_device(load(source).variables) / 6
  np.testing.assert_allclose(our_logits(model), expected, atol=1e-4)

  write_folder(model, tmp_path / "export", weights=False)
  write_params(
    tmp_path / "export",
    model.decoder.arch,
    model.variables["params"],
    "bfloat16",
    max_file_bytes=8000,
  )
  assert len(list((tmp_path / "export").glob("*.safetensors"))) > 2
  np.testing.assert_array_equal(their_logits(tmp_path / "export"), expected)


def test_the_older_spelling_of_rope_reads_the_same(tmp_path):
  source = save_random(tmp_path, "llama3")
  expected = load(source).decoder.arch
  rope = json.loads((source / "config.json").read_text())["rope_parameters"]
  older = {"rope_parameters": None, "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
  edit_json(source / "config.json", **older)
  assert load(source).decoder.arch == expected


def test_stop_tokens_are_gathered_from_every_file(folder):
  edit_json(folder / "config.json", eos_token_id=9)
  edit_json(folder / "generation_config.json", eos_token_id=[11, 12])
  assert load(folder).tokenizer.stop_ids == (2, 9, 11, 12)


@pytest.mark.parametrize(
  ("fields", "message"),
  [
    ({"model_type": "gpt2"}, "unsupported architecture.*gpt2"),
    ({"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
    ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
    ({"use_sliding_window": True}, "use_sliding_window"),
    ({"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
    ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling of type 'dynamic'"),
    ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 2}}, "rope_scaling.mscale=2"),
    ({"model_type": "gemma4"}, "'gemma4'. Supported: .*Gemma3ForCausalLM.*Qwen3_5Moe"),
    ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
    ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ({"logit_scale": 2}, "logit_scale"),
    ({"hidden_size": "32"}, "hidden_size must be"),
    ({"num_key_value_heads": 3}, "must divide"),
    ({"intermediate_size": 40}, r"down_proj.weight has shape \(32, 48\)"),
    ({"num_hidden_layers": 1}, "unused.*model.layers.1"),
    ({"tie_word_embeddings": False}, "missing weights: lm_head.weight"),
  ],
)
def test_an_unsupported_config_is_named(folder, fields, message):
  edit_json(folder / "config.json", **fields)
  with pytest.raises(UserError, match=message):
    load(folder)


@pytest.mark.parametrize(
  ("change", "message"),
  [
    (lambda t: t.pop("model.layers.1.mlp.up_proj.weight"), "missing.*layers.1.mlp.up_proj.weight"),
    (lambda t: t.update({"score.weight": np.ones(3)}), "unused.*score.weight"),
    (lambda t: t.update({"lm_head.weight": np.ones((VOCAB, 32))}), "unused.*lm_head.weight"),
    (lambda t: t.update({"model.norm.weight": np.ones(32, np.int8)}), "model.norm.weight is I8"),
  ],
)
def test_a_wrong_weight_is_named(folder, change, message):
  edit_weights(folder, change)
  with pytest.raises(UserError, match=message):
    load(folder)


def test_a_stored_copy_of_a_tied_head_is_accepted(folder):
  edit_weights(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
  assert "head" not in load(folder).variables["params"]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(folder, name):
  (folder / name).write_bytes((folder / name).read_bytes()[:100])
  with pytest.raises(UserError, match=name.removesuffix(".json")):
    load(folder)
  (folder / name).unlink()
  with pytest.raises(UserError, match=name):
    load(folder)
  shutil.rmtree(folder)
  with pytest.raises(UserError, match="no model folder"):
    load(folder)
