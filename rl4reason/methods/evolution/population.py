"""Measures the fitness of a population: every member answers its team's prompts, and is scored."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from rl4reason.collecting.guide import Guide, Outcome, is_plain
from rl4reason.collecting.proposals import Costs, Proposer
from rl4reason.collecting.rollout import scored_as_sampled, take_groups
from rl4reason.collecting.step_metrics import (
  VERDICT_METRICS,
  Attempt,
  RunningMetrics,
  StepSamples,
  describe_samples,
)
from rl4reason.collecting.stream import ExampleStream
from rl4reason.methods.evolution import noise
from rl4reason.methods.evolution.members import MemberWeights
from rl4reason.methods.evolution.rule import EvolutionConfig
from rl4reason.models.model import Model
from rl4reason.rewards.protocol import AnyReward
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.rollouts.groups import Group
from rl4reason.sampling.agents import AgentFn, counterpart_of
from rl4reason.sampling.decoding.requests import Request, check_fits
from rl4reason.sampling.environments import AnyEnvironment
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import Sampler

_SAMPLES_KEPT = 8

Trial = tuple[int, int]  # A member, and the index of a prompt in the step's batch.


@dataclasses.dataclass(frozen=True)
class PopulationFitness:
  """How well each member of one step's population did."""

  seed: np.ndarray  # The members' noise can be drawn again from this.
  fitness: np.ndarray  # Each member's mean reward.
  metrics: dict[str, float]
  samples: StepSamples  # Only a few members' responses to the first prompt keep their text.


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
  environment: AnyEnvironment | None,
  agent: AgentFn | None,
  sampler: Sampler,
) -> PopulationFitness:
  """Perturbs the model into a population, and scores each member on the next examples.

  The members pass through the sampler's queue, and only their rewards are kept. The keywords are
  those of `collect`.
  """
  prompter = Prompter(model.tokenizer, prompt, counterpart_of(environment, agent))
  proposer = Proposer(model, examples, prompter, sampling, reward, guide, n=1)
  proposals = proposer.propose(prompts_per_step, step)
  starts = list(map(proposer.start, proposals))
  for start in starts:
    check_fits(start, model, sampling.max_new_tokens)
  noise_key, key = jax.random.split(key)
  seed, tally, costs = noise.seed_of(noise_key), _Tally(), Costs()
  timing = functools.partial(costs.timing, "noise")
  weights = MemberWeights(model, seed, config, sampling.max_rows, timing=timing)
  take = functools.partial(take_groups, sampler, prompter, None)
  with sampler.set_weights(model, weights):
    sampler.submit(trials(starts, config, key))
    for scored in scored_as_sampled(reward, take, functools.partial(costs.timing, "reward")):
      tally.add(
        {(y.member, y.number): Outcome(x.group, x.scores, proposals[y.number]) for y, x in scored}
      )

  metrics = tally.metrics() | costs.metrics(sampler.stats)
  if not is_plain(guide):
    metrics |= proposer.record_hints(proposals) | tally.rewards_by_hint()
  shown = [tally.samples[member] for member in sorted(tally.samples)]
  attempts = [
    Attempt(proposal, not any(proposal.revealed()), right)
    for slot, proposal in enumerate(proposals)
    for right in tally.verdicts(slot)
  ]
  samples = StepSamples(shown, shown, attempts, {outcome: [None] for outcome in shown})
  return PopulationFitness(seed, tally.fitness(), metrics, samples)


def trials(starts: Sequence[Group], config: EvolutionConfig, key: jax.Array) -> Iterator[Request]:
  """Yields a request for each member and each of its team's prompts.

  A request's number is its prompt's index, so all members get the same random numbers for it.
  """
  teams, data = (
    np.arange(len(starts)).reshape(config.teams, -1),
    np.asarray(jax.random.key_data(key)),
  )
  for member in range(config.population):
    for slot in teams[member * config.teams // config.population].tolist():
      yield Request(starts[slot], data, slot, member)


class _Tally:
  """Keeps the rewards and the metrics of the trials so far."""

  def __init__(self) -> None:
    self._rewards = collections.defaultdict[int, dict[int, float]](dict)  # By member and prompt.
    self._unscored = collections.defaultdict[int, list[int]](list)  # Each member's prompts.
    self._right = collections.defaultdict[int, list[bool]](list)  # By prompt.
    self._by_hint = collections.defaultdict[str, list[float]](list)
    self._running, self._has_verdicts = RunningMetrics(), True
    self.samples: dict[int, Outcome] = {}  # By member.

  def add(self, outcomes: dict[Trial, Outcome]) -> None:
    for (member, slot), outcome in outcomes.items():
      name = "reward_guided" if any(outcome.proposal.revealed()) else "reward_unaided"
      rewards, right = self._rewards[member], self._right[slot]
      if outcome.scores.counts[0]:
        rewards[slot] = outcome.rewards[0]
        right.append(outcome.scores.right[0])
        self._by_hint[name].append(outcome.rewards[0])
      else:
        self._unscored[member].append(slot)
      self._has_verdicts &= outcome.scores.has_verdicts
      if slot == 0 and member < _SAMPLES_KEPT:
        self.samples[member] = outcome
    self._running.add(describe_samples(list(outcomes.values())), len(outcomes))

  def fitness(self) -> np.ndarray:
    """Returns each member's mean reward. Where it has none, the other members' mean stands in."""

    def usual(slot: int) -> float:
      others = [x[slot] for x in self._rewards.values() if slot in x]
      return math.fsum(others) / max(1, len(others))

    rows = [[*x.values(), *map(usual, self._unscored[i])] for i, x in sorted(self._rewards.items())]
    return np.array([math.fsum(row) / len(row) for row in rows])

  def verdicts(self, slot: int) -> list[bool | None]:
    return [bool(right) if self._has_verdicts else None for right in self._right[slot]]

  def rewards_by_hint(self) -> dict[str, float]:
    return {name: float(np.mean(x)) for name, x in self._by_hint.items()}

  def metrics(self) -> dict[str, float]:
    graded, fitness = [x for x in self._right.values() if x] or [[False]], self.fitness()
    metrics = self._running.metrics() | {
      "all_right": float(np.mean([all(x) for x in graded])),
      "all_wrong": float(np.mean([not any(x) for x in graded])),
      "fitness_std": float(fitness.std()),
      "fitness_best": float(fitness.max()),
    }
    return {k: x for k, x in metrics.items() if self._has_verdicts or k not in VERDICT_METRICS}
