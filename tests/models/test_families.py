"""Every model family samples, scores, takes gradients and exports as transformers does."""

import dataclasses

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers

import rl4reason
from rl4reason.models.model import write_folder
from rl4reason.models.weights import init_lora
from rl4reason.rollouts.config import PromptConfig
from rl4reason.rollouts.groups import Group
from rl4reason.sampling.decoding.kv_cache import KVCache
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample
from tests import families, seeing, tiny

CONFIG = rl4reason.SamplingConfig(24, max_rows=8, ignore_stop_tokens=True)
IMAGES = [seeing.noise(50, 31), seeing.noise(9, 23, 1)]
# Beside one device, as (data, fsdp, tensor, expert).
MESHES = [
  ("gemma3", (2, 1, 2)),
  ("qwen3_5_moe", (1, 2, 2, 2)),
  *(pytest.param(x, (2, 2, 2), marks=pytest.mark.slow) for x in families.TEXT | families.VISION),
]


def starts(model):
  """Groups with prompts longer than a window and a chunk, and with prefixes that branch."""
  rng, prefixes = np.random.default_rng(0), [(), (), (6, 7, 8), (6, 7, 9, 5)]
  groups = [Group.start(rng.integers(3, 12, length), prefixes) for length in (41, 1)]
  if model.tokenizer.processor:
    example = rl4reason.Example("1<image>23<image>4", "", images=IMAGES)
    groups[0] = Prompter(model.tokenizer, PromptConfig()).start(example, prefixes)
    # An image's own tokens would mean another image to transformers.
    return groups, 12
  return groups, None


def their_logprobs(theirs, folder, groups, known):
  """The log-probabilities of each rollout's sampled tokens, from its whole sequence alone."""
  for rollout in (x for group in groups for x in group.with_prompts()):
    ids, more = torch.tensor(rollout.tokens)[None], {}
    if (ids < 0).any():
      processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
      more = {**processor(IMAGES, return_tensors="pt"), "mm_token_type_ids": (ids < 0).int()}
      ids = torch.where(ids < 0, theirs.config.image_token_id, ids)
    logits = theirs(input_ids=ids, use_cache=False, **more).logits[0, :-1, :known]
    sampled = torch.tensor(rollout.sampled[1:])
    yield logits.log_softmax(-1)[sampled].gather(1, ids[0, 1:][sampled, None])[:, 0]


def assert_close(ours, theirs):
  for a, b in zip(ours, theirs, strict=True):
    np.testing.assert_allclose(a, b.detach(), rtol=0, atol=1e-4)


def sample_with_evictions(model, groups, monkeypatch, **changes):
  start = KVCache.__init__
  monkeypatch.setattr(KVCache, "__init__", lambda x, *y: start(x, *y) or setattr(x, "capacity", 17))
  tuning = dataclasses.replace(tuning_for(model, 24), page_size=8, **changes)
  found = sample(model, groups, CONFIG, jax.random.key(0), tuning)
  assert found.stats.evictions > 0
  return [dataclasses.replace(x, sampling=CONFIG) for x in found.groups]


@pytest.mark.parametrize(
  ("family", "shape"), [*((x, ()) for x in families.TEXT | families.VISION), *MESHES]
)
def test_a_family_matches_transformers(family, shape, tmp_path, monkeypatch):
  folder = families.save_random(tmp_path / "source", family)
  model = rl4reason.load_model(folder, tiny.mesh(*shape), dtype="float32")
  theirs, (groups, known) = families.load_in_transformers(folder), starts(model)
  model = model.with_decoder(arch=dataclasses.replace(model.decoder.arch, known_tokens=known))

  changes = {"reads_whole_pool": True} if shape else {"is_fused": False}
  groups = sample_with_evictions(model, groups, monkeypatch, **changes)
  expected = list(their_logprobs(theirs, folder, groups, known))
  assert_close([x.logprobs[x.sampled] for group in groups for x in group.rollouts], expected)

  # The loss is a weighted sum of log-probabilities. Its gradient is compared by way of an export.
  advantages = np.random.default_rng(0).normal(size=(2, 4))
  objective = rl4reason.Objective(loss="reinforce", normalisation="sum")
  learner = rl4reason.make_learner(model, objective, optax.identity())
  grads = learner.grads(learner.init(model), learner.make_batch(groups, advantages))
  write_folder(model.with_variables(**grads), tmp_path / "gradient")
  (-sum(a * x.sum() for a, x in zip(advantages.flat, expected, strict=True)) / 8).backward()
  ours = families.load_in_transformers(tmp_path / "gradient").state_dict()
  for name, weight in theirs.named_parameters():
    limit = 2e-4 * float(weight.grad.abs().max()) + 1e-6
    np.testing.assert_allclose(ours[name], weight.grad, rtol=0, atol=limit, err_msg=name)

  lora = init_lora(model.decoder.arch, model.mesh, 2, jax.random.key(0))
  adapted = model.with_variables(lora=jax.tree.map(lambda x: x + 0.05, lora))
  trainers = [x for group in rl4reason.logprobs(adapted, groups) for x in group]
  assert np.abs(trainers[0] - expected[0].detach().numpy()).max() > 0.01
  rl4reason.export(adapted, tmp_path / "merged")
  rl4reason.export(adapted, tmp_path / "adapter", adapter=True)
  merged = families.load_in_transformers(tmp_path / "merged")
  for loaded in (merged, peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")):
    assert_close(trainers, their_logprobs(loaded, folder, groups, known))
  for name in ("merged", "adapter"):
    again = rl4reason.load_model(tmp_path / name, model.mesh, dtype="float32")
    tiny.assert_trees_close(again.variables, adapted.merged().variables, 1e-6)
