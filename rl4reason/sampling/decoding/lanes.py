"""Plans a decoding step that does less work: rows that agree share it, and drafts check ahead.

A lane is one token that the step computes. A draw is one token that it samples, from a lane's
distribution, and it stores that lane's keys and values in its own row's pages. A token's random
number depends only on its row and its place, so none of this changes a sample.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rl4reason.sampling.decoding.rows import Row

MOST_DRAFTED_LANES = 16  # On a CPU, a step with more lanes is bound by arithmetic.

_MATCHES = (6, 3, 2, 1)  # How many of a row's last tokens a draft's source repeats, best first.
_STEP_COST = 16  # What a step costs before its first lane, in lanes.
_WORTH_IT = 1.05  # Drafts must promise this gain, since the host then waits for every step.


class Lane(NamedTuple):
  """Reads `token` at `offset` places after the last token of `row`, and attends to its pages."""

  row: Row
  offset: int
  token: int


class Draw(NamedTuple):
  """Samples the token after the lane with the index `lane`, for `row`."""

  row: Row
  offset: int
  lane: int


class Plan(NamedTuple):
  """The lanes and the draws of one shard. A row's draws follow each other, by offset."""

  lanes: list[Lane]
  draws: list[Draw]


class _Guess(NamedTuple):
  chance: float  # That the draft is right up to here.
  peers: int  # An index into the sets of rows that agree.
  token: int
  kind: int  # An index into `_MATCHES`.


def plain_plan(rows: Sequence[Row]) -> Plan:
  """Returns a lane and a draw for each row. Only this plan can run for several steps."""
  return Plan([Lane(x, 0, x.last) for x in rows], [Draw(x, 0, i) for i, x in enumerate(rows)])


@dataclasses.dataclass
class Planner:
  """Chooses lanes. It counts how often drafts were right, and never looks at a clock.

  Attributes:
    merges: whether rows that agree share a lane.
    draft_tokens: the longest draft.
    size_for: returns how many lanes a step computes, given how many it needs.
  """

  merges: bool
  draft_tokens: int
  size_for: Callable[[int], int]
  # By kind of match. Before any count, half of the drafts are taken to be right.
  _right: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(len(_MATCHES)))
  _tried: np.ndarray = dataclasses.field(default_factory=lambda: np.full(len(_MATCHES), 2.0))
  _kinds: dict[tuple[Row, int], int] = dataclasses.field(default_factory=dict)

  def plan(self, running: Sequence[Sequence[Row]], most_draws: int) -> list[Plan] | None:
    """Returns each shard's plan for one step, or None if the plain one is as good."""
    by_shard, self._kinds = list(map(self._agreeing, running)), {}
    plain, least = (self.size_for(max(map(len, x))) for x in (running, by_shard))
    sizes = [least]
    guesses: list[list[_Guess]] = [[] for _ in running]
    if self.draft_tokens and (least <= MOST_DRAFTED_LANES or not self.merges):
      guesses = list(map(self._guesses, by_shard))
      sizes += [larger] if (larger := self.size_for(least + 1)) <= MOST_DRAFTED_LANES else []

    def chosen(size: int) -> list[list[_Guess]]:
      limits = zip(guesses, by_shard, strict=True)
      return [_best(own, sets, size - len(sets), most_draws) for own, sets in limits]

    def rate(size: int) -> float:
      expected = sum(map(len, by_shard)) + sum(x.chance for own in chosen(size) for x in own)
      return expected / (_STEP_COST + size)

    size = max(sizes, key=rate)
    # A large step is worth a look from the host, since rows that have ended then leave at once.
    is_large = self.merges and least > MOST_DRAFTED_LANES
    if not is_large and rate(size) < _WORTH_IT * sum(map(len, by_shard)) / (_STEP_COST + plain):
      return None
    return list(map(self._laid_out, by_shard, chosen(size)))

  def accepted(self, plan: Plan, tokens: Sequence[int], is_last: Sequence[bool]) -> list[range]:
    """Returns the draws that each row keeps: up to its first wrong draft token, or its end."""
    kept: list[range] = []
    for index, (row, offset, lane) in enumerate(plan.draws):
      if not offset:
        kept.append(range(index, index + 1))
      elif kept[-1].stop == index and not is_last[index - 1]:
        is_right, kind = tokens[index - 1] == plan.lanes[lane].token, self._kinds[row, offset]
        self._tried[kind], self._right[kind] = self._tried[kind] + 1, self._right[kind] + is_right
        kept[-1] = range(kept[-1].start, index + is_right)
    return kept

  def _agreeing(self, rows: Sequence[Row]) -> list[list[Row]]:
    sets: dict[object, list[Row]] = {}
    for row in rows:
      call, config = row.call, row.call.config
      alike = row.text, call.member, *call.images, config.temperature, config.top_k, config.top_p
      sets.setdefault(alike if self.merges else row, []).append(row)
    return list(sets.values())

  def _guesses(self, sets: Sequence[Sequence[Row]]) -> list[_Guess]:
    """Drafts what followed the row's last tokens before, in its own text or in its group's."""
    found = []
    for number, rows in enumerate(sets):
      text, chance = rows[0].text, 1.0
      sources = [text, *(x for x in rows[0].kin.values() if x != text)]
      for _ in range(min(self.draft_tokens, *(row.room - 1 for row in rows))):
        if not (match := _following(text, sources)):
          break
        text, chance = text + match[0], chance * self._right[match[1]] / self._tried[match[1]]
        found.append(_Guess(chance, number, ord(match[0]), match[1]))
    return sorted(found, key=lambda guess: -guess.chance)

  def _laid_out(self, sets: Sequence[Sequence[Row]], guesses: Sequence[_Guess]) -> Plan:
    plan = Plan([], [])
    for number, rows in enumerate(sets):
      own, first = [x for x in guesses if x.peers == number], len(plan.lanes)
      tokens = [rows[0].last, *(guess.token for guess in own)]
      plan.lanes.extend(Lane(rows[0], offset, token) for offset, token in enumerate(tokens))
      plan.draws.extend(Draw(row, i, first + i) for row in rows for i in range(len(tokens)))
      self._kinds |= {(row, i): guess.kind for row in rows for i, guess in enumerate(own, 1)}
    return plan


def _best(
  guesses: Sequence[_Guess], sets: Sequence[Sequence[Row]], lanes: int, draws: int
) -> list[_Guess]:
  """Returns the likeliest guesses that fit in the spare lanes, and in `draws` draws in all."""
  needed = np.cumsum([len(sets[guess.peers]) for guess in guesses[:lanes]]) + sum(map(len, sets))
  return list(guesses[: int((needed <= draws).sum())])


def _following(text: str, sources: Sequence[str]) -> tuple[str, int] | None:
  """Returns the token after the longest repeat of the end of `text`, with the match's kind."""
  for kind, length in enumerate(_MATCHES):
    for source in sources if len(text) >= length else ():
      if (place := source.rfind(text[-length:], 0, -1)) >= 0:
        return source[place + length], kind
  return None
