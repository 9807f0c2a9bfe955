"""A frozen base in 8 or 4 bits."""

import json

import numpy as np
import pytest

import rl4reason
from rl4reason.devices.mesh import bytes_per_device
from rl4reason.models.layers.quantised import dequantise, quantise
from tests import families, tiny

TOKENS = np.random.default_rng(0).integers(0, families.VOCAB, (2, 20))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  return families.save_random(tmp_path_factory.mktemp("model"), "llama_biased")


def logits(model):
  return np.asarray(tiny.plain_logits(model.decoder, model.variables, TOKENS))


@pytest.mark.parametrize(("to", "bits", "error"), [("int8", 8.25, 0.007), ("nf4", 4.25, 0.095)])
def test_normal_weights_keep_the_error_that_their_bits_allow(to, bits, error):
  weight = np.random.default_rng(0).normal(size=(64, 512)).astype(np.float32)
  weight[0] = 0
  stored = quantise(weight, to)
  assert 8 * sum(x.nbytes for x in stored.values()) / weight.size == bits
  found = dequantise(stored, "float32")
  assert 0.7 * error < np.std(found - weight) < error and not found[0].any()


@pytest.mark.parametrize("to", ["int8", "nf4"])
def test_a_model_is_quantised_alike_while_loading_and_afterwards(folder, to):
  full = rl4reason.load_model(folder, tiny.mesh())
  small = rl4reason.load_model(folder, tiny.mesh(1, 2, 2), quantise=to)
  assert small.version == full.quantised(to).version != full.version
  assert bytes_per_device(full.quantised(to).variables) < 0.45 * bytes_per_device(full.variables)
  np.testing.assert_allclose(logits(small), logits(small.merged()), atol=1e-4)
  assert np.corrcoef(logits(small).ravel(), logits(full).ravel())[0, 1] > 0.95
  with pytest.raises(rl4reason.UserError, match="cannot be trained"):
    rl4reason.make_learner(small, rl4reason.Objective(), None)


def test_a_run_keeps_its_base_quantised_and_its_adapters_apart(folder, tmp_path, run):
  settings = {"model__lora_rank": 2, "model__quantise": "nf4", "steps": 1}
  rl4reason.train(tiny.config(model__path=str(folder), **settings), workdir := tmp_path / "run")
  stored, full = (x / "model.safetensors" for x in (workdir / "base_model", folder))
  assert stored.stat().st_size < 0.5 * full.stat().st_size
  trained = rl4reason.load_model(workdir, tiny.mesh())
  base = rl4reason.load_model(folder, tiny.mesh(), quantise="nf4")
  assert trained.is_quantised and np.abs(logits(trained) - logits(base)).max() > 1e-3
  rl4reason.export(workdir, tmp_path / "adapter", adapter=True)
  again = rl4reason.load_model(tmp_path / "adapter", tiny.mesh(), quantise="nf4")
  np.testing.assert_allclose(logits(again), logits(trained), atol=1e-5)
  with pytest.raises(rl4reason.UserError, match="would be lost in a quantised base"):
    rl4reason.train(tiny.config(model__path=str(workdir), **settings), tmp_path / "next")

  flags = f"--model-path={folder}", "--quantise=nf4", "--max-tokens=3"
  assert (
    run("generate", *flags, "--prompt=12")[1]
    == rl4reason.generate(base, ["12"], max_new_tokens=3)[0] + "\n"
  )
  flags += "--eval-dataset=echo:test", "--limit=2", "--answer-format=last-number"
  assert run("eval", *flags, f"--workdir={tmp_path / 'eval'}")[0] == 0
  assert json.loads((tmp_path / "eval/config.json").read_text())["quantise"] == "nf4"
