"""Turns scored groups into a training batch: which tokens have a loss, and with what advantage.

A batch is made of NumPy arrays and stays on the host. `runtime.arrays` names the axes.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4reason.learner import objectives
from rl4reason.learner.objectives import Imitation, Objective
from rl4reason.rewards.scoring import ScoredGroup
from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.runtime.errors import UserError


@dataclasses.dataclass(frozen=True, eq=False)
class TrainSequence:
  """One prompt and rollout, with all that the loss needs for its M trained tokens.

  Attributes:
    rollout: the tokens from the start of the prompt.
    token_index: [M], the indices in `rollout` of the tokens that have a loss. It is empty if the
      sequence cannot change the gradient.
    advantages: [M]. With a critic it holds the token rewards until the batch is prepared.
    is_supervised: [M], whether the token belongs to an imitation term with a weight of its own.
    length: the number of tokens that the sequence adds to the policy loss's divisor.
    old_logprobs: [M], under the weights that sampled.
    reference_logprobs: [M], under the KL reference.
    old_values: [M], the critic's values at the weights that sampled.
    returns: [M], the critic's targets.
  """

  rollout: Rollout
  token_index: np.ndarray
  advantages: np.ndarray
  is_supervised: np.ndarray
  length: int
  old_logprobs: np.ndarray | None = None
  reference_logprobs: np.ndarray | None = None
  old_values: np.ndarray | None = None
  returns: np.ndarray | None = None

  @property
  def sampler_logprobs(self) -> np.ndarray:
    """The log-probabilities [M] that the sampler recorded."""
    return self.rollout.logprobs[self.token_index]

  def without_loss(self) -> "TrainSequence":
    """Returns the sequence with no token to train on."""
    none = self.token_index[:0], self.advantages[:0], self.is_supervised[:0]
    return TrainSequence(self.rollout, *none, 0)


@dataclasses.dataclass(frozen=True, eq=False)
class TrainBatch:
  """The groups of one update. Its length is the number of groups.

  Attributes:
    groups: each group's sequences.
    objective: the objective that chose their tokens and advantages.
    temperature: that of sampling, which the trainer applies too.
    max_new_tokens: the limit of sampling, by which the "constant" normalisation divides.
    versions: the versions of the weights that sampled the groups.
    is_prepared: whether `learner.prepare` has filled in the old log-probabilities.
    is_stale: whether those are the sampler's own, since the weights that sampled are gone.
  """

  groups: Sequence[Sequence[TrainSequence]]
  objective: Objective
  temperature: float
  max_new_tokens: int
  versions: frozenset[str]
  is_prepared: bool = False
  is_stale: bool = False

  def __len__(self) -> int:
    return len(self.groups)

  @property
  def sequences(self) -> list[TrainSequence]:
    """The sequences of all the groups, in order."""
    return list(itertools.chain.from_iterable(self.groups))

  def with_sequences(self, sequences: Sequence[TrainSequence]) -> "TrainBatch":
    """Returns a copy in which `sequences` replace the present ones, one for one."""
    remaining = iter(sequences)
    return dataclasses.replace(self, groups=[[next(remaining) for _ in x] for x in self.groups])

  def split(self, count: int) -> list["TrainBatch"]:
    """Returns `count` mini-batches of whole groups, in order, or fewer if groups are too few.

    Each normalises its loss over its own tokens. Call `learner.prepare` first, since all but the
    first are trained on by weights that have changed since they sampled.
    """
    if not isinstance(count, int) or count < 1:
      raise UserError(f"A batch is split into a whole number of parts, at least 1, not {count!r}.")
    bounds = np.linspace(0, len(self), min(count, max(1, len(self))) + 1, dtype=int)
    return [
      dataclasses.replace(self, groups=self.groups[a:b]) for a, b in itertools.pairwise(bounds)
    ]


def make_batch(
  scored: Sequence[ScoredGroup | Group],
  objective: Objective,
  imitation: Imitation | None = None,
  advantages: Sequence[Any] | None = None,
) -> TrainBatch:
  """Builds the batch that `Learner.make_batch` describes."""
  _check_scored(scored, objective, advantages)
  groups = [x.group if isinstance(x, ScoredGroup) else x for x in scored]
  sampled = [group for group in groups if any(row.sampled.any() for row in group.rollouts)]
  if len({(x.sampling.temperature, x.sampling.max_new_tokens) for x in sampled}) > 1:
    raise UserError("The groups of a batch must share one temperature and one max_new_tokens.")
  temperature = sampled[0].sampling.temperature if sampled else 1.0
  if not temperature:
    raise UserError("Greedy responses have no policy gradient. Sample at a temperature above 0.")
  if advantages is None:
    advantages = [
      _advantages(x, objective, imitation) for x in scored if isinstance(x, ScoredGroup)
    ]
  sequences = [
    build_train_sequences(group, own, objective, imitation)
    for group, own in zip(groups, advantages, strict=True)
  ]
  if objective.has_critic:  # It would learn a failed grader's 0, so those rows get no loss.
    counts = [x.scores.counts for x in scored if isinstance(x, ScoredGroup)]
    sequences = [
      [row if is_scored else row.without_loss() for row, is_scored in zip(*pair, strict=True)]
      for pair in zip(sequences, counts, strict=True)
    ]
  limit = int((sampled or groups)[0].sampling.max_new_tokens) if groups else 1
  versions = frozenset(group.version for group in sampled if group.version)
  return TrainBatch(sequences, objective, float(temperature), limit, versions)


def build_train_sequences(
  group: Group, advantages: Sequence[Any], objective: Objective, imitation: Imitation | None
) -> list[TrainSequence]:
  """Returns a sequence for each rollout, given a number for each, or one for each sampled token."""
  if not hasattr(advantages, "__len__") or len(advantages) != len(group.rollouts):
    raise UserError(f"A group of {len(group.rollouts)} responses needs as many advantages.")
  sequences = []
  for rollout, given in zip(group.with_prompts(), advantages, strict=True):
    is_expert, advantage = rollout.source == TokenSource.EXPERT, _by_token(given, rollout)
    if imitation is None and is_expert.any() and not rollout.sampled.any():
      raise UserError(
        "A group has an expert row, in which nothing was sampled, and the learner has no loss for "
        "it. Pass imitation= to make_learner, or give the guide an imitation() method."
      )
    is_supervised = is_expert & bool(imitation and imitation.weight is not None)
    has_policy_loss = rollout.sampled | (is_expert & _shares_baseline(imitation))
    is_dropped = objective.drop_truncated and rollout.finish == "length"
    if is_dropped or (objective.advantage == "accepted" and not (advantage > 0).any()):
      has_policy_loss[:] = False
    # A diverged model must show as a skipped update, so its NaN is never optimised away.
    is_needed = objective.trains_every_token or advantage.any() or not _is_finite(rollout.logprobs)
    token_index = np.flatnonzero((has_policy_loss & is_needed) | is_supervised)
    advantage = np.where(is_supervised, 1, advantage)[token_index]
    if objective.has_critic:  # The reward falls on the last token.
      advantage[:-1] = 0
    length = int(has_policy_loss.sum())
    sequences.append(
      TrainSequence(rollout, token_index, advantage, is_supervised[token_index], length)
    )
  return sequences


def token_weights(
  batch: TrainBatch, imitation: Imitation | None
) -> list[tuple[np.ndarray, np.ndarray]]:
  """Returns, for each sequence, what its tokens' losses [M] and entropies [M] are multiplied by."""
  sequences, kind, limit = batch.sequences, batch.objective.normalisation, batch.max_new_tokens
  lengths = np.array([sequence.length for sequence in sequences], int)
  policy = objectives.row_weights(lengths, kind, limit)
  # The entropy bonus is a mean over tokens, also where the policy loss is divided by a constant.
  entropy = objectives.row_weights(lengths, "sequence" if kind == "sequence" else "token", limit)
  supervised_tokens = sum(sequence.is_supervised.sum() for sequence in sequences)
  supervised = ((imitation and imitation.weight) or 0) / max(1, supervised_tokens)
  return [
    (
      np.where(sequence.is_supervised, supervised, weight),
      np.full(len(sequence.token_index), bonus),
    )
    for sequence, weight, bonus in zip(sequences, policy, entropy, strict=True)
  ]


def _check_scored(
  scored: Sequence[ScoredGroup | Group], objective: Objective, advantages: Sequence[Any] | None
) -> None:
  if not all(
    isinstance(x, ScoredGroup if advantages is None else ScoredGroup | Group) for x in scored
  ):
    raise UserError(
      "make_batch needs what `score` or `collect` returns, or groups and their advantages=."
    )
  if advantages is not None and len(advantages) != len(scored):
    raise UserError(f"There are {len(scored)} groups, but advantages for {len(advantages)}.")
  if advantages is not None and objective.has_critic:
    raise UserError("With advantage='gae' the critic gives the advantages, so pass none.")
  for name, off in (("sampling_rounds", 1), ("overlong_buffer", 0)):
    wanted = getattr(objective, name)
    applied = (getattr(getattr(x, "collected_for", None), name, off) for x in scored)
    if wanted != off and any(value != wanted for value in applied):
      raise UserError(
        f"objective.{name}={wanted} acts while groups are sampled, and these did not come from "
        f"`collect` with that objective. Use `collect`, or set {name}={off}."
      )


def _advantages(
  scored: ScoredGroup, objective: Objective, imitation: Imitation | None
) -> np.ndarray:
  """Returns an advantage [G] for each row, or with a critic its reward.

  Only rows with the same prefix share a baseline, or the advantage would reward the hint. The
  exception is a group whose prefixes are trained on too, since then the prefix earns the reward.
  """
  if objective.has_critic:
    return scored.rewards
  if objective.advantage == "accepted":
    return 1.0 * scored.scores.known_right("Rejection sampling") * scored.scores.counts
  peers = collections.defaultdict(list)
  is_unscored = scored.scores.is_unscored
  for index, row in enumerate(scored.group.rollouts):
    if is_unscored is not None and is_unscored[index]:
      continue
    prefix = row.tokens[row.source == TokenSource.EXPERT]
    peers[b"" if _shares_baseline(imitation) else prefix.tobytes()].append(index)
  advantages, rewards = np.zeros(len(scored.rewards)), scored.rewards
  if objective.advantage == "pass_at_k":
    rewards = 1.0 * scored.scores.known_right("The pass@k advantage")
  settings = objective.advantage, objective.std_eps, objective.k
  for indices in peers.values():
    if len(indices) > 1 or is_unscored is None or len(advantages) == 1:
      advantages[indices] = objectives.advantages(rewards[indices], *settings)
  return advantages


def _by_token(advantage: Any, rollout: Rollout) -> np.ndarray:
  """Spreads a rollout's advantage, or those of its sampled tokens, over all its tokens [T]."""
  values, count = np.asarray(advantage, float), int(rollout.sampled.sum())
  if values.shape not in ((), (count,)):
    raise UserError(
      f"A response with {count} sampled tokens needs one advantage, or one for each of them, "
      f"not an array of shape {values.shape}."
    )
  if not _is_finite(values):
    raise UserError("An advantage is NaN or infinite.")
  by_token = np.full(len(rollout.tokens), 0.0 if values.ndim else values)
  by_token[rollout.sampled] = values
  return by_token


def _shares_baseline(imitation: Imitation | None) -> bool:
  return imitation is not None and imitation.weight is None


def _is_finite(values: np.ndarray) -> bool:
  return bool(np.isfinite(values).all())
