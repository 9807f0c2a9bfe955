"""From a question's solutions to the best answer, a confidence and the suspect steps."""

import bisect
import collections
import dataclasses
import math
import re
import statistics
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any, Literal

from rl4reason.consistency import agreement, suspects, symbolic
from rl4reason.consistency.checking import Checker, check_steps, passages
from rl4reason.consistency.numerical import label, read_arithmetic
from rl4reason.consistency.proofs import cites_premises, read_premises, read_proofs
from rl4reason.consistency.steps import MAX_CHARACTERS, REFUTED, Solution, Step, sentences
from rl4reason.consistency.suspects import checked_vote, credibility
from rl4reason.data.example import Example
from rl4reason.rewards.answers import answer_key, compare
from rl4reason.rewards.extraction import AnswerFormat, extract_answer
from rl4reason.rewards.maths.notation import normalise, rational
from rl4reason.rewards.numbers import MAX_CHARACTERS as LONGEST_ANSWER
from rl4reason.rewards.numbers import as_number
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import settings
from rl4reason.runtime.defaults import auto

Domain = Literal["numerical", "premises", "symbolic", "proof"]
AnswerRule = Literal["checked", "structure", "majority"]

_SUPPORTED = 0.5
_MOST_COMPARED = 16  # Classes of answers that sympy sets a new one against.
_TAG = re.compile(r"</?[a-z_]{3,30}>|<\|\w{1,30}\|>")
_DATE = re.compile(r"\d+[-/]\d+[-/]\d+")


@dataclasses.dataclass(frozen=True)
class Reading:
  """One solution, with how it compares with the other solutions to its question."""

  answer: str | None
  kind: Hashable | None  # Equal for equivalent answers.
  steps: list[Step]
  agreement: agreement.Agreement
  signs: dict[str, float]
  confidence: float
  support: list[float]  # For each step, the share of the other solutions that state the same.
  first_suspect: int | None  # The step to look at first, or None if the solution seems sound.

  def reasons(self, number: int) -> list[str]:
    """Returns why a step is suspect. No step before the first suspect is."""
    if self.first_suspect is None or number < self.first_suspect:
      return []
    lacks_support = self.support[number] < _SUPPORTED and "answer_agreement" in self.signs
    found = [*self.steps[number].faults, *["unsupported"] * lacks_support]
    if found or number != self.first_suspect:
      return found
    # The doubt concerns the whole solution, and this is only where it most likely went wrong.
    return [x for x in suspects.DOUBTS if self.signs.get(x)] or ["unsupported"]


@dataclasses.dataclass(frozen=True)
class Analysis:
  """All of one question's solutions, with the votes that their answers get."""

  domain: Domain
  readings: list[Reading]
  votes: dict[Hashable, float]  # By kind of answer, in the order of first appearance.

  @property
  def leaders(self) -> list[Hashable]:
    """The answers that have the most votes."""
    most = max(self.votes.values(), default=0)
    return [kind for kind, x in self.votes.items() if math.isclose(x, most)]

  @property
  def best(self) -> int | None:
    """The place of the most credible solution with the winning answer, or the earliest such."""
    leaders = self.leaders[:1]
    places = [n for n, x in enumerate(self.readings) if x.kind in leaders]
    return max(places, key=lambda n: self.readings[n].confidence, default=None)

  def as_json(self) -> dict[str, Any]:
    """Returns the winning answer, its confidence, the suspect steps and measures of agreement."""
    kinds, best = [x.kind for x in self.readings], self.best
    suspect_steps = [
      {"response": i, "step": n, "start": step.start, "paragraph": step.paragraph}
      | {"text": step.text, "reasons": reasons}
      | {"support": x.support[n], "first": n == x.first_suspect}
      for i, x in enumerate(self.readings)
      for n, step in enumerate(x.steps)
      if (reasons := x.reasons(n))
    ]
    return {
      "answer": None if best is None else self.readings[best].answer,
      "confidence": 0.0 if best is None else self.readings[best].confidence,
      "suspect_steps": suspect_steps,
      "best_response": best,
      "confidences": [x.confidence for x in self.readings],
      "domain": self.domain,
      "entropy": agreement.entropy(kinds),
      "consistency": agreement.overall(kinds, [x.agreement for x in self.readings]),
      **self._spread(),
    }

  def _spread(self) -> dict[str, float]:
    answers = [x.answer for x in self.readings if x.answer and self.best is not None]
    if self.domain == "numerical":
      values = [float(x) for x in map(_value, answers) if x is not None and abs(x) < 1e150]
      scale = max(abs(statistics.fmean(values)), 1e-12) if values else None
      return {"stability": max(0, 1 - statistics.pstdev(values) / scale)} if scale else {}
    if self.domain != "symbolic" or self.best is None:
      return {}
    algebra, best = symbolic.Algebra(), str(self.readings[self.best].answer)
    found = [algebra.ask("similarity", normalise(best), normalise(x)) for x in answers]
    known = [x for x in found if x is not None]
    return {"similarity": statistics.fmean(known)} if known else {}


@dataclasses.dataclass(slots=True)
class Consistency:
  """Judges solutions by each other. As a reward, it needs no gold answers."""

  answer_format: AnswerFormat = auto("boxed")
  rule: AnswerRule = "checked"
  domain: Domain | None = None  # None tells it from the question and the solutions.
  checker: Checker | None = None  # Looks for errors of meaning; see `ModelChecker`.

  by_group = True

  def __call__(self, example: Example, responses: Sequence[Response]) -> list[float]:
    """Returns a reward for each response: its confidence if it has the winning answer, or 0."""
    found = self.analyse_responses(example.question, responses)
    return [x.confidence * (x.kind in found.leaders) for x in found.readings]

  def check(self, question: str, responses: Sequence[str]) -> dict[str, Any]:
    """Returns what `rl4reason consistency` prints for one question with its responses."""
    settings.check(self)
    if isinstance(responses, str):
      raise TypeError("check takes a list of responses, not one string.")
    return {"question": question} | self.analyse(question, responses).as_json()

  def analyse_responses(self, question: str, responses: Sequence[Response]) -> Analysis:
    """Analyses responses whose `finish` is known, so that one that was cut off has no answer."""
    answers = [extract_answer(x.text, self.answer_format, x.finish) for x in responses]
    return self.analyse(question, [x.text for x in responses], answers)

  def analyse(
    self, question: str, texts: Sequence[str], answers: Sequence[str | None] | None = None
  ) -> Analysis:
    """Analyses the solutions. `answers` replace those that `answer_format` would find."""
    answers = answers or [extract_answer(text, self.answer_format) for text in texts]
    answers = [x if x and len(x) <= LONGEST_ANSWER else None for x in answers]
    question = question[:MAX_CHARACTERS]
    texts = [text if len(text) <= MAX_CHARACTERS else "" for text in texts]
    # A tag would be read as part of the sum beside it. Every character keeps its place.
    bare = [_TAG.sub(lambda tag: "\n".ljust(len(tag[0])), text) for text in texts]
    domain = self.domain or _domain(question, bare, answers)
    if domain == "proof":
      solutions = read_proofs(question, bare)
      kinds: list[Hashable | None] = ["proved" if x.steps else None for x in solutions]
    else:
      solutions = [_read(domain, question, *x) for x in zip(bare, answers, strict=True)]
      kinds = _kinds(answers, domain)
    if self.checker:
      split = (lambda text: list(sentences(text))) if domain == "proof" else passages
      check_steps(self.checker, question, texts, solutions, split)
    for text, solution in zip(texts, solutions, strict=True):
      _number_paragraphs(text, solution.steps)
    return weigh(domain, solutions, answers, kinds, self.rule)


def weigh(
  domain: Domain,
  solutions: Sequence[Solution],
  answers: Sequence[str | None],
  kinds: Sequence[Hashable | None],
  rule: AnswerRule,
) -> Analysis:
  """Compares the solutions with each other, and counts their votes under a rule."""
  readings, votes = [], collections.defaultdict[Hashable, float](float)
  has_peers, agreements = len(kinds) > 1, agreement.agreements(solutions)
  shares, value_support = agreement.answer_agreement(kinds), suspects.value_support(solutions)
  for n, (solution, found) in enumerate(zip(solutions, agreements, strict=True)):
    # All proofs end alike, so there only their steps can agree.
    share = found.atomic if domain == "proof" else shares[n]
    signs = solution.signs | {"unreadable": all(x.statement is None for x in solution.steps)}
    if has_peers:
      rival = max((x for x, kind in zip(shares, kinds, strict=True) if kind != kinds[n]), default=0)
      signs |= {"answer_agreement": share, "structure": found.structure}
      signs |= {"outvoted": max(0, rival - share)}
      if _is_odd_one_out(kinds[n], kinds):
        signs["odd_count"] = True
    confidence, vote = {
      "checked": (credibility(signs), checked_vote(signs, len(kinds))),
      "structure": ((share + found.structure) / 2, 1 + found.structure),
      "majority": (share, 1),
    }[rule]
    if domain == "numerical":
      support = value_support[n]
      cues = suspects.cues_of(solution, support if has_peers else None)
      first = suspects.first_in_arithmetic(solution, signs, cues)
      if rule == "checked" and not has_peers and solution.steps:
        is_sound = suspects.first_refuted(solution) is None
        confidence = is_sound * (1 - suspects.chance_of_a_flaw(signs))
    else:
      support = found.support
      first = _first_suspect(solution, support if has_peers else None)
    confidence *= kinds[n] is not None
    readings.append(
      Reading(answers[n], kinds[n], solution.steps, found, signs, confidence, support, first)
    )
    if kinds[n] is not None:
      votes[kinds[n]] += vote
  if rule == "checked":
    standing = {k for k, x in zip(kinds, solutions, strict=True) if k in votes and _stands(x, k)}
    votes.update({kind: 0.0 for kind in votes if standing and kind not in standing})
  return Analysis(domain, readings, dict(votes))


def _stands(solution: Solution, kind: Hashable) -> bool:
  """Returns False if the answer is the result of a refuted step, or follows from one."""
  fallen: set[int] = set()
  for number, step in enumerate(solution.steps):
    if not fallen.isdisjoint(step.parents) or any(x in REFUTED for x in step.faults):
      fallen.add(number)
  value = label(abs(kind)) if isinstance(kind, Fraction) else None
  results = [n for n, step in enumerate(solution.steps) if value and step.value == value]
  stated = [n for n, step in enumerate(solution.steps) if step.statement is not None]
  return fallen.isdisjoint((results or stated[-1:] * (value is None))[-1:])


def _is_odd_one_out(kind: Hashable | None, kinds: Sequence[Hashable | None]) -> bool:
  """Returns whether an answer is a fraction or negative, where most answers are whole numbers."""
  whole = [x for x in kinds if isinstance(x, Fraction) and x.denominator == 1 and x >= 0]
  return isinstance(kind, Fraction) and kind not in whole and 2 * len(whole) > len(kinds)


def _first_suspect(solution: Solution, support: Sequence[float] | None) -> int | None:
  """Returns the first step that is refuted, or else the first that is doubted or unsupported."""
  if (refuted := suspects.first_refuted(solution)) is not None:
    return refuted
  doubted = [n for n, step in enumerate(solution.steps) if step.faults]
  unsupported = [n for n, share in enumerate(support or ()) if share < _SUPPORTED]
  return next(iter(doubted + unsupported), None)


def _number_paragraphs(text: str, steps: Sequence[Step]) -> None:
  starts = [start for start, _ in passages(text)] if steps else []
  for step in steps:
    step.paragraph = bisect.bisect_right(starts, step.start) - 1


def _domain(question: str, texts: Sequence[str], answers: Sequence[str | None]) -> Domain:
  if re.search(r"(?i)(?:^|[.:,] |\n)\W{0,3}(?:prove|show that)\b", question):
    return "proof"
  numbers = sum(_value(answer) is not None for answer in answers)
  if 2 * sum(map(cites_premises, texts)) > len(texts) > 2 * numbers:
    return "premises"
  # A story that is solved with an unknown is still about its numbers.
  is_story = (2 * numbers > len(texts) or not any(answers)) and not symbolic.has_algebra(question)
  derivations = 0 if is_story else sum("=" in x and symbolic.has_algebra(x) for x in texts)
  return "symbolic" if 2 * derivations > len(texts) else "numerical"


def _read(domain: Domain, question: str, text: str, answer: str | None) -> Solution:
  if domain == "numerical":
    return read_arithmetic(question, text, _value(answer))
  return read_premises(text) if domain == "premises" else symbolic.read_derivation(question, text)


def _value(answer: str | None) -> Any:
  if answer is None or _DATE.search(answer[:100]):
    return None
  value = as_number(answer)
  return rational(normalise(answer)) if value is None else value


def _kinds(answers: Sequence[str | None], domain: Domain) -> list[Hashable | None]:
  """Groups equivalent answers. Each joins the first class whose first answer it equals."""
  founders: dict[Hashable, str] = {}
  kinds: list[Hashable | None] = []
  for answer in answers:
    kind: Hashable | None = _value(answer)
    if answer and kind is None:
      is_date = _DATE.fullmatch(answer)
      kind = re.sub(r"(?<!\d)0+", "", answer) if is_date else answer_key(answer)
      if domain == "symbolic" and kind not in founders:
        kind = _equivalent(answer, founders) or kind
      founders.setdefault(kind, answer)
    kinds.append(kind)
  return kinds


def _equivalent(answer: str, founders: dict[Hashable, str]) -> Hashable | None:
  for kind, founder in list(founders.items())[:_MOST_COMPARED]:
    if (grade := compare(answer, founder)) or grade.status == "timeout":
      return kind if grade else None
  return None
