"""Collects one step's scored groups, with a guide, dynamic sampling and the overlong penalty."""

import collections
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rewards.protocol import AnyReward
from rl4reason.rewards.scoring import Scores
from rl4reason.rollouts.prompt_config import PromptConfig
from rl4reason.rollouts.sampling_config import SamplingConfig
from rl4reason.runtime.errors import TaskError, UserError
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.environments import Environment
from rl4reason.sampling.prompts import Prompter
from rl4reason.training.guide import Guide, Outcome, Proposal, is_plain
from rl4reason.training.objectives import Objective, overlong_penalty
from rl4reason.training.rollout import (
  ScoredGroup,
  check_request,
  prompt_for,
  round_key,
  sample_groups,
  score,
)
from rl4reason.training.rounds import Costs, Proposer
from rl4reason.training.sft import ungraded
from rl4reason.training.step_metrics import describe_guided_rewards, describe_samples
from rl4reason.training.stream import ExampleStream, StepExamples

MAX_GUIDE_ROUNDS = 64


@dataclasses.dataclass(frozen=True, eq=False)
class RolloutBatch(Sequence[Outcome]):
  """The scored groups that a step trains on, as a sequence, with the metrics of their sampling."""

  kept: list[Outcome]
  drawn: list[Outcome]  # Before dynamic sampling dropped any. The metrics describe these.
  metrics: dict[str, float]

  def __getitem__(self, index: Any) -> Any:
    return self.kept[index]

  def __len__(self) -> int:
    return len(self.kept)


def collect(
  model: Model,
  examples: Sequence[Example] | ExampleStream,
  reward: AnyReward | None,
  objective: Objective,
  *,
  n: int,
  key: jax.Array,
  guide: Guide | None = None,
  step: int = 0,
  prompts_per_step: int | None = None,
  sampling: SamplingConfig | None = None,
  prompt: PromptConfig | None = None,
  environment: Environment | None = None,
) -> RolloutBatch:
  """Samples and scores one step's groups, in as many rounds of `rollout` and `score` as it takes.

  Args:
    model: the policy.
    examples: a stream to draw from, or a list, which is used in order and at most once.
    reward: scores the responses. None gives zeros and plays no environment, for SFT.
    objective: its `sampling_rounds` and `overlong_buffer` apply here.
    n: the number of rows in a group.
    key: a JAX random key.
    guide: decides what each group starts from. One with a state updates it in place.
    step: the step's number from 0, which the guide is told.
    prompts_per_step: the number of groups wanted. For a list it is all of them by default; ask
      for fewer to leave dynamic sampling some examples in reserve.
    sampling: the temperature and the limits.
    prompt: how an example becomes a prompt.
    environment: answers the model's turns.

  Returns:
    The groups to pass to `learner.make_batch`. Their `metrics` describe the samples.
  """
  guide, sampling, rounds = (
    guide or Guide(),
    sampling or SamplingConfig(),
    objective.sampling_rounds,
  )
  reward = ungraded if reward is None else reward
  if isinstance(examples, ExampleStream):
    stream, wanted = examples, prompts_per_step or 0
    check_request(stream.examples[:1], n)
  else:
    check_request(examples, n)
    stream, wanted = StepExamples(examples, step), prompts_per_step or len(examples)
    rounds = min(rounds, math.ceil(len(examples) / wanted))
    if guide.get_state() is not None:
      raise UserError(
        "This guide remembers examples by their index in the training set, so it cannot take a "
        "new list at each step. Pass an ExampleStream of the whole set."
      )
  if wanted < 1:
    raise UserError("collect needs prompts_per_step, the number of examples to draw from a stream.")
  objective.check_sampling(n, sampling.max_new_tokens)
  guide.check_sampling(objective, n, environment)
  prompt = prompt_for(model, prompt, reward, stream.examples)
  prompter = Prompter(model.tokenizer, prompt, environment)
  proposer = Proposer(model, stream, prompter, sampling, reward, guide, n)
  sampler = _RoundSampler(model, proposer, reward, dataclasses.replace(objective), sampling)

  kept: list[Outcome] = []
  drawn: list[Outcome] = []
  for draw in range(rounds):
    outcomes = _follow_guide(guide, sampler, proposer.propose(wanted, step), key, draw)
    drawn += outcomes
    # DAPO's dynamic sampling drops a group that is all right or all wrong.
    kept += [x for x in outcomes if objective.sampling_rounds == 1 or np.ptp(x.scores.correctness)]
    if len(kept) >= wanted:
      break

  metrics = describe_samples(drawn)
  if not is_plain(guide):
    metrics |= proposer.record_hints([outcome.proposal for outcome in drawn])
    metrics |= describe_guided_rewards(drawn, sampler.tried)
    with UserCode("guide"):
      metrics |= {f"guide/{name}": float(x) for name, x in guide.metrics(drawn).items()}
  metrics |= {"groups": len(kept[:wanted])} | sampler.costs.metrics()
  return RolloutBatch(kept[:wanted], drawn, metrics)


@dataclasses.dataclass
class _RoundSampler:
  """Samples and scores rounds of proposals, and keeps every outcome and the costs."""

  model: Model
  proposer: Proposer
  reward: AnyReward
  objective: Objective
  sampling: SamplingConfig
  costs: Costs = dataclasses.field(default_factory=Costs)
  tried: list[Outcome] = dataclasses.field(default_factory=list)

  def run(self, proposals: Sequence[Proposal], key: jax.Array) -> list[Outcome]:
    started = time.perf_counter()
    starts = list(map(self.proposer.start, proposals))
    if self.reward is ungraded:  # No reward will look at the environment, so it need not be played.
      starts = [dataclasses.replace(group, partner=None) for group in starts]
    sampled = sample_groups(self.model, starts, self.proposer.prompter, self.sampling, key)
    sampled_at = time.perf_counter()
    scored = score(self.reward, sampled.groups)
    self.costs.add(sampled, sample=sampled_at - started, reward=time.perf_counter() - sampled_at)
    outcomes = [
      Outcome(x.group, self._with_overlong_penalty(x), proposal, collected_for=self.objective)
      for x, proposal in zip(scored, proposals, strict=True)
    ]
    self.tried += outcomes
    return outcomes

  def _with_overlong_penalty(self, scored: ScoredGroup) -> Scores:
    scores, buffer = scored.scores, self.objective.overlong_buffer
    if not buffer:
      return scores
    lengths = np.array([row.sampled.sum() for row in scored.group.rollouts])
    penalty = overlong_penalty(lengths, self.sampling.max_new_tokens, buffer)
    verdicts = {"correct": scores.correctness} if scores.has_verdicts else {}
    terms = {**scores.terms, **verdicts, "overlong": penalty}
    return dataclasses.replace(scores, total=scores.total + penalty, terms=terms)


def _follow_guide(
  guide: Guide, sampler: _RoundSampler, proposals: list[Proposal], key: jax.Array, draw: int
) -> list[Outcome]:
  """Samples as many rounds as the guide asks for, and returns its choice for each example."""
  by_slot = collections.defaultdict(list)
  for attempt in range(MAX_GUIDE_ROUNDS):
    outcomes = sampler.run(proposals, round_key(key, draw, attempt))
    for outcome in outcomes:
      by_slot[outcome.proposal.slot].append(outcome)
    with UserCode("guide"):
      if not (proposals := guide.observe(outcomes, sampler.model.tokenizer)):
        return [guide.choose(by_slot[slot]) for slot in sorted(by_slot)]
  raise TaskError(f"The guide asked for more than {MAX_GUIDE_ROUNDS} rounds in one step.")
