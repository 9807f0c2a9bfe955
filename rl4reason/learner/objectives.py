"""The maths of GRPO, its variants and PPO: an advantage, a per-token loss and a normalisation."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.devices.arrays import Array
from rl4reason.learner.user_functions import (
  AdvantageFn,
  LossFn,
  LossInputs,
  call_advantage,
  call_loss,
  check_loss,
)
from rl4reason.runtime import settings
from rl4reason.runtime.errors import TaskError, UserError, suggest
from rl4reason.runtime.settings import Count, Natural, NonNegative, Positive, Probability, Rule

Advantage = (
  Literal["standardised", "centred", "leave_one_out", "relative", "pass_at_k", "gae", "accepted"]
  | AdvantageFn
)
Loss = Literal["clipped", "sequence_clipped", "unclipped", "reinforce", "cispo"] | LossFn
Normalisation = Literal["sequence", "token", "constant", "sum"]
KlEstimator = Literal["k1", "k2", "k3", "k3+"]

_MAX_LOG_RATIO = 20.0


@dataclasses.dataclass(slots=True, unsafe_hash=True)
class Objective:
  """What an update minimises. The defaults are GRPO's, without its KL term."""

  advantage: Advantage = "standardised"  # Or a function from a group's rewards [G] to [G].
  loss: Loss = "clipped"  # Or a function from `LossInputs` to a loss for each token.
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
  std_eps: NonNegative = 1e-6  # Added to the deviation that standardised advantages are divided by.
  k: Count = 4  # With advantage="pass_at_k", a group succeeds if one of so many samples is right.

  @classmethod
  def named(cls, name: str, **changes: Any) -> "Objective":
    """Returns a published method's objective, with any fields changed.

    The names are grpo, trl, dr_grpo, dapo, gspo, cispo, rloo, maxrl, pass_at_k, ppo, luffy and
    rejection.
    """
    if name not in _METHODS:
      raise UserError(f"There is no objective '{name}'. {suggest(name, _METHODS)}")
    return cls(**_METHODS[name] | changes)

  @property
  def has_critic(self) -> bool:
    """Whether a value head gives the advantages."""
    return self.advantage == "gae"

  @property
  def is_on_policy_only(self) -> bool:
    """Whether the loss is wrong for samples of older weights, since it has no importance ratio."""
    return self.loss == "reinforce" and self.advantage != "accepted"

  @property
  def trains_every_token(self) -> bool:
    """Whether a token can have a gradient even where its advantage is zero."""
    return bool(self.has_critic or self.kl or self.entropy or callable(self.loss))

  def metric_names(self) -> list[str]:
    """Returns the names of the built-in metrics that are means over the sampled tokens."""
    names = ["logprob_gap"] if callable(self.loss) else ["clipped", "logprob_gap"]
    return names + ["kl"] * bool(self.kl) + ["value_loss"] * self.has_critic

  def check(self) -> None:
    """Refuses bad values, and a loss function that fails on made-up inputs."""
    settings.check(self, "objective.")
    if not callable(self.loss):
      return
    if self.shaping:
      raise UserError("objective.shaping changes the built-in losses only. Shape your own in it.")
    check_loss(self.loss, has_reference=self.kl > 0)

  def check_sampling(self, n: int, max_new_tokens: int) -> None:
    """Refuses settings that make no sense for groups of `n` responses of the given limit."""
    if self.sampling_rounds > 1 and n == 1:
      raise UserError("objective.sampling_rounds above 1 would drop every group of one sample.")
    if self.advantage == "pass_at_k" and self.k >= n:
      raise UserError(f"objective.k={self.k} must be below the {n} samples of a prompt.")
    if self.overlong_buffer > max_new_tokens:
      raise UserError("objective.overlong_buffer cannot exceed sampling.max_new_tokens.")


_METHODS: dict[str, dict[str, Any]] = {
  "grpo": {},  # arXiv:2402.03300
  "trl": {"normalisation": "token", "dual_clip": None, "std_eps": 1e-4},  # GRPOTrainer's defaults.
  "dr_grpo": {"advantage": "centred", "normalisation": "constant"},  # arXiv:2503.20783
  "dapo": {  # arXiv:2503.14476
    "normalisation": "token",
    "clip_high": 0.28,
    "dual_clip": 10.0,
    "sampling_rounds": 10,
  },
  "gspo": {"loss": "sequence_clipped", "clip_low": 3e-4, "clip_high": 4e-4},  # arXiv:2507.18071
  # arXiv:2506.13585. It sets no lower bound on the weight, and leaves the upper one to be tuned.
  "cispo": {"loss": "cispo", "normalisation": "token", "clip_low": 1.0, "clip_high": 4.0},
  "rloo": {  # arXiv:2402.14740
    "advantage": "leave_one_out",
    "loss": "reinforce",
    "normalisation": "sum",
  },
  "maxrl": {"advantage": "relative", "normalisation": "token"},  # arXiv:2602.02710
  "pass_at_k": {"advantage": "pass_at_k", "normalisation": "token"},  # arXiv:2508.10751
  "ppo": {"advantage": "gae", "dual_clip": None},  # arXiv:1707.06347
  # arXiv:2504.14945, for its sampled rows. The expert's row is the guide's.
  "luffy": {"advantage": "centred", "loss": "unclipped", "normalisation": "constant"},
  # Rejection sampling: SFT on the samples that are right.
  "rejection": {"advantage": "accepted", "loss": "reinforce", "normalisation": "token"},
}


def advantages(
  rewards: np.ndarray, kind: Advantage, std_eps: float = 1e-6, k: int = 4
) -> np.ndarray:
  """Returns an advantage [G] for each of a group's rewards [G]. A group of one has no baseline."""
  if callable(kind):
    return call_advantage(kind, rewards)
  if kind == "relative" and (rewards < 0).any():
    raise TaskError(
      f"MaxRL divides by a group's mean reward, so no reward may be below 0, as {rewards.min():g} "
      "is. Add a constant to the reward, or leave its penalties out."
    )
  size = len(rewards)
  if size == 1 or kind == "accepted":
    return rewards
  # Equal rewards leave rounding noise, which the division would magnify.
  if np.ptp(rewards) == 0:
    return np.zeros(size)
  if kind == "standardised":
    rewards = rewards / max(1, np.abs(rewards).max() / 1e100)  # Their squares must not overflow.
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + std_eps)
  if kind == "pass_at_k":
    return _pass_at_k_advantages(rewards > 0, min(k, size - 1))
  centred = rewards - rewards.mean()
  if kind == "relative":
    return centred / rewards.mean()
  return centred * size / (size - 1) if kind == "leave_one_out" else centred


def _pass_at_k_advantages(is_right: np.ndarray, k: int) -> np.ndarray:
  """Returns each response's mean standardised reward, over the sets of `k` that hold it.

  A set's reward is 1 if any of its responses is right.
  """
  size, wrong = len(is_right), int((~is_right).sum())
  if not (failure := math.comb(wrong, k) / math.comb(size, k)):
    return np.zeros(size)
  failure_if_wrong = math.comb(wrong - 1, k - 1) / math.comb(size - 1, k - 1)
  return (failure - failure_if_wrong * ~is_right) / math.sqrt(failure * (1 - failure))


def overlong_penalty(lengths: np.ndarray, limit: int, buffer: int) -> np.ndarray:
  """Returns DAPO's soft penalty: 0 up to `limit - buffer` tokens, falling to -1 at `limit`."""
  return np.minimum(0, (limit - buffer - lengths) / buffer)


def row_weights(lengths: np.ndarray, kind: Normalisation, limit: int) -> np.ndarray:
  """Returns what each row's summed token losses are multiplied by.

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
  """Returns PPO's pessimistic loss; `dual` also caps it where the advantage is negative."""
  # Spelt with `where`, since `maximum` and `clip` halve the gradient at ties.
  ceiling = jnp.where(advantage >= 0, 1 + high, dual or jnp.inf)
  floor = jnp.where(advantage >= 0, 0, 1 - low)
  return -advantage * jnp.where(ratio > ceiling, ceiling, jnp.where(ratio < floor, floor, ratio))


def sequence_ratio(log_ratio: jax.Array, mask: jax.Array) -> jax.Array:
  """Returns GSPO's geometric mean of a row's ratios [..., T], with each token's own gradient."""
  mean = (log_ratio * mask).sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
  own = log_ratio - jax.lax.stop_gradient(log_ratio)
  return jnp.exp(jnp.minimum(own + jax.lax.stop_gradient(mean), 10))


def log_shaped(logprobs: jax.Array, gamma: float) -> jax.Array:
  """Returns the log of p / (p + gamma), LUFFY's policy shaping."""
  return jax.nn.log_sigmoid(logprobs - math.log(gamma))


def kl_estimate(logprobs: jax.Array, reference: jax.Array, estimator: KlEstimator) -> jax.Array:
  """Estimates KL(policy, reference) at each token.

  "k1" and "k3+" have the values of k1 and k3, and k2's gradient, whose mean is that of the KL.
  k1's own gradient ignores the reference, and so would not pull the policy towards it.
  """
  d = _bounded(reference - logprobs)
  k2, k3 = d * d / 2, jnp.minimum(jnp.expm1(d) - d, 10)
  if estimator in ("k2", "k3"):
    return k2 if estimator == "k2" else k3
  return k2 + jax.lax.stop_gradient((-d if estimator == "k1" else k3) - k2)


def mismatch_weights(
  old_logprobs: Array, sampler_logprobs: Array, objective: Objective
) -> jax.Array:
  """Returns truncated importance weights from the sampler's probabilities to the trainer's."""
  gap = _bounded(old_logprobs - sampler_logprobs)
  if objective.mismatch == "sequence":
    gap = _bounded(gap.sum(-1, keepdims=True))
  return jnp.minimum(jnp.exp(gap), objective.mismatch_cap)


def policy_loss(objective: Objective, x: LossInputs) -> tuple[jax.Array, dict[str, jax.Array]]:
  """Returns the loss of each token [..., M], and metrics of the same shape."""
  if callable(objective.loss):
    return call_loss(objective.loss, x)
  logprobs, old_logprobs, low, high = (
    x.logprobs,
    x.old_logprobs,
    objective.clip_low,
    objective.clip_high,
  )
  if gamma := objective.shaping:
    logprobs, old_logprobs = log_shaped(logprobs, gamma), log_shaped(old_logprobs, gamma)
  ratio, dual = jnp.exp(_bounded(logprobs - old_logprobs)), objective.dual_clip
  if objective.loss in ("reinforce", "unclipped"):
    gain = logprobs if objective.loss == "reinforce" else ratio
    return -x.advantages * gain, {"clipped": jnp.zeros_like(x.mask)}
  if objective.loss == "cispo":  # The weight is clipped, so every token keeps a gradient.
    weight = jax.lax.stop_gradient(jnp.clip(ratio, 1 - low, 1 + high))
    return -weight * x.advantages * logprobs, {"clipped": (ratio < 1 - low) | (ratio > 1 + high)}
  if objective.loss == "sequence_clipped":
    ratio, dual = sequence_ratio(logprobs - old_logprobs, x.mask), None
  loss = clipped_surrogate(ratio, x.advantages, low, high, dual)
  return loss, {"clipped": loss != -x.advantages * ratio}


def _bounded(log_ratio: Array) -> jax.Array:
  """Bounds come before `exp`: after an overflow, clipping still leaves a NaN gradient."""
  return jnp.clip(log_ratio, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)


@dataclasses.dataclass(frozen=True)
class Imitation:
  """A loss on the expert's tokens, which are otherwise only context."""

  gain: Callable[[jax.Array], jax.Array]  # What to maximise, given the tokens' log-probabilities.
  # None scales the gain by the row's advantage, and the whole group then shares one baseline.
  # A number makes it a term of its own: this times the mean over an update's expert tokens.
  weight: float | None = None
