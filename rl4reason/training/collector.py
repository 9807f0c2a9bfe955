"""The first half of an RL step: draw examples, sample their groups, and score them."""

import collections
import copy
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rl4reason.data import order
from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rewards.scoring import Scores, score
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.rollouts import Group
from rl4reason.sampling.sampler import sample
from rl4reason.training.config import Config
from rl4reason.training.guide import Outcome, Proposal
from rl4reason.training.objectives import overlong_penalty

MAX_GUIDE_ROUNDS = 64


@dataclasses.dataclass(frozen=True)
class Collected:
  kept: list[Outcome]  # To train on.
  drawn: list[Outcome]  # Before dynamic sampling dropped any. The metrics describe these.
  metrics: dict[str, float]


class Collector:
  """Holds the position in the data and the guide."""

  def __init__(self, config: Config, examples: Sequence[Example], prompter: Prompter) -> None:
    self._config, self._examples, self._prompter = config, examples, prompter
    self._guide = copy.deepcopy(config.guide)  # Its state belongs to the run, not the config.
    self._position = 0
    self._costs: dict[str, float] = collections.defaultdict(int)

  @property
  def state(self) -> dict[str, Any]:
    return {"position": self._position, "guide": copy.deepcopy(self._guide.get_state())}

  @state.setter
  def state(self, state: dict[str, Any]) -> None:
    self._position = state["position"]
    self._guide.set_state(state["guide"])

  def collect(self, model: Model, step: int, key: jax.Array) -> Collected:
    """One batch. With DAPO's dynamic sampling, new prompts replace groups of equal correctness."""
    wanted, rounds = self._config.prompts_per_step, self._config.objective.sampling_rounds
    self._costs.clear()
    kept: list[Outcome] = []
    drawn: list[Outcome] = []
    for number in range(rounds):
      outcomes = self._guided(model, step, jax.random.fold_in(key, number))
      drawn += outcomes
      kept += [o for o in outcomes if rounds == 1 or np.ptp(o.scores.correctness) > 0]
      if len(kept) >= wanted:
        break
    costs = dict(self._costs)
    costs["idle_slots"] = (
      1 - costs["generated_tokens"] / slots if (slots := costs.pop("slots")) else 0
    )
    costs["tokens_per_second"] = costs["generated_tokens"] / costs["seconds_sample"]
    costs["flops_per_second_sample"] = costs.pop("flops") / costs["seconds_sample"]
    return Collected(
      kept[:wanted], drawn, _describe(drawn) | {"groups": len(kept[:wanted])} | costs
    )

  def _guided(self, model: Model, step: int, key: jax.Array) -> list[Outcome]:
    """Draws the next examples, and samples as many rounds on them as the guide asks for."""
    config = self._config
    indices = order.draw(len(self._examples), config.seed, self._position, config.prompts_per_step)
    self._position += len(indices)
    no_prefixes = ((),) * config.samples_per_prompt
    unguided = [
      Proposal(slot, i, self._examples[i], self._examples[i].question, no_prefixes)
      for slot, i in enumerate(indices)
    ]
    proposals = self._guide.propose(unguided, model.tokenizer, step)
    if not proposals:
      raise UserError("The guide's propose() returned no proposals.")
    by_slot = collections.defaultdict(list)
    for number in range(MAX_GUIDE_ROUNDS):
      outcomes = self._run(model, proposals, jax.random.fold_in(key, number))
      for outcome in outcomes:
        by_slot[outcome.proposal.slot].append(outcome)
      if not (proposals := self._guide.observe(outcomes, model.tokenizer)):
        return [self._guide.choose(by_slot[slot]) for slot in sorted(by_slot)]
    raise UserError(f"The guide asked for more than {MAX_GUIDE_ROUNDS} rounds in one step.")

  def _run(self, model: Model, proposals: Sequence[Proposal], key: jax.Array) -> list[Outcome]:
    config, started = self._config, time.perf_counter()
    if any(len(proposal.prefixes) != config.samples_per_prompt for proposal in proposals):
      raise UserError(f"A guide must give each group {config.samples_per_prompt} prefixes.")
    starts = [Group.start(self._prompter.encode(p.question), p.prefixes) for p in proposals]
    sampled = sample(model, starts, config.sampling, key)
    sampled_at = time.perf_counter()
    responses = [list(map(self._prompter.response, group.rollouts)) for group in sampled.groups]

    def scored(i: int) -> Scores:
      scores = score(config.reward, proposals[i].example, responses[i])
      return self._penalised(scores, sampled.groups[i])

    scores = hosts.spread(scored, range(len(proposals)))
    outcomes = [Outcome(*x) for x in zip(proposals, sampled.groups, responses, scores, strict=True)]
    self._costs["generated_tokens"] += sampled.tokens
    self._costs["flops"] += sampled.flops
    self._costs["slots"] += sampled.slots
    self._costs["seconds_sample"] += sampled_at - started
    self._costs["seconds_reward"] += time.perf_counter() - sampled_at
    return outcomes

  def _penalised(self, scores: Scores, group: Group) -> Scores:
    if not (buffer := self._config.objective.overlong_buffer):
      return scores
    lengths = np.array([row.sampled.sum() for row in group.rollouts])
    penalty = overlong_penalty(lengths, self._config.sampling.max_new_tokens, buffer)
    terms = {**scores.terms, "correct": scores.correctness, "overlong": penalty}
    return dataclasses.replace(scores, total=scores.total + penalty, terms=terms)


def _describe(outcomes: Sequence[Outcome]) -> dict[str, float]:
  scores = [outcome.scores for outcome in outcomes]
  rows = [row for outcome in outcomes for row in outcome.group.rollouts]
  tokens = sum(int(row.sampled.sum()) for row in rows)
  metrics = {
    "reward": np.mean([s.total for s in scores]),
    "accuracy": np.mean([s.right for s in scores]),
    "entropy": sum(row.entropy.sum(dtype=float) for row in rows) / max(tokens, 1),
    "length": tokens / len(rows),
    "truncated": np.mean([row.finish == "length" for row in rows]),
    "all_right": np.mean([s.right.all() for s in scores]),
    "all_wrong": np.mean([not s.right.any() for s in scores]),
    "grader_timeouts": sum(s.timeouts for s in scores),
    "grader_errors": sum(s.errors for s in scores),
  }
  for name in sorted({name for s in scores for name in s.terms}):
    metrics[f"reward/{name}"] = sum(np.sum(s.terms.get(name, 0)) for s in scores) / len(rows)
  return {name: float(value) for name, value in metrics.items()}
