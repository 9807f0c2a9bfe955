"""Decide whether an answer is right, without seeing the image."""

import dataclasses
import re
from fractions import Fraction

from rl4reason.data.example import Example
from rl4reason.rewards.extraction import after_thought, extract_answer
from rl4reason.rewards.maths.notation import normalise, rational
from rl4reason.rewards.numbers import as_number, numbers_in
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.runtime.defaults import auto
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, NonNegative
from rl4reason.sampling.connection import ServerConfig
from rl4reason.sampling.generator import case_as_json
from rl4reason.sampling.server import ServerGenerator

_LABELS = (  # In the order of trust.
  re.compile(
    r"(?i:answer|choose|select|pick)(?i: is| would be| must be)?:?(?i: option| choice)?"
    r"[\s(*]*([A-J])(?![\w']| (?!is|because|since|as|and)[a-z])"
  ),
  re.compile(r"\b([A-J])[)*]* (?:is|would be) (?:the )?(?:correct|right|best|answer)"),
  re.compile(r"^[\s(*]*([A-J])(?![\w']| (?!because|since)[a-z])"),
  re.compile(r"(?:(?i:option|choice) \(?|\()([A-J])(?![\w'])(?!\)? is (?:not|wrong|incorrect))"),
)
_MARKERS = ("boxed", "<answer>", "Final Answer:", "Final answer:", "Answer:")
_STATED = re.compile(r"(?i)\banswer (?:is|would be|must be):?")
_DENIED = re.compile(r"(?i)\b(?:not|rather than|instead of) [-\d.,/]+")
_RESULT = re.compile(r"(?i)=|\b(?:so|thus|therefore|hence|total of|makes|equals|gives|leaves)\b")
_TRIES = 3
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
  """Returns whether an answer has the right option, number, yes or no, or the reference's words.

  A final answer that is boxed, tagged or announced counts alone, whatever else the text says.
  """
  marked = next(filter(None, (extract_answer(answer, form) for form in _MARKERS)), None)
  answer = re.sub(r"\\(?:text|math)\w*|[{}]", "", marked) if marked else after_thought(answer)
  if gold := (example.options or example.extra.get("is_choice")) and _label(
    example.answer, example
  ):
    return _label(answer, example) == gold
  if (value := as_number(example.answer)) is not None:
    return _is_number(marked or answer, value)
  words, wanted = _words(_STATED.split(answer)[-1]), _words(example.answer)
  if pair := next((x for x in _OPPOSITES if x.intersection(wanted[:1])), None):
    return [word for word in words if word in pair][:1] == wanted[:1]
  return bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(words)} "


def _is_number(answer: str, value: Fraction) -> bool:
  """Takes the number that is called the answer, or else the last result, or else the first."""
  text = _DENIED.sub("", re.sub(r"[A-Za-z]+", lambda x: _as_digits(x[0]), answer))
  if (whole := rational(normalise(text[:100]))) is not None:  # Such as a LaTeX fraction.
    return whole == value
  parts = _STATED.split(text) if _STATED.search(text) else _RESULT.split(text)
  return next((found[0] for x in parts[::-1] if (found := numbers_in(x))), None) == value


@dataclasses.dataclass(slots=True)
class ServedJudge:
  """A served model that judges by the paper's scheme, in our words.

  A reply that is cut off is asked for again with more tokens. One that has no verdict stops the
  judging, since to count it as wrong would bias the metric.
  """

  model: str
  server: ServerConfig
  max_tokens: Count = 2048
  temperature: NonNegative = auto(0.0)

  def __post_init__(self) -> None:
    self.server.base_url()  # A URL with a password is refused before a config.json can hold it.

  def __call__(self, example: Example, answer: str) -> Grade:
    if not answer.strip():
      return Grade(0)
    is_rated = example.subject == "perception" and not example.extra.get("is_choice")
    case = {"question": example.question, "reference": example.answer, "answer": answer}
    prompt = PromptConfig(system=_HALLUCINATION if is_rated else _IS_CORRECT)
    pattern = r'"hallucination_score"\W+([0-5])\b' if is_rated else r'"is_correct"\W+(true|false)'
    for attempt in range(_TRIES):
      sampling = SamplingConfig(self.max_tokens * 4**attempt, self.temperature)
      generator = ServerGenerator(self.server, self.model, prompt, sampling)
      (replies,) = generator.generate([Example(case_as_json(case), "")], 1, attempt)
      is_whole = replies and replies[0].finish != "length"
      if is_whole and (verdicts := re.findall(pattern, after_thought(replies[0].text).lower())):
        return Grade(verdicts[-1] in ("true", "3", "4", "5"))
    raise UserError(
      f"The judge gave no verdict in {_TRIES} tries on the answer {answer!r:.80}. Raise "
      "--judge-max-tokens, or choose another judge. The model's answers are stored."
    )


def _label(text: str, example: Example) -> str | None:
  """Returns the option that a text chooses, by its letter or else by its words."""
  for pattern in _LABELS:
    if labels := pattern.findall(text.strip()):
      return labels[-1]
  options = {name: _words(x) for name, x in (example.options or {}).items() if _words(x)}
  if same := [name for name, x in options.items() if x == _words(text)]:
    return same[0]
  ending = f" {' '.join(_words(_STATED.split(text)[-1].rpartition('=')[2]))} "
  named = [name for name, x in options.items() if f" {' '.join(x)} " in ending]
  return named[0] if len(named) == 1 and not {"no", "not"} & set(ending.split()) else None


def _words(text: str) -> list[str]:
  return re.findall(r"\w+", text.casefold())


def _as_digits(word: str) -> str:
  return str(_COUNTS.index(word.lower())) if word.lower() in _COUNTS else word
