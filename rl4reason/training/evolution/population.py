"""The first half of an ES step: every member answers its team's prompts, and is scored."""

import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from rl4reason.models.model import Model
from rl4reason.rewards.scoring import Scores
from rl4reason.rollouts.groups import Group
from rl4reason.runtime.mesh import shard_count
from rl4reason.sampling.sampler import check_fits, sample_with
from rl4reason.training.collector import Collected, Collector
from rl4reason.training.config import Config
from rl4reason.training.evolution import noise
from rl4reason.training.evolution.members import weights_of
from rl4reason.training.guide import Outcome, Proposal, is_plain
from rl4reason.training.step_metrics import VERDICT_METRICS, Running, describe_samples

_SAMPLES_KEPT = 8

Trial = tuple[int, int]  # A member, and the slot of a prompt.


@dataclasses.dataclass(frozen=True)
class Judged(Collected):
  """`drawn` holds only some members' responses to one prompt, as one group."""

  seed: np.ndarray
  fitness: np.ndarray  # Each member's mean reward.


class Population(Collector):
  """Members take turns on the devices, in waves. Only their rewards outlast a wave."""

  def collect(self, model: Model, step: int, key: jax.Array) -> Judged:
    self._costs.clear()
    proposals = self._propose(model, step)
    starts, (noise_key, key) = self._starts(model, proposals), jax.random.split(key)
    for start in starts:
      check_fits(start, model, self._config.sampling)
    seed, figures = noise.seed_of(noise_key), Running()
    rewards, right, helped = (collections.defaultdict[int, list[float]](list) for _ in range(3))
    shown: list[Outcome] = []
    has_verdicts = True
    for members, trials in waves(self._config, model, starts):
      outcomes = self._try(model, seed, members, trials, proposals, starts, key)
      for (member, slot), outcome in outcomes.items():
        rewards[member].append(outcome.scores.total[0])
        has_verdicts &= outcome.scores.has_verdicts
        right[slot].append(outcome.scores.right[0])
        helped[any(outcome.proposal.revealed())].append(outcome.scores.total[0])
        shown += [outcome] if slot == 0 and len(shown) < _SAMPLES_KEPT else []
      figures.add(describe_samples(list(outcomes.values())), len(outcomes))

    fitness = np.array([math.fsum(rewards[n]) / len(rewards[n]) for n in sorted(rewards)])
    metrics = figures.metrics() | self._speed()
    if not is_plain(self._guide):
      by_help = {"reward_guided" if hinted else "reward_unaided": x for hinted, x in helped.items()}
      metrics |= self._hints(proposals) | {name: float(np.mean(x)) for name, x in by_help.items()}
    metrics |= {
      "all_right": float(np.mean([all(x) for x in right.values()])),
      "all_wrong": float(np.mean([not any(x) for x in right.values()])),
      "fitness_std": float(fitness.std()),
      "fitness_best": float(fitness.max()),
    }
    if not has_verdicts:
      metrics = {name: x for name, x in metrics.items() if name not in VERDICT_METRICS}
    equal = not np.ptp(fitness.reshape(self._config.es.teams, -1), axis=1).any()
    return Judged([], [_as_one_group(shown)], metrics, equal, seed, fitness)

  def _try(
    self,
    model: Model,
    seed: np.ndarray,
    members: list[int],
    trials: list[Trial],
    proposals: Sequence[Proposal],
    starts: Sequence[Group],
    key: jax.Array,
  ) -> dict[Trial, Outcome]:
    config, started = self._config, time.perf_counter()
    weights = jax.block_until_ready(weights_of(np.array(members), model, seed, config.es))
    self._costs["seconds_noise"] += time.perf_counter() - started
    # Above temperature 0, all members get the same random numbers for a prompt.
    slots, started = [slot for _, slot in trials], time.perf_counter()
    sampled = sample_with(weights, model, [starts[i] for i in slots], config.sampling, key, slots)
    groups = dict(zip(trials, sampled.groups, strict=True))
    tokens = sum(int(group.rollouts[0].sampled.sum()) for group in groups.values())
    once = dataclasses.replace(sampled, groups=list(groups.values()), tokens=tokens)
    outcomes = self._outcomes([proposals[slot] for _, slot in groups], once, started)
    return dict(zip(groups, outcomes, strict=True))


def waves(
  config: Config, model: Model, starts: Sequence[Group]
) -> Iterator[tuple[list[int], list[Trial]]]:
  """The members that `weights_of` needs, and their trials in the order that the sampler seats."""
  es, shards = config.es, shard_count(model.mesh, "batch")
  teams = [
    sorted(slots.tolist(), key=lambda slot: len(starts[slot].prompt))
    for slots in np.arange(len(starts)).reshape(es.teams, -1)
  ]
  slots = [teams[n * es.teams // es.population] for n in range(es.population)]
  if es.noise_rank:
    trials = ((n, slots[n][j]) for j in range(len(teams[0])) for n in range(es.population))
    while wave := list(itertools.islice(trials, shards * config.sampling.max_rows)):
      yield [member for member, _ in wave], wave
    return
  for first in range(0, es.population, shards):
    # A shard that the last wave leaves over repeats the last member.
    members = [min(n, es.population - 1) for n in range(first, first + shards)]
    yield members, [(n, slots[n][j]) for j in range(len(teams[0])) for n in members]


def _as_one_group(outcomes: Sequence[Outcome]) -> Outcome:
  first = outcomes[0]
  return Outcome(
    dataclasses.replace(first.proposal, prefixes=first.proposal.prefixes * len(outcomes)),
    dataclasses.replace(first.group, rollouts=tuple(o.group.rollouts[0] for o in outcomes)),
    [o.responses[0] for o in outcomes],
    Scores(np.concatenate([o.scores.total for o in outcomes]), {}),
  )
