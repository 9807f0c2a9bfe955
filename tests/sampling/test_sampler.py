import dataclasses

import jax
import numpy as np
import pytest

from rl4reason import UserError
from rl4reason.models.weights import init_lora
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.sampling.sampler import sample
from tests import tiny

KEY = jax.random.key(0)
LONG = SamplingConfig(20, ignore_stop_tokens=True)


def starts(prefixes=((),) * 4):
  return [Group.start(prompt, prefixes) for prompt in ([5], [5, 6, 7], [8, 9] * 6)]


def rows_of(sampled):
  return [row for group in sampled.groups for row in group.rollouts]


def tokens_of(sampled):
  return [row.tokens.tolist() for row in rows_of(sampled)]


def assert_scores_as_whole_sequences(model, sampled, temperature):
  tokens, mask = tiny.whole_sequences(sampled.groups, width=128)
  plain = tiny.plain_logprobs(model.decoder, model.variables, tokens, temperature)
  for name, expected in zip(("logprobs", "entropy"), plain, strict=True):
    found = np.concatenate([getattr(row, name)[row.sampled] for row in rows_of(sampled)])
    np.testing.assert_allclose(found, expected[mask[:, 1:]], atol=2e-5)


@pytest.mark.parametrize(
  "prefixes",
  [
    [()] * 4,
    [(6, 7, 8)] * 4,
    [(), (6,), (6, 7) * 20, (9, 9)],
    [(6, 7, 8), (6, 7), (6, 7, 9), (6, 7)],
  ],
)
def test_logprobs_are_those_of_the_whole_untruncated_sequence(model, prefixes):
  config = dataclasses.replace(LONG, temperature=0.7, top_k=5, top_p=0.9)
  sampled = sample(model, starts(prefixes), config, KEY)
  assert_scores_as_whole_sequences(model, sampled, 0.7)
  for row, prefix in zip(rows_of(sampled), prefixes * 3, strict=True):
    assert tuple(row.tokens[: len(prefix)]) == prefix
    assert row.source.tolist() == [TokenSource.EXPERT] * len(prefix) + [TokenSource.POLICY] * 20


def test_lora_adapters_are_sampled_from(model):
  lora = jax.tree.map(lambda x: x + 0.05, init_lora(model.decoder.arch, model.mesh, 2, KEY))
  adapted = model.with_variables(lora=lora)
  sampled = sample(adapted, starts(), LONG, KEY)
  assert_scores_as_whole_sequences(adapted, sampled, 1.0)
  assert tokens_of(sampled) != tokens_of(sample(model, starts(), LONG, KEY))


def test_greedy_takes_the_likeliest_token(model):
  sampled = sample(model, starts(), dataclasses.replace(LONG, temperature=0), KEY)
  tokens, mask = tiny.whole_sequences(sampled.groups)
  likeliest = tiny.plain_logits(model.decoder, model.variables, tokens).argmax(-1)
  np.testing.assert_array_equal(tokens[mask], likeliest[:, :-1][mask[:, 1:]])


def test_a_later_turn_continues_from_the_same_ids(model):
  first = sample(model, starts(), LONG, KEY)
  seen = Rollout.given([9, 9, 9], TokenSource.OBSERVATION)
  groups = [Group(g.prompt, tuple(row.then(seen) for row in g.rollouts)) for g in first.groups]
  second = sample(model, groups, LONG, jax.random.key(1))
  assert [row[:23] for row in tokens_of(second)] == [[*row, 9, 9, 9] for row in tokens_of(first)]
  assert_scores_as_whole_sequences(model, second, 1.0)


def test_every_stop_token_ends_a_row_and_is_kept_as_sampled(model):
  stops = (tiny.STOP, 7)
  assert model.tokenizer.hf.pad_token_id == tiny.STOP
  model = dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, stop_ids=stops))
  rows = rows_of(sample(model, starts([()] * 16), SamplingConfig(6), KEY))
  assert {row.finish for row in rows} == {"stop_token", "length"}
  assert {row.tokens[-1] for row in rows if row.finish == "stop_token"} == set(stops)
  for row in rows:
    assert row.sampled.all() and not np.isin(row.tokens[:-1], stops).any()
    assert (row.finish == "stop_token") == (row.tokens[-1] in stops)
    assert row.finish == "stop_token" or len(row.tokens) == 6


def test_decoding_ends_when_the_last_row_does(model):
  sampled = sample(model, starts(), SamplingConfig(1000), KEY)
  lengths = [len(row) for row in tokens_of(sampled)]
  assert max(lengths) < 1000
  assert sampled.stats.tokens == sum(lengths)
  assert sampled.stats.decode_steps == max(lengths)


@pytest.mark.parametrize("end", [2, 16, 17, 18, 20])
def test_a_stop_string_ends_a_row_at_the_token_that_completes_it(model, end):
  free, decode = tokens_of(sample(model, starts(), LONG, KEY)), model.tokenizer.decode
  stop = decode(free[0][max(0, end - 3) : end])
  stopped = rows_of(sample(model, starts(), dataclasses.replace(LONG, stop=["never", stop]), KEY))
  assert stopped[0].finish == "stop_string"
  for whole, row in zip(free, stopped, strict=True):
    first = next((n for n in range(1, 21) if stop in decode(whole[:n])), None)
    assert (row.tokens.tolist(), row.finish) == (
      whole[:first],
      "stop_string" if first else "length",
    )


def test_a_whole_expert_row_is_not_sampled(model):
  trace = (6, 7, tiny.STOP)
  expert, other = sample(model, [Group.start([5], [trace, ()])], LONG, KEY).groups[0].rollouts
  assert (tuple(expert.tokens), expert.finish, len(other.tokens)) == (trace, "stop_token", 20)
  assert sample(model, [Group.start([5], [trace])], LONG, KEY).stats.slots == 0


def test_rows_draw_apart_and_alike_on_any_mesh_or_batching(model):
  same_prompts = [Group.start([5, 6], [()] * 4)] * 3
  expected = tokens_of(sample(model, same_prompts, LONG, KEY))
  assert len(set(map(tuple, expected))) == 12
  assert (
    tokens_of(sample(model, same_prompts, dataclasses.replace(LONG, max_rows=4), KEY)) == expected
  )
  assert tokens_of(sample(tiny.model(tiny.mesh(2, 2, 2)), same_prompts, LONG, KEY)) == expected
  assert tokens_of(sample(model, same_prompts, LONG, jax.random.key(1))) != expected


def test_other_lengths_and_settings_compile_nothing(model):
  sample(model, starts([(), (6,), (), ()]), LONG, KEY)
  others = [Group.start([7] * n, [(6,) * n, (), (8, 9), ()]) for n in (2, 9, 15)]
  config = dataclasses.replace(LONG, temperature=0.3, top_k=3, top_p=0.5, stop=["12"])
  with jax.no_tracing():
    assert sample(model, others, config, KEY).stats.tokens > 0


@pytest.mark.parametrize(
  ("prompt", "message"),
  [([], "empty"), ([16], "id 16 is outside"), ([5] * 2040, "context of 2048")],
)
def test_prompts_that_do_not_fit_are_refused(model, prompt, message):
  with pytest.raises(UserError, match=message):
    sample(model, [Group.start(prompt, [()])], LONG, KEY)
