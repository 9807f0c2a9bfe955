"""The first half of an RL step: draw examples, sample their groups, and score them."""

import collections
import copy
import dataclasses
import json
import random
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rl4reason.data import order
from rl4reason.data.example import Example
from rl4reason.models.model import Model
from rl4reason.rewards.extraction import marker_of
from rl4reason.rewards.scoring import Scores, score, script_of
from rl4reason.rollouts.groups import Group
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import TaskError
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import Sampled, sample
from rl4reason.training.config import Config
from rl4reason.training.guide import Outcome, Proposal, is_plain
from rl4reason.training.objectives import overlong_penalty
from rl4reason.training.step_metrics import (
  describe_guided_rewards,
  describe_hints,
  describe_samples,
)
from rl4reason.training.traces import Traces

MAX_GUIDE_ROUNDS = 64


@dataclasses.dataclass(frozen=True)
class Collected:
  kept: list[Outcome]  # To train on.
  drawn: list[Outcome]  # Before dynamic sampling dropped any. The metrics describe these.
  metrics: dict[str, float]
  all_equal: bool  # Whether no reward differs from those that it is compared with.


class Collector:
  """Holds the position in the data, the guide, and the traces that it has used."""

  def __init__(self, config: Config, examples: Sequence[Example], model: Model) -> None:
    self._config, self._examples = config, examples
    self._prompter = Prompter(model.tokenizer, config.prompt, config.environment)
    self._guide = copy.deepcopy(config.guide)  # Its state belongs to the run, not the config.
    room = model.decoder.arch.context - config.sampling.max_new_tokens
    self._traces = Traces(examples, self._prompter, room, marker_of(config.reward))
    self._position = 0
    self._costs: dict[str, float] = collections.defaultdict(int)
    self._tried: list[Outcome] = []

  @property
  def state(self) -> dict[str, Any]:
    with UserCode("guide"):
      guide = json.loads(json.dumps(self._guide.get_state()))
    return {"position": self._position, "guide": guide, "traces_used": dict(self._traces.used)}

  @state.setter
  def state(self, state: dict[str, Any]) -> None:
    self._position, self._traces.used = state["position"], dict(state["traces_used"])
    self._guide.set_state(copy.deepcopy(state["guide"]))

  def collect(self, model: Model, step: int, key: jax.Array) -> Collected:
    """One batch. With DAPO's dynamic sampling, new prompts replace groups of equal correctness."""
    wanted, rounds = self._config.prompts_per_step, self._config.objective.sampling_rounds
    self._costs.clear()
    self._tried.clear()
    kept: list[Outcome] = []
    drawn: list[Outcome] = []
    for number in range(rounds):
      outcomes = self._guided(model, step, jax.random.fold_in(key, number))
      drawn += outcomes
      kept += [o for o in outcomes if rounds == 1 or np.ptp(o.scores.correctness) > 0]
      if len(kept) >= wanted:
        break
    metrics = describe_samples(drawn) | self._guidance(drawn) | {"groups": len(kept[:wanted])}
    all_equal = all(np.ptp(outcome.scores.total) == 0 for outcome in drawn)
    return Collected(kept[:wanted], drawn, metrics | self._speed(), all_equal)

  def _guidance(self, drawn: Sequence[Outcome]) -> dict[str, float]:
    if is_plain(self._guide):
      return {}
    with UserCode("guide"):
      own = {f"guide/{name}": float(x) for name, x in self._guide.metrics(drawn).items()}
    hints = self._hints([outcome.proposal for outcome in drawn])
    return hints | describe_guided_rewards(drawn, self._tried) | own

  def _hints(self, proposals: Sequence[Proposal]) -> dict[str, float]:
    for proposal in proposals:
      self._traces.note_use(proposal.index, max(proposal.revealed()))
    return describe_hints(proposals) | self._traces.usage()

  def _speed(self) -> dict[str, float]:
    costs = dict(self._costs)
    slots, flops = costs.pop("slots"), costs.pop("flops")
    if not slots:
      return {"generated_tokens": 0}
    return costs | {
      "idle_slots": 1 - costs["generated_tokens"] / slots,
      "tokens_per_second": costs["generated_tokens"] / costs["seconds_sample"],
      "flops_per_second_sample": flops / costs["seconds_sample"],
    }

  def _draw(self) -> list[Proposal]:
    """The next examples, as plain RL would propose them."""
    config, size, first = self._config, len(self._examples), self._position
    self._position += config.prompts_per_step
    proposals, bare = [], ((),) * config.samples_per_prompt
    for slot, index in enumerate(order.draw(size, config.seed, first, config.prompts_per_step)):
      example, rng = self._examples[index], random.Random(f"{config.seed} {first + slot}")
      trace = None if is_plain(self._guide) else self._traces.get(index)
      visit = (first + slot) // size
      proposals.append(Proposal(slot, index, visit, rng, example, trace, example.question, bare))
    return proposals

  def _propose(self, model: Model, step: int) -> list[Proposal]:
    unguided = self._draw()
    with UserCode("guide"):
      proposals = self._guide.propose(unguided, model.tokenizer, step)
    if not proposals:
      raise TaskError("The guide's propose() returned no proposals.")
    return proposals

  def _guided(self, model: Model, step: int, key: jax.Array) -> list[Outcome]:
    """Draws the next examples, and samples as many rounds on them as the guide asks for."""
    proposals = self._propose(model, step)
    by_slot = collections.defaultdict(list)
    for number in range(MAX_GUIDE_ROUNDS):
      outcomes = self._run(model, proposals, jax.random.fold_in(key, number))
      self._tried += outcomes
      for outcome in outcomes:
        by_slot[outcome.proposal.slot].append(outcome)
      with UserCode("guide"):
        if not (proposals := self._guide.observe(outcomes, model.tokenizer)):
          return [self._guide.choose(by_slot[slot]) for slot in sorted(by_slot)]
    raise TaskError(f"The guide asked for more than {MAX_GUIDE_ROUNDS} rounds in one step.")

  def _run(self, model: Model, proposals: Sequence[Proposal], key: jax.Array) -> list[Outcome]:
    started = time.perf_counter()
    sampled = sample(model, self._starts(model, proposals), self._config.sampling, key)
    return self._outcomes(proposals, sampled, started)

  def _starts(self, model: Model, proposals: Sequence[Proposal]) -> list[Group]:
    config = self._config
    if any(len(proposal.prefixes) != config.samples_per_prompt for proposal in proposals):
      raise TaskError(f"A guide must give each group {config.samples_per_prompt} prefixes.")
    starts = []
    for p in proposals:
      rows = [p.trace.row(prefix) for prefix in p.prefixes] if p.trace else p.prefixes
      script = script_of(config.reward, p.example, model.tokenizer, p.rng)
      group = self._prompter.start(
        dataclasses.replace(p.example, question=p.question), rows, script
      )
      # Nothing grades the traces of SFT, so nothing needs to play them.
      starts.append(dataclasses.replace(group, partner=None) if config.method == "sft" else group)
    return starts

  def _outcomes(
    self, proposals: Sequence[Proposal], sampled: Sampled, started: float
  ) -> list[Outcome]:
    """Scores the groups, whose sampling began at the time `started`."""
    sampled_at = time.perf_counter()
    responses = [list(map(self._prompter.response, group.rollouts)) for group in sampled.groups]

    def scored(i: int) -> Scores:
      scores = score(self._config.reward, proposals[i].example, responses[i])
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
    verdicts = {"correct": scores.correctness} if scores.has_verdicts else {}
    terms = {**scores.terms, **verdicts, "overlong": penalty}
    return dataclasses.replace(scores, total=scores.total + penalty, terms=terms)
