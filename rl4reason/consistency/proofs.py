"""Reads proofs, and numbered steps that cite their premises."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from rl4reason.consistency.steps import MAX_STEPS, Solution, Step, in_a_chain, sentences
from rl4reason.consistency.symbolic import Algebra, formulas

_NUMBERING = re.compile(r"^\W*(?:step )?\d+[.):](?: |$)", re.IGNORECASE)
_TOKEN = re.compile(r"\\?[a-zA-Z]+|\d+|[-+=^<>/|]")
_NEGATIONS = {"not", "no", "never", "cannot", r"\neq", r"\nmid"}
_FILLER = re.compile(
  "so|thus|hence|then|therefore|consequently|it|we|follows|that|get|have|obtain|see|which|this|is|"
  "are|be|must|an|the|of|for|some|and|now|next|gives?|means|shows|as|by|let|write|can|with|where|"
  r"such|there|exists?|since|because|qed|proof|\\cdot|\\times|\\left|\\right"
)
_SAME_WORDS = 0.5  # The least Jaccard similarity.

_HEAD = re.compile(r"^[ \t]*#(\d{1,4})\.(?: ?\(by ([^()\n]{1,200})\))?", re.MULTILINE)
_VALUE = re.compile(r"#\d+|Step \d+|(\d\d?/\d\d?/\d{4}|\d+)")


class _Content(NamedTuple):
  exact: tuple[str, ...]  # Numbers, variables, signs and negations, in order.
  words: frozenset[str]

  def matches(self, other: "_Content") -> bool:
    """Returns whether two statements agree. The words around an equation are ignored."""
    shared, either = len(self.words & other.words), len(self.words | other.words)
    return self.exact == other.exact and ("=" in self.exact or shared >= _SAME_WORDS * either)


def read_proofs(question: str, texts: Sequence[str]) -> list[Solution]:
  """Returns each proof's sentences as steps, where matching sentences share a statement."""
  founders: dict[tuple[str, ...], list[_Content]] = {}
  free, solutions = {x for x in _TOKEN.findall(question) if len(x) == 1}, []
  for text in texts:
    names, steps, algebra = {x: x for x in free}, list[Step](), Algebra()
    found = list(itertools.islice(sentences(text), MAX_STEPS + 1))
    for start, sentence in found if len(found) <= MAX_STEPS else ():
      if not any(content := _content(sentence, names)):
        continue
      alike = founders.setdefault(content.exact, [])
      if (founder := next(filter(content.matches, alike), None)) is None:
        alike.append(founder := content)
      step = Step(start, sentence, founder)
      step.faults += ["doubtful_rewrite"] if _has_odd_rewrite(sentence, algebra) else []
      steps.append(step)
    solutions.append(Solution(in_a_chain(steps), {"refuted": any(x.faults for x in steps)}))
  return solutions


def _content(sentence: str, names: dict[str, str]) -> _Content:
  """Variables that the question lacks are named in the order in which the proof brings them in."""
  exact, words = [], set()
  plain = re.sub(r"(?<![$\w(])[aAI] (?=[a-z]{2})(?!is|and|be|or)", "", _NUMBERING.sub("", sentence))
  for token in _TOKEN.findall(plain):
    if len(token) == 1 and token.isalpha():
      exact.append(names.setdefault(token, f"#{len(names)}"))
    elif not token[-1].isalpha() or token.lower() in _NEGATIONS:
      exact.append("not" if token[-1].isalpha() else token)
    elif not _FILLER.fullmatch(token.lower()):
      words.add(token.lower().removesuffix("s"))
  return _Content(tuple(exact), frozenset(words))


def _has_odd_rewrite(sentence: str, algebra: Algebra) -> bool:
  """Returns whether a chain a = b = c breaks after its first sign, which may be an assumption."""
  for _, row in formulas(sentence):
    sides = row.split("=")[1:9]
    for a, b in itertools.pairwise(map(algebra.form, sides) if len(sides) > 1 else ()):
      if a and b and a.variables == b.variables and not a.equals(b):
        return True
  return False


def cites_premises(text: str) -> bool:
  """Returns whether any numbered step of a text cites another."""
  return any(head[2] for head in _HEAD.finditer(text))


def read_premises(text: str) -> Solution:
  """Returns the numbered statements that cite others as steps. The rest are the givens."""
  steps: list[Step] = []
  places: dict[str, int] = {}
  for head, after in itertools.pairwise([*_HEAD.finditer(text), None]):
    assert head
    body = text[head.start() : after.start() if after else None].rstrip()
    if head[2] and (values := list(filter(None, _VALUE.findall(body)))):
      value = "/".join(x.lstrip("0") for x in values[-1].split("/"))
      parents = tuple(
        dict.fromkeys(places[x] for x in re.findall(r"#(\d+)", head[2]) if x in places)
      )
      derivation = hash((value, *sorted(steps[n].derivations[0] for n in parents)))
      inputs, places[head[1]] = tuple(steps[n].statement for n in parents), len(steps)
      steps.append(Step(head.start(), body, value, inputs, parents, (derivation,)))
  return Solution(steps if len(steps) <= MAX_STEPS else [])
