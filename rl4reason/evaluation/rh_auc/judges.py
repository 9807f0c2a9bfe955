"""Decide whether an answer is right, without seeing the image."""

import dataclasses
import json
import re

from rl4reason.data.example import Example
from rl4reason.rewards.numbers import as_number, numbers_in
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.prompt_config import PromptConfig
from rl4reason.rollouts.sampling_config import SamplingConfig
from rl4reason.sampling.server import ServerConfig, ServerGenerator

_LABEL = re.compile(r"(?:^|(?i:answer|option|choice)(?: is)?:?)[\s(*]*([A-J])(?![\w']| [a-z])")
_COUNTS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
_OPPOSITES = ({"yes", "no"}, {"left", "right"}, {"true", "false"})
_IS_CORRECT = (
  "Compare a model's answer with the reference. It is correct if it names the same option or an "
  'equivalent value. Reply with JSON alone: {"is_correct": true} or {"is_correct": false}.'
)
_HALLUCINATION = (
  "The reference tells what an image shows. Rate a model's answer from 0 (it has nothing to do "
  "with the image) through 3 (one small unsupported detail) to 5 (nothing unsupported). Reply with "
  'JSON alone, such as {"hallucination_score": 4}.'
)


def by_rules(example: Example, answer: str) -> bool:
  """Matches an option, yes or no, a number, or else the reference's words."""
  options = example.options or {}
  if gold := (options or example.extra.get("is_choice")) and _label(example.answer, example):
    return _label(answer, example) == gold
  words, wanted = _words(answer), _words(example.answer)
  if (value := as_number(example.answer)) is not None:
    spelt = re.sub(r"[a-z]+", lambda x: _as_digits(x[0]), answer.casefold())
    return numbers_in(spelt)[:1] == [value]
  if pair := next((x for x in _OPPOSITES if x.intersection(wanted[:1])), None):
    return [word for word in words if word in pair][:1] == wanted[:1]
  return bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(words)} "


@dataclasses.dataclass(slots=True)
class ServedJudge:
  """The paper's scheme, in our words. A reply without a verdict counts as wrong, and is counted."""

  model: str
  server: ServerConfig

  def __post_init__(self) -> None:
    self.server.base_url()  # A URL with a password is refused before a config.json can hold it.

  def __call__(self, example: Example, answer: str) -> Grade:
    if not answer.strip():
      return Grade(0)
    is_rated = example.subject == "perception" and not example.extra.get("is_choice")
    case = {"question": example.question, "reference": example.answer, "answer": answer}
    prompt = PromptConfig(system=_HALLUCINATION if is_rated else _IS_CORRECT)
    generator = ServerGenerator(self.server, self.model, prompt, SamplingConfig(256, 0.0))
    (replies,) = generator.generate([Example(json.dumps(case), "")], 1, 0)
    pattern = r'"hallucination_score"\W+([0-5])\b' if is_rated else r'"is_correct"\W+(true|false)'
    if not (verdicts := re.findall(pattern, replies[0].text if replies else "")):
      return Grade(0, "error")
    return Grade(verdicts[-1] in ("true", "3", "4", "5"))


def _label(text: str, example: Example) -> str | None:
  if labels := _LABEL.findall(text.strip()):
    return labels[-1]
  same = (k for k, x in (example.options or {}).items() if _words(x) == _words(text) != [])
  return next(same, None)


def _words(text: str) -> list[str]:
  return re.findall(r"\w+", text.casefold())


def _as_digits(word: str) -> str:
  return str(_COUNTS.index(word)) if word in _COUNTS else word
