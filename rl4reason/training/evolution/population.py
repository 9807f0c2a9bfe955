"""Measures the fitness of a population: every member answers its team's prompts, and is scored."""

import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from rl4reason.models.model import Model
from rl4reason.rewards.protocol import AnyReward
from rl4reason.rollouts.groups import Group
from rl4reason.rollouts.prompt_config import PromptConfig
from rl4reason.rollouts.sampling_config import SamplingConfig
from rl4reason.runtime.mesh import shard_count
from rl4reason.sampling.environments import Environment
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import check_fits, sample_with
from rl4reason.training.evolution import noise
from rl4reason.training.evolution.members import weights_of
from rl4reason.training.evolution.rule import EvolutionConfig
from rl4reason.training.guide import Guide, Outcome, is_plain
from rl4reason.training.rollout import score
from rl4reason.training.rounds import Costs, Proposer
from rl4reason.training.step_metrics import VERDICT_METRICS, RunningMetrics, describe_samples
from rl4reason.training.stream import ExampleStream

_SAMPLES_KEPT = 8

Trial = tuple[int, int]  # A member, and the index of a prompt in the step's batch.


@dataclasses.dataclass(frozen=True)
class PopulationFitness:
  """How well each member of one step's population did."""

  seed: np.ndarray  # The members' noise can be drawn again from this.
  fitness: np.ndarray  # Each member's mean reward.
  metrics: dict[str, float]
  samples: list[Outcome]  # A few members' responses to the first prompt, for the log.


def evaluate_population(
  model: Model,
  examples: ExampleStream,
  reward: AnyReward,
  config: EvolutionConfig,
  *,
  key: jax.Array,
  guide: Guide,
  step: int,
  prompts_per_step: int,
  sampling: SamplingConfig,
  prompt: PromptConfig,
  environment: Environment | None,
) -> PopulationFitness:
  """Perturbs the model into a population, and scores each member on the next examples.

  Members take turns on the devices, in waves, and only their rewards outlast a wave. The keywords
  are those of `collect`.
  """
  prompter = Prompter(model.tokenizer, prompt, environment)
  proposer = Proposer(model, examples, prompter, sampling, reward, guide, n=1)
  proposals = proposer.propose(prompts_per_step, step)
  starts = list(map(proposer.start, proposals))
  for start in starts:
    check_fits(start, model, sampling)
  noise_key, key = jax.random.split(key)
  seed, tally, costs = noise.seed_of(noise_key), _Tally(), Costs()
  for members, trials in waves(model, starts, config, sampling.max_rows):
    started = time.perf_counter()
    weights = jax.block_until_ready(weights_of(np.array(members), model, seed, config))
    perturbed_at = time.perf_counter()
    # Above temperature 0, all members get the same random numbers for a prompt.
    slots = [slot for _, slot in trials]
    sampled = sample_with(weights, model, [starts[i] for i in slots], sampling, key, slots)
    del weights
    # A trial that was repeated to fill the shards counts once.
    groups = dict(zip(trials, map(prompter.with_responses, sampled.groups), strict=True))
    tokens = sum(int(group.rollouts[0].sampled.sum()) for group in groups.values())
    sampled_at = time.perf_counter()
    scored = zip(groups, score(reward, list(groups.values())), strict=True)
    tally.add({trial: Outcome(x.group, x.scores, proposals[trial[1]]) for trial, x in scored})
    costs.add(
      dataclasses.replace(sampled, tokens=tokens),
      noise=perturbed_at - started,
      sample=sampled_at - perturbed_at,
      reward=time.perf_counter() - sampled_at,
    )

  metrics = tally.metrics() | costs.metrics()
  if not is_plain(guide):
    metrics |= proposer.record_hints(proposals) | tally.rewards_by_hint()
  return PopulationFitness(seed, tally.fitness(), metrics, tally.samples)


def waves(
  model: Model, starts: Sequence[Group], config: EvolutionConfig, max_rows: int
) -> Iterator[tuple[list[int], list[Trial]]]:
  """Yields the members that share the devices, with their trials in the sampler's order."""
  population, shards = config.population, shard_count(model.mesh, "batch")
  teams = [
    sorted(slots.tolist(), key=lambda slot: len(starts[slot].prompt))
    for slots in np.arange(len(starts)).reshape(config.teams, -1)
  ]
  slots = [teams[n * config.teams // population] for n in range(population)]
  if config.noise_rank:
    trials = ((n, slots[n][j]) for j in range(len(teams[0])) for n in range(population))
    while wave := list(itertools.islice(trials, shards * max_rows)):
      yield [member for member, _ in wave], wave
    return
  for first in range(0, population, shards):
    # A shard that the last wave leaves over repeats the last member.
    members = [min(n, population - 1) for n in range(first, first + shards)]
    yield members, [(n, slots[n][j]) for j in range(len(teams[0])) for n in members]


class _Tally:
  """Keeps the rewards and the metrics of the waves so far."""

  def __init__(self) -> None:
    self._rewards = collections.defaultdict[int, list[float]](list)  # By member.
    self._right = collections.defaultdict[int, list[bool]](list)  # By prompt.
    self._by_hint = collections.defaultdict[str, list[float]](list)
    self._running, self._has_verdicts = RunningMetrics(), True
    self.samples: list[Outcome] = []

  def add(self, outcomes: dict[Trial, Outcome]) -> None:
    for (member, slot), outcome in outcomes.items():
      name = "reward_guided" if any(outcome.proposal.revealed()) else "reward_unaided"
      self._rewards[member].append(outcome.rewards[0])
      self._by_hint[name].append(outcome.rewards[0])
      self._right[slot].append(outcome.scores.right[0])
      self._has_verdicts &= outcome.scores.has_verdicts
      if slot == 0 and len(self.samples) < _SAMPLES_KEPT:
        self.samples.append(outcome)
    self._running.add(describe_samples(list(outcomes.values())), len(outcomes))

  def fitness(self) -> np.ndarray:
    return np.array([math.fsum(x) / len(x) for _, x in sorted(self._rewards.items())])

  def rewards_by_hint(self) -> dict[str, float]:
    return {name: float(np.mean(x)) for name, x in self._by_hint.items()}

  def metrics(self) -> dict[str, float]:
    metrics = self._running.metrics() | {
      "all_right": float(np.mean([all(x) for x in self._right.values()])),
      "all_wrong": float(np.mean([not any(x) for x in self._right.values()])),
      "fitness_std": float(self.fitness().std()),
      "fitness_best": float(self.fitness().max()),
    }
    return {k: x for k, x in metrics.items() if self._has_verdicts or k not in VERDICT_METRICS}
