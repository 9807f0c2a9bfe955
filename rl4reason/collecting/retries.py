"""Samples again within a step: a guide's retries, and the further draws of dynamic sampling."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

from rl4reason.collecting.guide import Guide, Outcome, Proposal, reacts_to_rewards
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.runtime.errors import TaskError
from rl4reason.runtime.user_code import UserCode

MAX_GUIDE_ROUNDS = 64


def sample_in_rounds(
  guide: Guide,
  tokenizer: Tokenizer,
  propose: Callable[[], list[Proposal]],
  submit: Callable[[int, Sequence[Proposal], int, int], None],
  finished: Iterable[list[tuple[int, int, int, Outcome]]],
  *,
  informative: Callable[[list[Outcome]], list[Outcome]],
  wanted: int,
  most_draws: int,
) -> tuple[list[Outcome], list[Outcome]]:
  """Returns the guide's choice for each example that was drawn, and every outcome.

  Args:
    guide: may ask for retries.
    tokenizer: the guide is given it.
    propose: draws the next examples.
    submit: queues proposals, given their draw, their attempt and the first one's number.
    finished: yields outcomes as they come, each after its draw, attempt and number.
    informative: selects the outcomes that count towards `wanted`.
    wanted: the number of groups at which drawing stops.
    most_draws: the number of draws at which it stops anyway.
  """
  draws: list[Draw] = []

  def draw_more() -> None:
    draws.append(Draw(guide, tokenizer, propose(), functools.partial(submit, len(draws))))

  draw_more()
  for some in finished:
    for index, attempt, number, outcome in some:
      draws[index].record(attempt, number, outcome)
    # A guide that reacts to rewards must see all of one draw's before it proposes the next.
    if len(draws) == most_draws or (reacts_to_rewards(guide) and draws[-1].unfinished):
      continue
    # The next draw starts as soon as it is sure to be needed, so it is made in just the same cases
    # as if each draw had waited for the last.
    so_far = [x for draw in draws for x in (draw.tried() if draw.unfinished else draw.chosen)]
    if len(informative(so_far)) + sum(draw.unfinished for draw in draws) < wanted:
      draw_more()
  return [x for draw in draws for x in draw.chosen], [x for draw in draws for x in draw.tried()]


@dataclasses.dataclass
class _Round:
  """One attempt. A group's number, on which its random numbers depend, is its index here."""

  proposals: list[Proposal] = dataclasses.field(default_factory=list)
  outcomes: dict[int, Outcome] = dataclasses.field(default_factory=dict)
  observed: int = 0  # How many of the outcomes the guide has seen.


class Draw:
  """The rounds that a guide asks for, given the first proposals for a batch of examples.

  The guide sees a round's outcomes in the order of its proposals, whichever finishes first, so the
  retries and their numbers do not depend on how rows were scheduled.
  """

  def __init__(
    self,
    guide: Guide,
    tokenizer: Tokenizer,
    proposals: list[Proposal],
    submit: Callable[[Sequence[Proposal], int, int], None],
  ) -> None:
    """Submits the first round. `submit` takes proposals, their round, and the first's number."""
    self._guide, self._tokenizer, self._submit = guide, tokenizer, submit
    self._rounds: list[_Round] = []
    self._propose(0, proposals)

  @property
  def unfinished(self) -> int:
    """The number of groups that have been submitted and have no outcome yet."""
    return sum(len(x.proposals) - len(x.outcomes) for x in self._rounds)

  def record(self, attempt: int, number: int, outcome: Outcome) -> None:
    """Stores an outcome, shows the guide what it may now see, and submits its retries."""
    current = self._rounds[attempt]
    current.outcomes[number] = outcome
    ready: list[Outcome] = []
    while current.observed + len(ready) in current.outcomes:
      ready.append(current.outcomes[current.observed + len(ready)])
    if ready and (self._guide.observes_groups_apart or not self.unfinished):
      current.observed += len(ready)
      with UserCode("guide"):
        retries = self._guide.observe(ready, self._tokenizer)
      if retries:
        self._propose(attempt + 1, retries)

  def tried(self) -> list[Outcome]:
    """Returns every outcome so far, by round and number."""
    return [x.outcomes[number] for x in self._rounds for number in sorted(x.outcomes)]

  @functools.cached_property
  def chosen(self) -> list[Outcome]:
    """The guide's choice for each example. Read it only once nothing is unfinished."""
    by_slot = collections.defaultdict(list)
    for outcome in self.tried():
      by_slot[outcome.proposal.slot].append(outcome)
    with UserCode("guide"):
      return [self._guide.choose(by_slot[slot]) for slot in sorted(by_slot)]

  def _propose(self, attempt: int, proposals: Sequence[Proposal]) -> None:
    if attempt == MAX_GUIDE_ROUNDS:
      raise TaskError(f"The guide asked for more than {MAX_GUIDE_ROUNDS} rounds in one step.")
    if attempt == len(self._rounds):
      self._rounds.append(_Round())
    self._submit(proposals, attempt, len(self._rounds[attempt].proposals))
    self._rounds[attempt].proposals += proposals
