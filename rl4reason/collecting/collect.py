"""Collects one step's scored groups, with a guide, dynamic sampling and the overlong penalty."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rl4reason.collecting.guide import Guide, Outcome, Proposal, is_plain, reacts_to_rewards
from rl4reason.collecting.partial import Backlog, sample_partially, stale_share
from rl4reason.collecting.proposals import Costs, Proposer
from rl4reason.collecting.retries import sample_in_rounds
from rl4reason.collecting.rollout import (
  agreed_requests,
  check_request,
  prompt_for,
  round_key,
  sampler_for,
  score,
  scored_as_sampled,
  stamped,
  take_groups,
  ungraded,
)
from rl4reason.collecting.step_metrics import describe_guided_rewards, describe_samples
from rl4reason.collecting.stream import ExampleStream, Keep, StepExamples
from rl4reason.data.example import Example
from rl4reason.learner.objectives import Objective, overlong_penalty
from rl4reason.models.model import Model
from rl4reason.rewards.protocol import AnyReward
from rl4reason.rewards.scoring import ScoredGroup, Scores
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.agents import AgentFn, counterpart_of
from rl4reason.sampling.decoding.requests import Request
from rl4reason.sampling.environments import AnyEnvironment
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import Sampler


@dataclasses.dataclass(frozen=True, eq=False)
class RolloutBatch(Sequence[Outcome]):
  """The scored groups that a step trains on, as a sequence, with the metrics of their sampling."""

  kept: list[Outcome]
  drawn: list[Outcome]  # Before dynamic sampling dropped any. The metrics describe these.
  metrics: dict[str, float]
  tried: list[Outcome]  # Every group that was sampled, also those that a guide then replaced.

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
  environment: AnyEnvironment | None = None,
  agent: AgentFn | None = None,
  keep: Keep | None = None,
  sampler: Sampler | None = None,
  backlog: Backlog | None = None,
) -> RolloutBatch:
  """Samples and scores one step's groups, in as many rounds of `rollout` and `score` as it takes.

  All the rounds share the sampler's queue, and a group is graded as soon as it has finished.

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
    agent: plays each rollout through OpenAI's client, in place of a prompt and an environment.
    keep: a function of an example. Those for which it is false are skipped for the next ones.
    sampler: the run's own, which `train` passes. Leave it out in a loop of your own.
    backlog: the run's unfinished groups, which `train` passes under `max_staleness`.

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
  prompter = Prompter(model.tokenizer, prompt, counterpart_of(environment, agent))
  proposer = Proposer(model, stream, prompter, sampling, reward, guide, n)
  sampler = sampler or sampler_for(sampling)
  objective, costs = dataclasses.replace(objective), Costs()
  propose = functools.partial(proposer.propose, wanted, step, keep)

  def submit(draw: int, proposals: Sequence[Proposal], attempt: int, first_number: int) -> None:
    starts = [proposer.start(x, is_graded=reward is not ungraded) for x in proposals]
    tag = draw, attempt, dict(enumerate(proposals, first_number))
    own_key = round_key(key, draw, attempt)
    sampler.submit(agreed_requests(sampler, model, starts, own_key, first_number, tag))

  def begin(count: int) -> list[tuple[Proposal, Request]]:
    starts = list(map(proposer.start, proposals := proposer.propose(count, step, keep)))
    requests = agreed_requests(sampler, model, starts, round_key(key, 0, 0))
    return list(zip(proposals, requests, strict=True))

  def outcome(x: ScoredGroup, proposal: Proposal) -> Outcome:
    scores = _with_overlong_penalty(x, objective.overlong_buffer, sampling.max_new_tokens)
    return Outcome(x.group, scores, proposal, collected_for=objective)

  def outcome_of(request: Request, x: ScoredGroup) -> tuple[int, int, int, Outcome]:
    draw, attempt, proposals = request.tag
    return draw, attempt, request.number, outcome(x, proposals[request.number])

  take = functools.partial(take_groups, sampler, prompter, model.version)
  scored = scored_as_sampled(reward, take, functools.partial(costs.timing, "reward"))
  finished = ([outcome_of(*x) for x in some] for some in scored)
  informative = functools.partial(_informative, objective=objective)
  with sampler.set_weights(model):
    if backlog:
      taken = sample_partially(backlog, sampler, begin, wanted, step)
      # The learner then knows that these weights did not sample all of a group.
      versions = [model.version + " and earlier" * bool(x.stale_tokens) for x in taken]
      groups = [
        stamped(x.group, sampler, prompter, y) for x, y in zip(taken, versions, strict=True)
      ]
      with costs.timing("reward"):
        proposals = [proposer.with_trace(x.proposal) for x in taken]
        drawn = tried = list(map(outcome, score(reward, groups), proposals))
    elif rounds == 1 and not reacts_to_rewards(guide):
      submit(0, propose(), 0, 0)
      by_number = {number: x for some in finished for *_, number, x in some}
      tried = [by_number[number] for number in sorted(by_number)]
      by_slot = {x.proposal.slot: x for x in tried}
      drawn = [by_slot[slot] for slot in sorted(by_slot)]
    else:
      drawn, tried = sample_in_rounds(
        guide, model.tokenizer, propose, submit, finished,
        informative=informative, wanted=wanted, most_draws=rounds,
      )  # fmt: skip

  kept = informative(drawn)
  metrics = describe_samples(drawn)
  metrics |= {"stale_tokens": stale_share(taken)} if backlog else {}
  if not is_plain(guide):
    metrics |= proposer.record_hints([x.proposal for x in drawn])
    metrics |= describe_guided_rewards(drawn, tried)
    with UserCode("guide"):
      metrics |= {f"guide/{name}": float(x) for name, x in guide.metrics(drawn).items()}
  metrics |= {"groups": len(kept[:wanted])} | costs.metrics(sampler.stats)
  return RolloutBatch(kept[:wanted], drawn, metrics, tried)


def _informative(outcomes: list[Outcome], objective: Objective) -> list[Outcome]:
  """Applies DAPO's dynamic sampling, which drops a group that is all right or all wrong."""
  if objective.sampling_rounds == 1:
    return outcomes
  return [x for x in outcomes if len(set(x.scores.correctness[x.scores.counts])) > 1]


def _with_overlong_penalty(scored: ScoredGroup, buffer: int, max_new_tokens: int) -> Scores:
  scores = scored.scores
  if not buffer:
    return scores
  lengths = np.array([row.sampled.sum() for row in scored.group.rollouts])
  penalty = overlong_penalty(lengths, max_new_tokens, buffer)
  verdicts = {"correct": scores.correctness} if scores.has_verdicts else {}
  terms = {**scores.terms, **verdicts, "overlong": penalty}
  return dataclasses.replace(scores, total=scores.total + penalty, terms=terms)
