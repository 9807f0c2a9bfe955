"""The learner's device code: log-probabilities and gradients of one micro-batch.

A micro-batch is a few groups. What their rows share runs once, forwards and backwards; the rows
run `rows` at a time against that cache.
"""

import dataclasses
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp

from rl4reason.models.attention import Cache
from rl4reason.models.decoder import Decoder, Variables, head_of, read
from rl4reason.models.logprobs import token_logprobs
from rl4reason.runtime.mesh import Tree
from rl4reason.sampling.rollouts import Batch, Source
from rl4reason.training import objectives
from rl4reason.training.objectives import Objective

Sums = dict[str, jax.Array]


@flax.struct.dataclass
class MicroBatch:
  batch: Batch
  advantage: Any  # [P, G]
  weight: Any  # [P, G], from `objectives.row_weights`; 0 for rows with no loss
  old: Any  # [P, G, T], the trainer's log-probabilities at the rollout weights
  reference: Any  # [P, G, T]


@dataclasses.dataclass(frozen=True)
class Passes:
  """The forward and backward passes of one decoder under one objective."""

  decoder: Decoder
  objective: Objective
  temperature: float
  rows: int

  def logprobs(self, variables: Variables, micro: MicroBatch) -> jax.Array:
    """Log-probabilities [P, G, T] of the trained tokens, and zero elsewhere."""
    shared = self._read_shared(variables, micro.batch)
    parts = jax.lax.map(lambda part: self._score(variables, shared, part)[0], self._split(micro))
    return parts.swapaxes(0, 1).reshape(micro.old.shape)

  def accumulate(
    self, grads: Variables, trained: Variables, frozen: Variables, micro: MicroBatch, fresh: Any
  ) -> tuple[Variables, Sums]:
    """Adds the micro-batch's gradient to `grads`. Also returns sums for the metrics.

    `fresh` says that the weights are still those that sampled, so `micro.old` is not needed.
    """

    def shared_part(trained: Variables) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
      cache = self._read_shared(frozen | trained, micro.batch)
      return (cache.keys, cache.values), cache.mask

    shared, pull_back, mask = jax.vjp(shared_part, trained, has_aux=True)

    def loss(trained: Variables, shared: Tree, part: MicroBatch) -> tuple[jax.Array, Sums]:
      return self._loss(frozen | trained, Cache(shared[0], shared[1], mask), part, fresh)

    def add_rows(totals: Tree, part: MicroBatch) -> tuple[Tree, Sums]:
      new, sums = jax.grad(loss, argnums=(0, 1), has_aux=True)(trained, shared, part)
      return jax.tree.map(jnp.add, totals, new), sums

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), shared)
    (grads, d_shared), sums = jax.lax.scan(add_rows, (grads, zeros), self._split(micro))
    (from_shared,) = pull_back(jax.tree.map(lambda d, x: d.astype(x.dtype), d_shared, shared))
    return jax.tree.map(jnp.add, grads, from_shared), jax.tree.map(jnp.sum, sums)

  def _loss(
    self, variables: Variables, shared: Cache, part: MicroBatch, fresh: jax.Array
  ) -> tuple[jax.Array, Sums]:
    objective, mask = self.objective, _trained(part)
    logprobs, entropy = self._score(variables, shared, part)
    old = jnp.where(fresh, jax.lax.stop_gradient(logprobs), part.old)
    sampled = jnp.where(mask, part.batch.logprobs[..., 1:], 0)

    loss, clipped = objectives.policy_loss(
      objective, logprobs, old, part.advantage[..., None], mask
    )
    sums = {"tokens": mask, "clipped": clipped, "logprob_gap": jnp.abs(old - sampled)}
    if objective.mismatch != "ignore":
      loss *= objectives.mismatch_weights(old, sampled, objective)
    if objective.kl:
      sums["kl"] = objectives.kl_estimate(logprobs, part.reference, objective.kl_estimator)
      loss += objective.kl * sums["kl"]
    if objective.entropy:
      loss -= objective.entropy * entropy
    sums["loss"] = loss * part.weight[..., None]
    sums = {name: jnp.where(mask, x, 0).sum() for name, x in sums.items()}
    return sums["loss"], sums

  def _read_shared(self, variables: Variables, batch: Batch) -> Cache:
    return read(self.decoder, variables, batch.shared_tokens, batch.shared_source != Source.PAD)[1]

  def _score(
    self, variables: Variables, shared: Cache, part: MicroBatch
  ) -> tuple[jax.Array, jax.Array]:
    tokens, source = part.batch.tokens, part.batch.source
    hidden, _ = read(
      self.decoder, variables, tokens[..., :-1], source[..., 1:] != Source.PAD, [shared]
    )
    return token_logprobs(
      hidden,
      head_of(self.decoder, variables),
      tokens[..., 1:],
      _trained(part),
      jnp.float32(self.temperature),
      with_entropy=self.objective.entropy > 0,
    )

  def _split(self, micro: MicroBatch) -> MicroBatch:
    """Per-row arrays from [P, G, ...] to [G / rows, P, rows, ...]."""
    own = dataclasses.replace(micro.batch, shared_tokens=None, shared_source=None)
    return jax.tree.map(
      lambda x: x.reshape(len(x), -1, self.rows, *x.shape[2:]).swapaxes(0, 1),
      dataclasses.replace(micro, batch=own),
    )


def _trained(micro: MicroBatch) -> jax.Array:
  return (micro.batch.source[..., 1:] == Source.POLICY) & (micro.weight[..., None] > 0)
