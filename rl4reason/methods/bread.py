"""BREAD: where a group fails, search for a hint with which some succeed (arXiv:2506.17211)."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import field
from typing import Literal

from rl4reason.collecting.guide import Guide, Outcome, Proposal
from rl4reason.collecting.traces import Trace
from rl4reason.learner.objectives import Objective
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Natural
from rl4reason.sampling.environments import AnyEnvironment

_SENTENCE = r"(?s).+?(?:\. |\n|\Z)\n*"


def episode_sizes(pieces: int, episodes: int) -> list[int]:
  """Returns how many sentences each episode has. The earlier ones take the remainder."""
  count = min(pieces, episodes)
  return [pieces // count + (i < pieces % count) for i in range(count)]


def hint_lengths(trace: Trace, episodes: int) -> list[int]:
  """Returns how many tokens the trace's first 1, 2, ... episodes have."""
  cuts = sorted(set(trace.steps(_SENTENCE)) - {0})
  return [cuts[end - 1] for end in itertools.accumulate(episode_sizes(len(cuts), episodes))]


@dataclasses.dataclass(slots=True)
class Bread(Guide):
  """Episode anchor search: a bisection over hints, for all of a batch's failed prompts at once."""

  observes_groups_apart = True

  episodes: Natural = 10
  # "first_mixed" stops at a group of right and wrong. "shortest" goes on to shorter hints.
  search: Literal["first_mixed", "shortest"] = "first_mixed"
  placement: Literal["question", "answer"] = "question"
  lead_in: str = "\n\nHint: "  # Between the question and a hint that is placed in it.

  # By slot, the lengths that the search has not ruled out.
  _open: dict[int, list[int]] = field(default_factory=dict, init=False, repr=False)

  def check_sampling(
    self, objective: Objective, n: int, environment: AnyEnvironment | None
  ) -> None:
    if n == 1:
      raise UserError(
        "BREAD looks for groups of right and wrong, so samples_per_prompt must be 2 or more."
      )
    if environment and self.placement == "question":
      raise UserError("A question cannot quote an environment's turns. Set guide.placement=answer.")

  def observe(self, outcomes: Sequence[Outcome], tokenizer: Tokenizer) -> list[Proposal]:
    probes = []
    for outcome in outcomes:
      proposal = outcome.proposal
      self._open[proposal.slot] = left = self._narrowed(outcome)
      if left:
        probes.append(self._probe(proposal, left[(len(left) - 1) // 2], tokenizer))
    return probes

  def choose(self, outcomes: Sequence[Outcome]) -> Outcome:
    """Returns the last round with a right response, which has the shortest hint that worked."""
    return next((o for o in reversed(outcomes) if o.scores.right.any()), outcomes[0])

  def metrics(self, chosen: Sequence[Outcome]) -> dict[str, float]:
    """Counts the searches that ended in a mixed group, in an all-right one, or in no success."""
    hinted = [o.scores.right[o.scores.counts] for o in chosen if any(o.proposal.revealed())]
    return {
      "anchored": sum(not right.all() for right in hinted),
      "too_easy": sum(bool(right.all()) for right in hinted),
      "unsolved": sum(bool(o.proposal.trace) and not o.scores.right.any() for o in chosen),
    }

  def _narrowed(self, outcome: Outcome) -> list[int]:
    proposal, right = outcome.proposal, outcome.scores.known_right("BREAD")
    if not len(right := right[outcome.scores.counts]):  # The grader failed, so nothing is known.
      return []
    if not (tried := proposal.revealed()[0]):
      failed = proposal.trace if not right.any() else None
      return hint_lengths(failed, self.episodes) if failed else []
    if not right.any():
      return [length for length in self._open[proposal.slot] if length > tried]
    if right.all() or self.search == "shortest":
      return [length for length in self._open[proposal.slot] if length < tried]
    return []

  def _probe(self, proposal: Proposal, length: int, tokenizer: Tokenizer) -> Proposal:
    if self.placement == "answer":
      return proposal.hinted(length)
    assert proposal.trace
    hint = tokenizer.decode(proposal.trace.hint(length)).rstrip()
    question = proposal.example.question + self.lead_in + hint
    return dataclasses.replace(proposal, question=question, quoted=length)
