"""The loss of one micro-batch, and its gradient. These are pure functions for `jax.jit`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rl4reason.learner import critic, objectives
from rl4reason.learner.logprobs import TokenOutputs, token_outputs
from rl4reason.learner.micro_batches import MicroBatch
from rl4reason.learner.objectives import Imitation, Objective
from rl4reason.learner.user_functions import LossInputs
from rl4reason.models.decoder import Decoder, Variables
from rl4reason.models.logprobs import LogitChunks

MetricSums = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class LossSpec:
  """The static half of the loss's inputs, which is fixed when the loss is compiled."""

  decoder: Decoder
  chunks: LogitChunks
  objective: Objective
  imitation: Imitation | None

  @property
  def is_built_in(self) -> bool:
    """Whether this is a named objective, alone or with SFT, and so holds none of a user's code."""
    if callable(self.objective.loss) or callable(self.objective.advantage):
      return False
    return self.imitation is None or self.imitation.gain is jnp.positive


def loss_fn(
  params: Variables,
  frozen: Variables,
  batch: MicroBatch,
  temperature: jax.Array,
  on_policy: jax.Array,
  is_stale: jax.Array,
  *,
  spec: LossSpec,
) -> tuple[jax.Array, MetricSums]:
  """Returns a micro-batch's share of the loss, and its metrics summed over its tokens.

  Args:
    params: the trained variables.
    frozen: the other variables.
    batch: the micro-batch. Its weights are normalised over the whole update, so shares add up.
    temperature: a scalar that divides the logits.
    on_policy: a scalar, true if `params` sampled the batch. `batch.old_logprobs` is then unused.
    is_stale: a scalar, true if `batch.old_logprobs` are the sampler's own.
    spec: the model and the objective.
  """
  objective, mask = spec.objective, jnp.asarray(batch.packed.token_index >= 0)
  outputs = token_outputs(
    spec.decoder,
    spec.chunks,
    frozen | params,
    batch.packed,
    temperature,
    with_entropy=objective.entropy > 0 or callable(objective.loss),
  )
  loss, metrics = _policy_loss(objective, outputs, batch, on_policy, is_stale)
  if spec.imitation:
    imitation_loss = -batch.advantages * spec.imitation.gain(outputs.logprobs)
    loss = jnp.where(batch.is_expert, imitation_loss, loss)
  if objective.has_critic:
    metrics["value_loss"] = critic.value_loss(
      outputs.values, batch.old_values, batch.returns, objective.value_clip
    )
    loss += objective.value_weight * metrics["value_loss"]
  loss *= batch.weights
  if objective.entropy:
    loss -= objective.entropy * outputs.entropy * batch.entropy_weights
  metrics |= {"trained_tokens": mask, "loss": loss}
  sums = {name: jnp.where(mask, x, 0).sum() for name, x in metrics.items()}
  return sums["loss"], sums


def grad_step(
  params: Variables, inputs: tuple[Any, ...], scale: jax.Array | None, *, spec: LossSpec
) -> tuple[Variables, MetricSums]:
  """Returns the gradient of `loss_fn` for `params`, and its metrics.

  Args:
    params: the trained variables.
    inputs: the other positional arguments of `loss_fn`.
    scale: if given, the loss is multiplied by it for the backward pass, and the gradient is divided
      by it afterwards. The metrics then also say whether the gradient `is_finite`.
    spec: the model and the objective.
  """
  _, pull_back, metrics = jax.vjp(lambda x: loss_fn(x, *inputs, spec=spec), params, has_aux=True)
  (grads,) = pull_back(jnp.float32(1) if scale is None else scale)
  if scale is None:
    return grads, metrics
  grads = jax.tree.map(lambda x: x / scale, grads)
  return grads, metrics | {"is_finite": jnp.isfinite(optax.tree.norm(grads))}


def _policy_loss(
  objective: Objective,
  outputs: TokenOutputs,
  batch: MicroBatch,
  on_policy: jax.Array,
  is_stale: jax.Array,
) -> tuple[jax.Array, MetricSums]:
  """Returns the loss and the metrics [B, N, M] of each sampled token.

  An expert's tokens are masked out, since ratios and the KL term mean nothing for them.
  """
  mask = jnp.logical_and(batch.packed.token_index >= 0, ~batch.is_expert)
  old_logprobs = jnp.where(on_policy, jax.lax.stop_gradient(outputs.logprobs), batch.old_logprobs)
  reference_logprobs = jnp.where(mask, batch.reference_logprobs, 0)
  x = LossInputs(
    logprobs=jnp.where(mask, outputs.logprobs, 0),
    old_logprobs=jnp.where(mask, old_logprobs, 0),
    advantages=jnp.where(mask, batch.advantages, 0),
    mask=mask,
    entropy=jnp.where(mask, outputs.entropy, 0),
    sampler_logprobs=jnp.asarray(batch.sampler_logprobs),
    reference_logprobs=reference_logprobs if objective.kl else None,
  )
  loss, metrics = objectives.policy_loss(objective, x)
  trainers = jnp.where(is_stale, x.logprobs, x.old_logprobs)
  metrics |= {"policy_tokens": mask, "logprob_gap": jnp.abs(trainers - x.sampler_logprobs)}
  if objective.mismatch != "ignore":
    loss *= objectives.mismatch_weights(x.old_logprobs, x.sampler_logprobs, objective)
  if objective.kl:
    metrics["kl"] = objectives.kl_estimate(x.logprobs, reference_logprobs, objective.kl_estimator)
    if not objective.has_critic:  # PPO has charged the KL to the rewards.
      loss += objective.kl * metrics["kl"]
  return loss, {name: jnp.where(mask, value, 0) for name, value in metrics.items()}
