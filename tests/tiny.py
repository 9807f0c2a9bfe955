"""Small real models, configs and rollouts, and a plain reference that shares nothing."""

import base64
import dataclasses
import functools
import gzip
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rl4reason
from rl4reason.devices.mesh import MeshConfig, make_mesh
from rl4reason.learner import objectives
from rl4reason.models.decoder import Decoder, head_of
from rl4reason.models.scratch import ScratchConfig, scratch_model
from rl4reason.rewards.scoring import Scores
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.runtime import settings
from rl4reason.workdirs.jsonl import read_rows
from tests.golden import DEPENDS_ON_SCHEDULING

VOCAB = 16
STOP = 2
_LONGER_ROWS = {"samples_per_prompt": 8, "sampling__max_new_tokens": 4}


def slow(*values):
  """Parameters that are left to `make test-slow`."""
  return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def mesh(data=1, fsdp=1, tensor=1, expert=1):
  return make_mesh(MeshConfig(data, fsdp, tensor, expert))


def model(on=None, seed=0):
  """16 tokens, with weights large enough that the output depends on the context."""
  config = ScratchConfig(width=32, heads=4, alphabet="0123456789 ")
  small = scratch_model(config, on or mesh(), jax.random.key(seed))
  params = small.variables["params"]
  return small.with_variables(params=params | {k: params[k] * 8 for k in ("head", "embedding")})


def config(**changes):
  """A few steps of grpo_tiny on one device. In keys, "__" stands for a dot."""
  result = rl4reason.load_config("grpo_tiny")
  changes = {"steps": 4, "mesh__fsdp": 1, "evaluation__problems": 16, **_LONGER_ROWS, **changes}
  result.logging.pictures = False  # Drawing the curve would take longer than the steps.
  settings.override(result, {key.replace("__", "."): value for key, value in changes.items()})
  return result


def metrics(workdir):
  """A run's metrics without the timings."""
  rows = read_rows(workdir / "metrics.jsonl")
  return [{k: v for k, v in row.items() if "second" not in k} for row in rows]


def without_scheduling(row):
  """A step's metrics without those that depend on how rows were dealt to slots and devices."""
  return {name: x for name, x in row.items() if name not in DEPENDS_ON_SCHEDULING}


def ragged_groups(seed=0, count=3, rows=4):
  """Groups with prompts and responses of unlike lengths, and with each kind of forced prefix."""
  rng = np.random.default_rng(seed)

  def given(low, high, source):
    return Rollout.given(rng.integers(0, VOCAB, rng.integers(low, high + 1)), source)

  groups = []
  for index in range(count):
    common = given(3, 3, TokenSource.EXPERT) if index % 3 == 1 else Rollout.given()
    # Rows have their prefixes in pairs, since a row with no peer has no advantage.
    own = [given(n % 3, n % 3, TokenSource.EXPERT) for n in range(0, rows, 2)]
    prefixes = [common.then(own[g // 2]) if index % 3 == 2 else common for g in range(rows)]
    rollouts = [prefix.then(given(1, 6, TokenSource.POLICY)) for prefix in prefixes]
    groups.append(Group(rng.integers(0, VOCAB, 1 + 5 * (index % 3)), tuple(rollouts)))
  return groups, [rng.normal(size=rows) for _ in groups]


def scored(groups, rewards, objective=None, **sampling):
  """Made-up groups, as if `collect` had sampled and scored them."""
  sampling = rl4reason.SamplingConfig(**{"max_new_tokens": 4} | sampling)
  return [
    rl4reason.ScoredGroup(
      dataclasses.replace(group, sampling=sampling),
      Scores(np.asarray(x), {}),
      collected_for=objective,
    )
    for group, x in zip(groups, rewards, strict=True)
  ]


def gradient(model, scored, objective, **options):
  """The learner's gradient for the model's own trained weights."""
  learner = rl4reason.make_learner(model, objective, optax.identity(), **options)
  return learner.grads(learner.init(model), learner.make_batch(scored))[model.trained_collection]


def forward(decoder, variables, tokens, mask, past=()):
  """The hidden states [B, G, T, D] of token ids [B, G, T], and their KV cache."""
  return decoder.apply(variables, tokens, mask, past, method=Decoder.text)


@functools.partial(jax.jit, static_argnums=0)
def plain_logits(decoder, variables, tokens):
  """Logits [B, T, V] of whole sequences: no cache, no sharing, no chunks, no masked tokens."""
  hidden, _ = forward(decoder, variables, tokens[:, None], jnp.ones_like(tokens[:, None], bool))
  return hidden[:, 0].astype(jnp.float32) @ head_of(decoder, variables).T.astype(jnp.float32)


def whole_sequences(groups, width=48):
  """Tokens [B, width] with the prompt repeated in every row, and which of them were sampled."""
  rows = [Rollout.given(g.prompt).then(row) for g in groups for row in g.rollouts]
  tokens, sampled = np.zeros((len(rows), width), np.int32), np.zeros((len(rows), width), bool)
  for i, row in enumerate(rows):
    tokens[i, : len(row.tokens)], sampled[i, : len(row.tokens)] = row.tokens, row.sampled
  return tokens, sampled


def plain_logprobs(decoder, variables, tokens, temperature=1.0):
  """The log-probability and entropy [B, T - 1] of each token after the first."""
  log_probs = jax.nn.log_softmax(
    plain_logits(decoder, variables, tokens)[:, :-1, : decoder.arch.known_tokens] / temperature
  )
  picked = jnp.take_along_axis(log_probs, tokens[:, 1:, None], -1)[..., 0]
  return picked, -(jnp.exp(log_probs) * log_probs).sum(-1)


def assert_trees_close(actual, expected, tolerance=1e-4):
  """Within `tolerance` of each expected array's largest entry, which must not be zero."""
  assert jax.tree.structure(actual) == jax.tree.structure(expected)
  for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
    scale = np.abs(e).max()
    assert scale > 0
    np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * scale)


def collect(model, config, examples):
  """A first step's groups under `config`, as `train` would collect them."""
  names = ("guide", "prompts_per_step", "sampling", "prompt", "environment")
  options = {name: getattr(config, name) for name in names}
  options |= {"n": config.samples_per_prompt, "key": jax.random.key(0)}
  return rl4reason.collect(model, examples, config.reward, config.objective, **options)


def policy_loss(objective, logprobs, old_logprobs, advantages, mask):
  """Each token's loss, and whether it was clipped."""
  inputs = rl4reason.LossInputs(logprobs, old_logprobs, advantages, mask, None, None)
  loss, metrics = objectives.policy_loss(objective, inputs)
  return loss, metrics["clipped"]


def browsable_groups(path):
  """The groups of rollouts that a report's page holds."""
  (data,) = re.findall(r'<template id="data">(.*)</template>', path.read_text())
  return json.loads(gzip.decompress(base64.b64decode(data)))["groups"]
