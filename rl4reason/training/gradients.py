"""The learner's device code: log-probabilities and gradients of one micro-batch."""

import dataclasses

import jax
import jax.numpy as jnp

from rl4reason.models.decoder import Decoder, Variables, head_of
from rl4reason.models.forward import forward_packed
from rl4reason.models.logprobs import token_logprobs
from rl4reason.training import critic, objectives
from rl4reason.training.guide import Imitation
from rl4reason.training.micro_batches import MicroBatch
from rl4reason.training.objectives import Objective

Sums = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Passes:
  """The forward and backward passes of one decoder under one objective."""

  decoder: Decoder
  objective: Objective
  imitation: Imitation | None
  temperature: float
  chunk: int  # Tokens per device whose logits exist at one time,
  words: int | None  # and for how many words of the vocabulary, if not for all.

  def scores(self, variables: Variables, micro: MicroBatch) -> tuple[jax.Array, jax.Array]:
    """Log-probabilities and values [B, N, L] of the trained tokens, and zero elsewhere."""
    logprobs, _, values = self._score(variables, micro)
    return logprobs, values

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
    logprobs, entropy, values = self._score(variables, micro)
    loss, sums = self._sampled_loss(logprobs, micro, fresh)
    if self.imitation:
      loss = jnp.where(micro.expert, -micro.advantage * self.imitation.gain(logprobs), loss)
    if "critic" in variables:
      sums["value_loss"] = critic.value_loss(
        values, micro.values, micro.returns, objective.value_clip
      )
      loss += objective.value_weight * sums["value_loss"]
    loss *= micro.weight
    if objective.entropy:
      loss -= objective.entropy * entropy * micro.entropy_weight
    sums |= {"tokens": mask, "loss": loss}
    sums = {name: jnp.where(mask, x, 0).sum() for name, x in sums.items()}
    return sums["loss"], sums

  def _sampled_loss(
    self, logprobs: jax.Array, micro: MicroBatch, fresh: jax.Array
  ) -> tuple[jax.Array, Sums]:
    """Each token's loss and metrics. Ratios and the KL term mean nothing on an expert's tokens."""
    objective, mask = self.objective, (micro.places >= 0) & ~micro.expert
    old = jnp.where(fresh, jax.lax.stop_gradient(logprobs), micro.old)
    logprobs, old, reference = (jnp.where(mask, x, 0) for x in (logprobs, old, micro.reference))
    loss, clipped = objectives.policy_loss(objective, logprobs, old, micro.advantage, mask)
    sums = {"sampled": mask, "clipped": clipped & mask, "logprob_gap": jnp.abs(old - micro.sampled)}
    if objective.mismatch != "ignore":
      loss *= objectives.mismatch_weights(old, micro.sampled, objective)
    if objective.kl:
      sums["kl"] = objectives.kl_estimate(logprobs, reference, objective.kl_estimator)
      loss += 0 if objective.advantage == "gae" else objective.kl * sums["kl"]
    return loss, sums

  def _score(self, variables: Variables, micro: MicroBatch) -> tuple[jax.Array, ...]:
    """Scores each token of the packs once, and hands the results to the rows that have it."""
    take = jax.vmap(lambda x, places: x[places])
    hidden = forward_packed(
      self.decoder, variables, micro.tokens, micro.prefix_tree, micro.image_inputs
    )
    hidden = take(hidden, micro.parents)
    head = variables.get("critic")
    values = critic.values_of(head, hidden) if head else jnp.zeros(micro.tokens.shape)
    scores = token_logprobs(
      hidden,
      head_of(self.decoder, variables),
      micro.tokens,
      micro.trained,
      jnp.float32(self.temperature),
      with_entropy=self.objective.entropy > 0,
      chunk=self.chunk,
      vocab_chunk_size=self.words,
      known=self.decoder.arch.known_tokens,
    )
    return tuple(jnp.where(micro.places >= 0, take(x, micro.places), 0) for x in (*scores, values))
