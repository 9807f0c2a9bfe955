"""The maths of GRPO, its variants and PPO: an advantage, a per-token loss and a normalisation."""

import dataclasses
import math
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.runtime.errors import UserError, suggest
from rl4reason.runtime.settings import Count, Natural, NonNegative, Positive, Probability, Rule

Advantage = Literal["standardised", "centred", "leave_one_out", "gae", "accepted"]
Normalisation = Literal["sequence", "token", "constant", "sum"]
KlEstimator = Literal["k1", "k2", "k3", "k3+"]

_MAX_LOG_RATIO = 20.0


@dataclasses.dataclass(slots=True, unsafe_hash=True)
class Objective:
  """What an update minimises. The defaults are GRPO's, without its KL term."""

  advantage: Advantage = "standardised"
  loss: Literal["clipped", "sequence_clipped", "unclipped", "reinforce"] = "clipped"
  normalisation: Normalisation = "sequence"
  clip_low: NonNegative = 0.2
  clip_high: NonNegative = 0.2
  dual_clip: Annotated[float, Rule("above 1", lambda c: c > 1)] | None = 3.0
  kl: NonNegative = 0.0
  kl_estimator: KlEstimator = "k3"
  entropy: NonNegative = 0.0
  mismatch: Literal["ignore", "token", "sequence"] = "ignore"  # Truncated importance weights.
  mismatch_cap: Positive = 2.0
  sampling_rounds: Count = 1  # Above 1, groups of equal correctness are replaced by new prompts.
  overlong_buffer: Natural = 0  # The reward falls by up to 1 over this many last tokens.
  drop_truncated: bool = False  # Responses that hit the length limit get no loss.
  shaping: Positive | None = None  # Ratios are taken of p / (p + shaping), not of p.
  # With advantage="gae", which trains a value head and charges `kl` to each token's reward.
  discount: Probability = 1.0
  gae_lambda: Probability = 0.95
  value_weight: NonNegative = 0.5
  value_clip: NonNegative = 0.2

  @classmethod
  def named(cls, name: str, **changes: Any) -> "Objective":
    """A published method: grpo, dr_grpo, dapo, gspo, rloo, ppo, luffy or rejection."""
    if name not in _METHODS:
      raise UserError(f"There is no objective '{name}'. {suggest(name, _METHODS)}")
    return cls(**_METHODS[name] | changes)


_METHODS: dict[str, dict[str, Any]] = {
  "grpo": {},  # arXiv:2402.03300
  "dr_grpo": {"advantage": "centred", "normalisation": "constant"},  # arXiv:2503.20783
  "dapo": {  # arXiv:2503.14476
    "normalisation": "token",
    "clip_high": 0.28,
    "dual_clip": 10.0,
    "sampling_rounds": 10,
  },
  "gspo": {"loss": "sequence_clipped", "clip_low": 3e-4, "clip_high": 4e-4},  # arXiv:2507.18071
  "rloo": {  # arXiv:2402.14740
    "advantage": "leave_one_out",
    "loss": "reinforce",
    "normalisation": "sum",
  },
  "ppo": {"advantage": "gae", "dual_clip": None},  # arXiv:1707.06347
  # arXiv:2504.14945, for its sampled rows. The expert's row is the guide's.
  "luffy": {"advantage": "centred", "loss": "unclipped", "normalisation": "constant"},
  # Rejection sampling: SFT on the samples that are right.
  "rejection": {"advantage": "accepted", "loss": "reinforce", "normalisation": "token"},
}


def advantages(rewards: np.ndarray, kind: Advantage) -> np.ndarray:
  """One advantage for each of a group's rewards [G]. A group of one has no baseline."""
  size = len(rewards)
  if size == 1 or kind == "accepted":
    return rewards
  # Equal rewards leave rounding noise, which the division would magnify.
  if np.ptp(rewards) == 0:
    return np.zeros(size)
  centred = rewards - rewards.mean()
  if kind == "standardised":
    return centred / (rewards.std(ddof=1) + 1e-6)
  return centred * size / (size - 1) if kind == "leave_one_out" else centred


def overlong_penalty(lengths: np.ndarray, limit: int, buffer: int) -> np.ndarray:
  """DAPO's soft penalty: 0 up to `limit - buffer` tokens, falling to -1 at `limit`."""
  return np.minimum(0, (limit - buffer - lengths) / buffer)


def row_weights(lengths: np.ndarray, kind: Normalisation, limit: int) -> np.ndarray:
  """What each row's summed token losses are multiplied by.

  `lengths` counts the trained tokens of every row of an update, so the result does not depend on
  how the update is later split. Rows with none are left out of the row count.
  """
  rows = np.count_nonzero(lengths)
  divisors = {
    "sequence": rows * lengths,
    "token": lengths.sum(),
    "constant": rows * limit,
    "sum": rows,
  }
  return (lengths > 0) / np.maximum(divisors[kind], 1)


def clipped_surrogate(
  ratio: jax.Array, advantage: jax.Array, low: float, high: float, dual: float | None = None
) -> jax.Array:
  """PPO's pessimistic loss; `dual` also caps it where the advantage is negative."""
  # Spelt with `where`, since `maximum` and `clip` halve the gradient at ties.
  ceiling = jnp.where(advantage >= 0, 1 + high, dual or jnp.inf)
  floor = jnp.where(advantage >= 0, 0, 1 - low)
  return -advantage * jnp.where(ratio > ceiling, ceiling, jnp.where(ratio < floor, floor, ratio))


def sequence_ratio(log_ratio: jax.Array, mask: jax.Array) -> jax.Array:
  """GSPO's geometric mean of a row's ratios [..., T], with each token's own gradient."""
  mean = (log_ratio * mask).sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
  own = log_ratio - jax.lax.stop_gradient(log_ratio)
  return jnp.exp(jnp.minimum(own + jax.lax.stop_gradient(mean), 10))


def log_shaped(logprobs: jax.Array, gamma: float) -> jax.Array:
  """The log of p / (p + gamma), LUFFY's policy shaping."""
  return jax.nn.log_sigmoid(logprobs - math.log(gamma))


def kl_estimate(logprobs: jax.Array, reference: jax.Array, estimator: KlEstimator) -> jax.Array:
  """Per-token estimates of KL(policy, reference). "k3+" has k3's value and k2's gradient."""
  d = _bounded(reference - logprobs)
  k2, k3 = d * d / 2, jnp.minimum(jnp.expm1(d) - d, 10)
  return {"k1": -d, "k2": k2, "k3": k3, "k3+": k2 + jax.lax.stop_gradient(k3 - k2)}[estimator]


def mismatch_weights(old: jax.Array, sampled: jax.Array, objective: Objective) -> jax.Array:
  """Truncated importance weights from the sampler's probabilities to the trainer's."""
  gap = _bounded(old - sampled)
  if objective.mismatch == "sequence":
    gap = _bounded(gap.sum(-1, keepdims=True))
  return jnp.minimum(jnp.exp(gap), objective.mismatch_cap)


def policy_loss(
  objective: Objective, logprobs: jax.Array, old: jax.Array, advantage: jax.Array, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """The loss of each token [..., T], and whether it was clipped. Inputs are zero outside `mask`."""
  if gamma := objective.shaping:
    logprobs, old = log_shaped(logprobs, gamma), log_shaped(old, gamma)
  if objective.loss == "reinforce":
    return -advantage * logprobs, jnp.zeros_like(mask)
  if objective.loss == "unclipped":
    return -advantage * jnp.exp(_bounded(logprobs - old)), jnp.zeros_like(mask)
  if objective.loss == "sequence_clipped":
    ratio, dual = sequence_ratio(logprobs - old, mask), None
  else:
    ratio, dual = jnp.exp(_bounded(logprobs - old)), objective.dual_clip
  loss = clipped_surrogate(ratio, advantage, objective.clip_low, objective.clip_high, dual)
  return loss, loss != -advantage * ratio


def _bounded(log_ratio: jax.Array) -> jax.Array:
  """Bounds come before `exp`: after an overflow, clipping still leaves a NaN gradient."""
  return jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
