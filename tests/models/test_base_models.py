"""A base model's folder, whose config knows nothing of its chat template or its padding."""

import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
import transformers

import rl4reason
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.hf.weights import write_params
from rl4reason.models.tokenizer import read_tokenizer, write_tokenizer
from rl4reason.models.weights import init_params
from tests import tiny

TOKENS = ["<unk>", "<|endoftext|>", "<|start|>", "<|end|>", "\n", "x", "7", "?"]
TEMPLATE = (
  "{% for m in messages %}<|start|>{{ m.content }}<|end|>\n{% endfor %}"
  "{% if add_generation_prompt %}<|start|>{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  folder = tmp_path_factory.mktemp("base")
  sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
  config = {"model_type": "llama", "num_attention_heads": 2, "eos_token_id": 1, **sizes}
  (folder / "config.json").write_text(json.dumps(config))
  (folder / "generation_config.json").write_text('{"max_new_tokens": 2048, "top_k": 20}')
  arch = read_architecture(config, "")
  write_params(folder, arch, init_params(arch, tiny.mesh(), jax.random.key(0)), "float32")
  vocab = {token: index for index, token in enumerate(TOKENS)}
  core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>"))
  transformers.PreTrainedTokenizerFast(
    tokenizer_object=core,
    eos_token=TOKENS[1],
    extra_special_tokens=TOKENS[2:4],
    chat_template=TEMPLATE,
  ).save_pretrained(folder)
  return folder


@pytest.fixture(scope="module")
def trained(folder, tmp_path_factory):
  """The workdir of one step, and the ids of every response in it."""
  workdir, seen = tmp_path_factory.mktemp("run"), []

  def reward(example, response):
    seen.append(response.tokens.tolist())
    return float(len(response.tokens) % 2)

  changes = {"data__train": [rl4reason.Example("?", "7")], "data__eval": None}
  rl4reason.train(tiny.config(steps=1, model__path=folder, reward=reward, **changes), workdir)
  return workdir, seen


def test_a_response_ends_with_the_templates_turn(trained):
  ended = [tokens for tokens in trained[1] if TOKENS.index("<|end|>") in tokens]
  assert ended and all(tokens.index(3) == len(tokens) - 1 for tokens in ended)


def test_padding_is_never_sampled_and_the_trainer_agrees(trained):
  (row,) = tiny.metrics(trained[0])
  assert np.concatenate(trained[1]).max() == len(TOKENS) - 1
  assert row["logprob_gap"] < 1e-5 and row["entropy"] <= np.log(len(TOKENS))


def test_an_export_stops_there_too_and_suits_transformers_4_and_servers(trained, tmp_path):
  rl4reason.export(trained[0], tmp_path / "export")
  generation, tokenizer = (
    json.loads((tmp_path / f"export/{name}_config.json").read_text())
    for name in ("generation", "tokenizer")
  )
  assert generation == {"top_k": 20, "eos_token_id": [1, 3]}
  assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"
  assert "extra_special_tokens" not in tokenizer
  loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
  assert "<|end|>" in loaded.all_special_tokens


def test_a_processors_chat_template_wins_over_the_tokenizers_and_is_saved(folder, tmp_path):
  source, ours = shutil.copytree(folder, tmp_path / "source"), TEMPLATE + "{# With images. #}"
  (source / "chat_template.json").write_text(json.dumps({"chat_template": ours}))
  assert read_tokenizer(folder).hf.chat_template == TEMPLATE
  write_tokenizer(read_tokenizer(source), tmp_path / "saved")
  assert read_tokenizer(tmp_path / "saved").hf.chat_template == ours
