"""Refilling, eviction and shared pages change what sampling costs, and never what it draws."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from benchmarks.speed import program_shapes
from rl4reason.models.attention import cudnn
from rl4reason.models.attention.kernels import check_kernel
from rl4reason.models.weights import init_params
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group
from rl4reason.sampling.decoding import kv_cache, weights
from rl4reason.sampling.decoding.kv_cache import KVCache
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.sampling.sampler import Sampler, requests_for, sample
from tests import tiny
from tests.sampling.test_sampler import KEY, assert_scores_as_whole_sequences, rows_of, tokens_of

CONFIG = SamplingConfig(
  40, temperature=3.0, max_rows=8, stop=["12", "34", "56"], ignore_stop_tokens=True
)
PREAMBLE = [5, 6, 7] * 11
GROUPS = [Group.start(PREAMBLE + [n] * n, [(), (), (6, 7), ()] * 2) for n in (3, 4, 8, 9)]
PAGE_BYTES = 2 * 2 * 8 * 32 * 4  # Keys and values of 2 layers, 8 tokens, width 32, in float32.


def tuned(model, **changes):
  return dataclasses.replace(tuning_for(model, 40), **{"page_size": 8} | changes)


@pytest.fixture(scope="module")
def unhurried(model):
  return sample(model, GROUPS, CONFIG, KEY, tuned(model))


def test_any_number_of_slots_gives_the_same_samples(model, unhurried):
  assert max(map(len, tokens_of(unhurried))) > 32
  assert_scores_as_whole_sequences(model, unhurried, 3.0)
  for rows in (1, 5):
    config = dataclasses.replace(CONFIG, max_rows=rows)
    assert tokens_of(sample(model, GROUPS, config, KEY, tuned(model))) == tokens_of(unhurried)


@pytest.mark.parametrize(
  ("shape", "changes"),
  [
    ((1, 1, 1), {"is_fused": False, "row_unit": 4}),
    ((2, 1, 2), {"reads_whole_pool": True, "row_unit": None, "loops_over_stacks": False}),  # A GPU.
  ],
)
def test_evicted_rows_draw_the_same_tokens_with_the_right_logprobs(
  model, unhurried, shape, changes, monkeypatch
):
  monkeypatch.setattr(kv_cache, "_GATHERED_BYTES", 2 * PAGE_BYTES)  # So that the loops take turns.
  monkeypatch.setattr(kv_cache, "_MIN_PAGES", 16)  # So that a pool that is read whole has to grow.
  spread = tiny.model(tiny.mesh(*shape))
  tuning = tuned(spread, cache_bytes=24 * PAGE_BYTES // shape[2], **changes)
  found = sample(spread, GROUPS, CONFIG, KEY, tuning)
  assert found.stats.evictions > 0 == unhurried.stats.evictions
  assert tokens_of(found) == tokens_of(unhurried)
  assert_scores_as_whole_sequences(model, found, 3.0)


def test_layers_that_have_arrays_of_their_own_give_the_same_samples(model, unhurried, monkeypatch):
  monkeypatch.setattr(weights, "copies_each_layer", lambda _: True)
  spread = tiny.model(tiny.mesh(1, 2, 2))
  (q, _) = (
    x.variables["params"]["q"]["weight"] for x in weights.SharedWeights(spread).weights.layers
  )
  assert q.sharding.shard_shape(q.shape) == (
    16,
    32,
  )  # Split by heads, and whole on each data shard.
  assert tokens_of(sample(spread, GROUPS, CONFIG, KEY, tuned(spread))) == tokens_of(unhurried)


def test_pages_that_a_fused_kernel_reads_one_by_one_give_the_same_samples(
  model, unhurried, monkeypatch
):
  def like_cudnn(q, k, v, counts):
    scores = jax.numpy.where(np.arange(k.shape[2]) < counts[:, None, None], q @ k.mT, -np.inf)
    scores *= q.shape[-1] ** -0.5
    calls.append(q.shape)
    return jax.nn.softmax(scores) @ v, jax.nn.logsumexp(scores, -1)

  calls = []
  monkeypatch.setattr(cudnn, "attend_to_pages", like_cudnn)
  assert check_kernel("cudnn_pages", 2, 8, "float32").passed
  monkeypatch.setattr(kv_cache, "reads_pages_fused", lambda *_: True)
  found = sample(model, GROUPS, CONFIG, KEY, tuned(model, reads_whole_pool=True))
  assert len(calls) > 1 and tokens_of(found) == tokens_of(unhurried)
  assert_scores_as_whole_sequences(model, found, 3.0)
  monkeypatch.setattr(cudnn, "attend_to_pages", lambda *x: like_cudnn(*x[:3], x[3] + 1))
  assert not check_kernel("cudnn_pages", 2, 8, "float32").passed


def test_an_accelerator_compiles_few_shapes_and_computes_mostly_live_rows():
  found = program_shapes.simulate(steps=2, prompts=16, limit=1024, median=256)
  assert found["programs"]["decode"] <= 6 and found["programs"]["gradient"] <= 3
  assert found["live_rows"] > 0.6


def test_a_row_that_outgrows_the_whole_cache_runs_alone(model):
  groups, config = [Group.start([5, 6], [()] * 2)], SamplingConfig(20, ignore_stop_tokens=True)
  found = sample(model, groups, config, KEY, tuned(model, cache_bytes=PAGE_BYTES))
  assert found.stats.decode_steps == 40
  assert_scores_as_whole_sequences(model, found, 1.0)


def test_a_pool_that_is_read_whole_shrinks_as_its_rows_finish(model, monkeypatch):
  sizes, fit = [], KVCache.fit

  def watched(cache, *args):
    fit(cache, *args)
    sizes.append(cache.pools[0][0].shape[2])

  monkeypatch.setattr(KVCache, "fit", watched)
  monkeypatch.setattr(kv_cache, "_MIN_PAGES", 16)
  # A script ends the long prompts' rows at once, so the last group's pages move to the front.
  ending = [Group.start([n, *PREAMBLE * 2], [()] * 2, [tiny.STOP]) for n in (3, 4, 8)]
  groups = [*ending, Group.start([5] * 9, [()] * 2, [9] * 10)]
  found = sample(model, groups, SamplingConfig(40, 3.0), KEY, tuned(model, reads_whole_pool=True))
  assert sizes[-1] < sizes[0] and all(row.sampled.any() for row in found.groups[-1].rollouts)
  assert_scores_as_whole_sequences(model, found, 3.0)


def test_a_prompt_is_computed_stored_and_read_once(model, monkeypatch):
  views, decode_view = [], KVCache.decode_view
  monkeypatch.setattr(
    KVCache, "decode_view", lambda *args: views.append(decode_view(*args)) or views[-1]
  )

  def flops(rows, slots):
    config = SamplingConfig(1, max_rows=slots)
    return sample(
      model, [Group.start(PREAMBLE, [()] * rows)], config, KEY, tuned(model)
    ).stats.flops

  together = flops(8, slots=8)
  own, shared = views[0].reads
  assert (own.pages >= 0).sum() == 8 and (shared.pages >= 0).sum() == len(PREAMBLE) // 8
  # The prompt outlasts its first readers, for the rows that had to wait.
  assert flops(8, slots=2) == together < 1.5 * flops(1, slots=8)


def test_slots_are_refilled_while_long_rows_run(model):
  stop = tiny.VOCAB  # It is never drawn, so it comes only where a script forces it.
  lengths = np.clip(np.random.default_rng(0).lognormal(4, 0.9, 64), 1, 400).astype(int)
  model = dataclasses.replace(
    model, tokenizer=dataclasses.replace(model.tokenizer, stop_ids=(stop,))
  )
  groups = [Group.start([5], [()], [-1] * (n - 1) + [stop]) for n in lengths]
  sampled = sample(model, groups, SamplingConfig(400, max_rows=8), KEY)
  assert [len(row.tokens) for row in rows_of(sampled)] == lengths.tolist()
  assert 0.9 < sampled.stats.occupancy < 1
  assert sampled.stats.decode_steps <= 1.25 * lengths.sum() / 8 + lengths.max()
  assert sampled.stats.decode_steps < 0.6 * lengths.reshape(-1, 8).max(1).sum()


def test_groups_come_out_while_others_run_and_the_queue_is_read_as_needed(model):
  taken, sampler = [], Sampler(CONFIG, tuned(model)).set_weights(model)
  requests = functools.partial(requests_for, model, config=CONFIG, key=KEY)
  sampler.submit(taken.append(request) or request for request in requests(GROUPS * 3))
  steps = []
  for finished in iter(sampler.take, []):
    if not steps:
      assert len(taken) < 12
      sampler.submit(requests(GROUPS[:1], first_number=12))
    steps += [(sampler.stats.decode_steps, request.number) for request, _ in finished]
  assert sorted(number for _, number in steps) == list(range(13))
  assert steps[0][0] < sampler.stats.decode_steps / 2


def test_bfloat16_samples_are_the_same_for_any_number_of_slots(model):
  arch = dataclasses.replace(model.decoder.arch, kv_heads=1)
  params = init_params(arch, model.mesh, KEY)
  model = model.with_decoder(arch=arch, dtype="bfloat16").with_variables(params=params)
  few, many = (
    rows_of(sample(model, GROUPS, dataclasses.replace(CONFIG, max_rows=rows), KEY))
    for rows in (3, 16)
  )
  for a, b in zip(few, many, strict=True):
    # One value rounded another way would show as a difference of about 1e-3.
    np.testing.assert_allclose(a.logprobs, b.logprobs, atol=2e-6)
