"""Where a worked solution first gives its answer away."""

import re

from rl4reason.data.example import Example
from rl4reason.data.values import BOX, MARKER
from rl4reason.rewards.numbers import as_number, places_of

_AS_RESULT = re.compile(r"(?:[=:\u2248]|>>|\b(?:is|are|be|option|choice))[\s$*\\({\[\"']*$", re.I)
_BREAK = re.compile(r"\n|[.!?] ")
_LEAD_IN = 40  # How far before a mention `_AS_RESULT` looks.


def working_length(text: str, marker: str | None = None) -> int:
  """Returns the number of characters before the first box or the last answer marker, or all."""
  # An earlier "####" may be a Markdown heading.
  places = [text.find(BOX), *(text.rfind(x) for x in (MARKER, "<answer>", marker) if x)]
  return min((place for place in places if place >= 0), default=len(text))


def safe_length(text: str, example: Example, marker: str | None = None) -> int:
  """Returns how many characters of a solution can be shown without giving its answer away.

  That ends at the marker, or at the first mention of the answer. If the question holds the same
  value, only a mention as a result (after "=" or "is") or in the last sentence counts. A text with
  neither marker nor mention keeps back its last sentence, or its last word if it has one.
  """
  end = working_length(text, marker)
  working = text[:end].rstrip()
  last, places = max((x.end() for x in _BREAK.finditer(working)), default=0), []
  option = (example.options or {}).get(example.answer)
  # Of "a and b", a hint must pass the first to get anywhere, and keeps back the second.
  own = example.answer.rpartition(" and ")[2]
  for answer in filter(None, {example.answer, own, *example.alternatives, option}):
    given = bool(_mentions(example.question, answer))
    places += [
      place
      for place in _mentions(working, answer)
      if not given or place >= last or _is_result(working, place)
    ]
  if places or end < len(text):
    return min(places, default=end)
  return last or working.rfind(" ") + 1


def _mentions(text: str, answer: str) -> list[int]:
  if (value := as_number(answer)) is not None:
    # An exponent or a subscript is no mention.
    return [i for i in places_of(text, value) if not text[:i].endswith(("^", "^{", "_", "_{"))]
  spaced = r"\s*".join(map(re.escape, "".join(answer.split())))
  flags = re.IGNORECASE if len(answer) > 1 else re.NOFLAG
  return [match.start() for match in re.finditer(rf"(?<!\w){spaced}(?!\w)", text, flags)]


def _is_result(text: str, place: int) -> bool:
  return bool(_AS_RESULT.search(text, max(0, place - _LEAD_IN), place))
