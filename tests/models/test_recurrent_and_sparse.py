"""Recurrent layers, experts and windows, beyond what the table of families checks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import rl4reason
from rl4reason.collecting.rollout import sampler_for
from rl4reason.models.attention import kernels
from rl4reason.models.attention.packing import divide, pack
from rl4reason.models.layers.grouped import tiled_product
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.sampling.conversation import take_turns, with_prompt
from rl4reason.sampling.sampler import requests_for, sample
from tests import families, tiny
from tests.sampling.test_sampler import KEY, assert_scores_as_whole_sequences, rows_of, tokens_of

PROMPT = [5, 6, 7, 9] * 9


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
  """Qwen3.5's MoE has every new kind of layer at once."""
  return families.save_random(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text")


@pytest.fixture(scope="module")
def model(hybrid):
  return rl4reason.load_model(hybrid, tiny.mesh())


@pytest.mark.parametrize("cut", [0, 2])
def test_a_state_follows_turns_that_stop_within_a_chunk_or_are_cut_short(model, cut):
  async def answer(row):
    kept = {x: getattr(row, x)[: -cut or None] for x in ("tokens", "source", "logprobs", "entropy")}
    return dataclasses.replace(row, **kept).then(Rollout.given([9, 4], TokenSource.OBSERVATION))

  async def partner(seat):
    return with_prompt(seat.request.group, await take_turns(seat, seat.request.group, answer))

  groups = [Group.start([n, *PROMPT], [()] * 4) for n in (3, 4, 8)]
  groups = [dataclasses.replace(x, partner=partner) for x in groups]
  found = sample(model, groups, rl4reason.SamplingConfig(30, 2.0, stop=["1"], max_rows=8), KEY)
  assert sum((x.source == TokenSource.OBSERVATION).sum() for x in rows_of(found)) > 24
  assert_scores_as_whole_sequences(model, found, 2.0)


def test_a_groups_prompt_runs_once_in_sampling_and_in_the_update(model):
  def sampled(rows, slots):
    config = rl4reason.SamplingConfig(1, max_rows=slots)
    return sample(model, [Group.start(PROMPT, [()] * rows)], config, KEY)

  together, in_turn = sampled(8, slots=8), sampled(8, slots=2)
  assert in_turn.stats.flops == together.stats.flops < 1.5 * sampled(1, slots=8).stats.flops
  assert tokens_of(in_turn) == tokens_of(together)
  rows = [np.array([*PROMPT, n, n]) for n in range(8)]
  chunks = pack(
    [rows], 128, "blockwise", recurrence=model.decoder.arch.recurrence
  ).prefix_tree.chunks
  assert (chunks.places < 128).sum() == len(PROMPT) + 16


@pytest.mark.parametrize("seed", range(3))
def test_chunks_follow_every_sequence_of_a_branching_pack(model, seed):
  rng, arch = np.random.default_rng(seed), model.decoder.arch
  rows = [(rng.random(rng.integers(1, 90)) < 0.05).astype(int) for _ in range(60)]
  members, size = divide(rows, arch, "blockwise", tokens=512, rows=64, shards=1)
  for own in members:
    packs = pack([[rows[i] for i in own]], size, "blockwise", recurrence=arch.recurrence)
    places, parents = packs.prefix_tree.chunks.places[0], packs.prefix_tree.chunks.parents[0]
    assert len(parents) in (size // 16, size // 8)
    for path in packs.paths[0]:
      chunk, read = np.argwhere(places == path[-1])[0, 0], []
      while chunk >= 0:
        chunk, read = parents[chunk], [*places[chunk][places[chunk] < size], *read]
      assert read[: len(path)] == path.tolist()


@pytest.mark.parametrize(
  ("is_cpu", "sizes"),
  [
    (True, [40, 0, 3, 17]),
    (False, [200, 0, 3, 17]),
    (False, [700, 0, 3, 17]),
    (False, [0, 1] + [0] * 9),
  ],
)
def test_tiles_give_the_grouped_product_and_its_gradients(is_cpu, sizes):
  rng, sizes = np.random.default_rng(0), np.array(sizes)
  rows, weights = rng.normal(size=(sizes.sum() + 5, 8)), rng.normal(size=(len(sizes), 6, 8))

  def outputs(product):
    out, pull_back = jax.vjp(product, jnp.asarray(rows), jnp.asarray(weights))
    return out, pull_back(jnp.cos(jnp.arange(out.size).reshape(out.shape)))

  expected = outputs(lambda x, w: jax.lax.ragged_dot(x, w.mT, sizes))
  tiny.assert_trees_close(outputs(lambda x, w: tiled_product(is_cpu, x, w, sizes)), expected)


@pytest.mark.parametrize("kernel", ["blockwise", "pallas", "cudnn"])
def test_each_kernel_keeps_to_a_window(kernel, monkeypatch):
  fused = jax.nn.dot_product_attention
  monkeypatch.setattr(
    jax.nn, "dot_product_attention", lambda *x, **y: fused(*x, **y | {"implementation": "xla"})
  )
  assert kernels.check_kernel(kernel, 1, 8, "float32", slides=True).passed


def test_published_extras_are_skipped(hybrid, tmp_path, model):
  tensors = safetensors.numpy.load_file(hybrid / "model.safetensors")
  for path in hybrid.iterdir():
    (tmp_path / path.name).write_bytes(path.read_bytes())
  safetensors.numpy.save_file(
    tensors | {"mtp.fc.weight": np.ones(3)}, tmp_path / "model.safetensors"
  )
  assert rl4reason.load_model(tmp_path, tiny.mesh()).version == model.version


def config_for(folder, **changes):
  settings = {"model__path": str(folder), "prompts_per_step": 4, "data__eval": None, "steps": 2}
  config = tiny.config(**settings | changes)
  config.reward = lambda example, response: float(sum(response.tokens) % 2)
  return config


@pytest.mark.parametrize(
  "changes",
  [
    {"model__lora_rank": 2, "model__quantise": "nf4", "model__dtype": "bfloat16"},
    {"method": "es", "es__population": 4, "mesh__fsdp": 2},
    *tiny.slow({"objective": "ppo", "mesh__expert": 2}, {"model__remat": True}),
  ],
)
def test_a_run_trains_resumes_exactly_and_exports(hybrid, tmp_path, changes):
  rl4reason.train(config_for(hybrid, **changes), tmp_path / "whole")
  for steps in (1, 2):
    rl4reason.train(config_for(hybrid, **changes, steps=steps), tmp_path / "parts")
  assert tiny.metrics(tmp_path / "parts") == tiny.metrics(tmp_path / "whole")
  rl4reason.export(tmp_path / "whole", tmp_path / "export", dtype="float32")
  before, after = (
    families.load_in_transformers(x).state_dict() for x in (hybrid, tmp_path / "export")
  )
  name = "model.layers.0.linear_attn.out_proj.weight"
  assert 0 < (after[name] - before[name]).abs().max() < 0.2


def test_low_rank_noise_reaches_recurrent_layers(tmp_path):
  folder = families.save_random(tmp_path / "model", "qwen3_5_text")
  config = config_for(
    folder, method="es", es__population=8, es__noise_rank=1, es__sigma=0.1, steps=1
  )
  rl4reason.train(config, tmp_path / "run")
  before, after = (rl4reason.load_model(x, tiny.mesh()) for x in (folder, tmp_path / "run"))
  weights = [
    x.variables["params"]["layers"]["block_0"]["delta"]["qkv"]["weight"] for x in (before, after)
  ]
  assert np.abs(weights[0] - weights[1]).max() > 0


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"method": "es", "es__noise_rank": 1}, "leave this model's experts out"),
    ({"method": "es", "mesh__expert": 2}, "mesh.expert=1"),
    ({"model__quantise": "int8"}, "needs a model.lora_rank"),
  ],
)
def test_what_cannot_be_combined_is_named_before_anything_is_stored(
  hybrid, tmp_path, changes, message
):
  with pytest.raises(rl4reason.UserError, match=message):
    rl4reason.train(config_for(hybrid, **changes), tmp_path)
  assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_the_update_uses_the_samplers_experts(family, tmp_path):
  folder = families.save_random(tmp_path, family)
  sparse = rl4reason.load_model(folder, tiny.mesh()).with_decoder(dtype="bfloat16")
  config = rl4reason.SamplingConfig(12, 2.0, ignore_stop_tokens=True)
  with sampler_for(config).set_weights(sparse) as sampler:
    sampler.submit(requests_for(sparse, [Group.start([5], [()] * 4)], config, KEY))
    ((_, group),) = sampler.take()
  arch, group = sparse.decoder.arch, dataclasses.replace(group, sampling=config)
  assert all(
    row.experts.shape == (12, arch.layers, 2) and row.experts.min() == 0 for row in group.rollouts
  )
  learner = rl4reason.make_learner(sparse, rl4reason.Objective(), optax.sgd(0.0))

  def gap(change):
    rows = tuple(dataclasses.replace(row, experts=change(row.experts)) for row in group.rollouts)
    batch = learner.make_batch([dataclasses.replace(group, rollouts=rows)], [[1, -1, 1, -1]])
    return learner.train_step(learner.init(sparse), batch)[1]["logprob_gap"]

  assert gap(lambda x: x) < 0.02 and gap(lambda x: (x + 1) % 6) > 3 * gap(lambda x: x)
