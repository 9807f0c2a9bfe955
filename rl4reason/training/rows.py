"""From rewarded groups to rows: which tokens have a loss, with what advantage and weight."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rl4reason.rollouts.groups import Group, Rollout, TokenSource
from rl4reason.training import objectives
from rl4reason.training.config import Config


class Row(NamedTuple):
  whole: Rollout  # From the start of the prompt.
  trained: np.ndarray  # The places [L] in `whole` of the tokens that have a loss.
  advantage: np.ndarray  # [L]. Under a critic it is the reward, which falls on the last token.
  weight: np.ndarray  # [L], what each token's loss is multiplied by
  entropy_weight: float  # What each token's entropy is multiplied by.


def rows_of(groups: Sequence[Group], rewards: Sequence[np.ndarray], config: Config) -> list[Row]:
  """The rows of one update that can change the gradient."""
  objective, imitation = config.objective, config.guide.imitation()
  mixed = imitation is not None and imitation.weight is None
  wholes = [whole for group in groups for whole in group.wholes()]
  expert = [(row.source == TokenSource.EXPERT) & (imitation is not None) for row in wholes]
  scaled = [
    (row.sampled | (given & mixed)) & (not objective.drop_truncated or row.finish != "length")
    for row, given in zip(wholes, expert, strict=True)
  ]
  if objective.advantage == "accepted":  # The others do not count towards the mean either.
    scaled = [
      mask & (x > 0) for mask, x in zip(scaled, np.concatenate([[], *rewards]), strict=True)
    ]
  lengths = np.array([mask.sum() for mask in scaled], int)
  weights = objectives.row_weights(lengths, objective.normalisation, config.sampling.max_new_tokens)
  # The bonus is a mean over tokens, also where the policy loss is divided by a constant.
  as_mean: Any = "sequence" if objective.normalisation == "sequence" else "token"
  entropy_weights = objectives.row_weights(lengths, as_mean, config.sampling.max_new_tokens)
  own_weight = ((imitation and imitation.weight) or 0) / max(1, sum(map(np.sum, expert)))
  advantages = [
    advantage
    for group, reward in zip(groups, rewards, strict=True)
    for advantage in _advantages(group, reward, objective.advantage, mixed)
  ]
  has_critic = objective.advantage == "gae"
  always = has_critic or objective.kl or objective.entropy

  rows, by_row = [], (wholes, expert, scaled, advantages, weights, entropy_weights)
  for whole, given, mask, a, w, e in zip(*by_row, strict=True):
    # Zero times NaN is not zero: a diverged model must show as a skipped update.
    matters = bool(a or always or not np.isfinite(whole.logprobs).all())
    own = given & (not mixed)
    if len(trained := np.flatnonzero((mask & matters) | own)):
      advantage, weight = np.where(own[trained], 1, a), np.where(own[trained], own_weight, w)
      if has_critic:
        advantage[:-1] = 0
      rows.append(Row(whole, trained, advantage, weight, e))
  return rows


def _advantages(
  group: Group, rewards: np.ndarray, kind: objectives.Advantage, mixed: bool
) -> np.ndarray:
  """Only rows with the same prefix share a baseline, or the advantage would reward the hint.

  A `mixed` group is the exception: there the prefix is trained on, so it is what gets rewarded.
  """
  if kind == "gae":
    return rewards
  peers = collections.defaultdict(list)
  for g, row in enumerate(group.rollouts):
    peers[b"" if mixed else row.tokens[row.source == TokenSource.EXPERT].tobytes()].append(g)
  found = np.zeros(len(rewards))
  for places in peers.values():
    found[places] = objectives.advantages(rewards[places], kind)
  return found
