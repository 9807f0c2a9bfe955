"""The learner's device code: log-probabilities and gradients of one micro-batch."""

import dataclasses

import jax
import jax.numpy as jnp

from rl4reason.models.decoder import Decoder, Variables, head_of, read
from rl4reason.models.logprobs import token_logprobs
from rl4reason.training import objectives
from rl4reason.training.micro_batches import MicroBatch
from rl4reason.training.objectives import Objective

Sums = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Passes:
  """The forward and backward passes of one decoder under one objective."""

  decoder: Decoder
  objective: Objective
  temperature: float
  chunk: int  # Tokens per device whose logits exist at one time,
  words: int | None  # and for how many words of the vocabulary, if not for all.

  def logprobs(self, variables: Variables, micro: MicroBatch) -> jax.Array:
    """Log-probabilities [B, N, L] of the trained tokens, and zero elsewhere."""
    return self._score(variables, micro)[0]

  def gradient(
    self, trained: Variables, frozen: Variables, micro: MicroBatch, fresh: jax.Array
  ) -> tuple[Variables, Sums]:
    """The micro-batch's share of the gradient, and sums for the metrics.

    `fresh` says that the weights are still those that sampled, so `micro.old` is not needed.
    """
    return jax.grad(lambda x: self._loss(frozen | x, micro, fresh), has_aux=True)(trained)

  def _loss(
    self, variables: Variables, micro: MicroBatch, fresh: jax.Array
  ) -> tuple[jax.Array, Sums]:
    objective, mask = self.objective, micro.places >= 0
    logprobs, entropy = self._score(variables, micro)
    old = jnp.where(fresh, jax.lax.stop_gradient(logprobs), micro.old)

    loss, clipped = objectives.policy_loss(
      objective, logprobs, old, micro.advantage[..., None], mask
    )
    sums = {"tokens": mask, "clipped": clipped, "logprob_gap": jnp.abs(old - micro.sampled)}
    if objective.mismatch != "ignore":
      loss *= objectives.mismatch_weights(old, micro.sampled, objective)
    if objective.kl:
      sums["kl"] = objectives.kl_estimate(logprobs, micro.reference, objective.kl_estimator)
      loss += objective.kl * sums["kl"]
    if objective.entropy:
      loss -= objective.entropy * entropy
    sums["loss"] = loss * micro.weight[..., None]
    sums = {name: jnp.where(mask, x, 0).sum() for name, x in sums.items()}
    return sums["loss"], sums

  def _score(self, variables: Variables, micro: MicroBatch) -> tuple[jax.Array, jax.Array]:
    """Scores each token of the packs once, and hands the results to the rows that have it."""
    take = jax.vmap(lambda x, places: x[places])
    hidden = read(self.decoder, variables, micro.tokens[:, None], micro.forest)[0][:, 0]
    scores = token_logprobs(
      take(hidden, micro.parents),
      head_of(self.decoder, variables),
      micro.tokens,
      micro.trained,
      jnp.float32(self.temperature),
      with_entropy=self.objective.entropy > 0,
      chunk=self.chunk,
      words=self.words,
    )
    logprobs, entropy = (jnp.where(micro.places >= 0, take(x, micro.places), 0) for x in scores)
    return logprobs, entropy
