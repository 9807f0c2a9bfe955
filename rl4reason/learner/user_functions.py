"""Calls the user's own advantage and loss functions, and checks what they return."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.runtime.errors import TaskError
from rl4reason.runtime.user_code import UserCode


@flax.struct.dataclass
class LossInputs:
  """What a per-token loss is given. All arrays have one shape, and are zero outside `mask`.

  The last axis holds the sampled tokens of one response, so a sum over it is that response's own.

  Attributes:
    logprobs: the tokens' log-probabilities under the weights being trained.
    old_logprobs: those under the weights that sampled. They have no gradient.
    advantages: the advantage of each token.
    mask: false at padding and at an expert's tokens.
    entropy: that of the policy's whole distribution at each token, with its gradient.
    sampler_logprobs: those that the sampler recorded, which differ from the old ones by rounding.
    reference_logprobs: those under the starting weights, or None if `objective.kl` is 0.
  """

  logprobs: jax.Array
  old_logprobs: jax.Array
  advantages: jax.Array
  mask: jax.Array
  entropy: jax.Array
  sampler_logprobs: jax.Array
  reference_logprobs: jax.Array | None = None


AdvantageFn = Callable[[np.ndarray], Any]
LossFn = Callable[[LossInputs], jax.Array | tuple[jax.Array, Mapping[str, Any]]]


def call_advantage(function: AdvantageFn, rewards: np.ndarray) -> np.ndarray:
  """Returns the advantages [G] that `function` gives to `rewards` [G]."""
  with UserCode("advantage function"):
    values = np.asarray(function(rewards.copy()), float)
  if values.shape != rewards.shape or not np.isfinite(values).all():
    raise TaskError(
      f"objective.advantage returned {values!s:.80} for the rewards {rewards!s:.80}. "
      "It must return one finite number for each reward, also when all are equal."
    )
  return values


def call_loss(function: LossFn, x: LossInputs) -> tuple[jax.Array, dict[str, jax.Array]]:
  """Returns the loss and the metrics of `function`, each in the shape of `x.logprobs`."""
  loss, metrics = _call(function, x)
  per_token = x.mask.shape, (*x.mask.shape[:-1], 1)
  if loss.shape not in per_token:
    raise TaskError(
      "objective.loss must return a loss for each token, in the shape of x.logprobs. Take no mean: "
      "the library masks and averages it over a whole update."
    )
  if misshapen := [name for name, value in metrics.items() if value.shape not in (*per_token, ())]:
    raise TaskError(f"The metric {misshapen[0]} must be a scalar, or have the shape of x.logprobs.")
  return jax.tree.map(lambda value: jnp.broadcast_to(value, x.mask.shape), (loss, metrics))


def check_loss(function: LossFn, *, has_reference: bool) -> None:
  """Refuses a loss that cannot be traced, or that the padding or the micro-batches would change."""
  plain, padded = (_made_up_inputs(has_reference, is_padded=x) for x in (False, True))
  jax.eval_shape(lambda x: call_loss(function, x), padded)
  _check_responses_are_apart(function, has_reference)
  _, shapes = jax.eval_shape(lambda x: _call(function, x), padded)
  if scalars := [name for name, value in shapes.items() if not value.shape]:
    metrics = [_call(function, jax.tree.map(jnp.asarray, x))[1] for x in (plain, padded)]
    for name in scalars:
      if not np.allclose(metrics[0][name], metrics[1][name], atol=1e-5, equal_nan=True):
        raise TaskError(
          f"The metric {name} would change with the padding and the size of a micro-batch. Return "
          "it for each token, and the library takes the mean over x.mask."
        )


def _check_responses_are_apart(function: LossFn, has_reference: bool) -> None:
  """Compares the losses and gradients of some responses, alone and in a larger micro-batch."""

  @jax.jit
  def at_tokens(x: LossInputs) -> list[jax.Array]:
    def total(logprobs: jax.Array, entropy: jax.Array) -> tuple[jax.Array, jax.Array]:
      loss = call_loss(function, dataclasses.replace(x, logprobs=logprobs, entropy=entropy))[0]
      return jnp.where(x.mask, loss, 0).sum(), loss

    grads, loss = jax.grad(total, (0, 1), has_aux=True)(x.logprobs, x.entropy)
    return [jnp.where(x.mask, value, 0) for value in (loss, *grads)]

  rng = np.random.default_rng(0)
  mask = np.arange(24) < rng.integers(4, 17, (2, 16, 1))
  # Each response has a scale of its own, so that any statistic over them depends on which they are.
  new, entropy, *noise = rng.exponential(rng.uniform(0.1, 2, (5, 2, 16, 1)), (5, *mask.shape))
  old, sampler, reference = (new * (0.7 + 0.3 * x) for x in noise)
  advantages = rng.normal(size=(2, 16, 1))
  arrays = [np.float32(x * mask) for x in (-new, -old, advantages, entropy, -sampler, -reference)]
  whole = LossInputs(*arrays[:3], mask, *arrays[3:5], arrays[5] if has_reference else None)  # type: ignore[call-arg, arg-type]
  part = np.s_[:1, :6, :16]
  alone = at_tokens(jax.tree.map(lambda x: x[part], whole))
  for among_others, by_itself in zip(at_tokens(whole), alone, strict=True):
    if not np.allclose(np.asarray(among_others)[part], by_itself, 1e-3, 1e-5, equal_nan=True):
      raise TaskError(
        "objective.loss gives a response another loss or gradient beside other responses, or with "
        "more padding. It sees one micro-batch at a time, so the result would depend on the device "
        "and on micro_batch_tokens. Reduce over the last axis only, and within x.mask."
      )


def _call(function: LossFn, x: LossInputs) -> tuple[jax.Array, dict[str, jax.Array]]:
  with UserCode("loss function"):
    result = function(x)
    loss, metrics = result if isinstance(result, tuple) else (result, {})
    named = {f"loss/{name}": jnp.asarray(value, jnp.float32) for name, value in metrics.items()}
    return jnp.asarray(loss, jnp.float32), named


def _made_up_inputs(has_reference: bool, *, is_padded: bool) -> LossInputs:
  """Returns the same few responses either once, or twice over and with padding."""
  values = np.random.default_rng(0).uniform(0.1, 1, (6, 1, 3, 5)).astype(np.float32)
  if is_padded:
    values = np.pad(np.tile(values, (1, 2, 1, 1)), [(0, 0), (0, 0), (0, 1), (0, 2)])
  new, old, advantages, entropy, sampler, reference = values
  return LossInputs(
    -new, -old, advantages, new > 0, entropy, -sampler, -reference if has_reference else None
  )
