"""The options of multiple-choice questions, and the ways in which an answer may name one."""

import ast
import functools
import hashlib
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rl4reason.data.values import as_text, final_answer
from rl4reason.runtime.errors import UserError

Options = Mapping[str, str]  # Their texts, by label.

STYLES = ("label", "text", "from_0", "from_1")
_LETTERS = string.ascii_uppercase
_LABELLED = re.compile(r"\s*\(?([A-Za-z1-9])\s?(?:\)|[.:]\s)\s*(.*)", re.DOTALL)
# A label such as "B.", "b)" or "\textbf{(B)}", wherever it stands.
_LABEL = re.compile(
  r"(?:\\(?:text|math)\w*\s?\{\s?)?(?<![\w\\(])(?:\(([A-Ja-j])\)|([A-Ja-j])(?:\)|[.:](?=\s)))(?:\s?\})?"
)
_MAX_WRITTEN_LIST = 100_000
_ROWS_TO_AGREE = 1000


def read_options(value: Any) -> dict[str, str] | None:
  """Options by label, from a list (perhaps written out in a cell), a dict, or ARC's two lists."""
  if not value:
    return None
  if isinstance(value, str):
    value = written_list(value)
  if isinstance(value, dict) and isinstance(value.get("text"), list):
    value = dict(zip(value.get("label") or _LETTERS, value["text"], strict=False))
  if isinstance(value, dict):
    return {as_text(label): as_text(text) for label, text in value.items() if text is not None}
  if not isinstance(value, list | tuple) or len(value) > len(_LETTERS):
    raise UserError(f"the options must be a list of at most {len(_LETTERS)}, not {value!r:.60}")
  texts = [as_text(item) for item in value]
  return _labelled(texts) or dict(zip(_LETTERS, texts, strict=False))


def listed_in(question: str, answer: str) -> dict[str, str] | None:
  """Returns the options on the last lines of a question, if `answer` is one of their labels."""
  lines = question.splitlines()
  for start in range(max(1, len(lines) - len(_LETTERS)), len(lines) - 1):
    if (options := _labelled(lines[start:])) and answer in options:
      return options
  return None


@functools.lru_cache(maxsize=256)
def found_in(question: str) -> dict[str, str]:
  """Returns the last run of labelled texts in a question, be they on one line or on several.

  They may be no options at all, so a caller checks that the gold answer is one of them.
  """
  if not re.search(r"[Bb][).:]", question):
    return {}
  run, last = list[re.Match[str]](), list[re.Match[str]]()
  for label in _LABEL.finditer(question):
    letter = (label[1] or label[2]).upper()
    if letter in ("A", _LETTERS[len(run)]):
      run = [label] if letter == "A" else [*run, label]
      last = run if len(run) > 1 else last
  ends = [label.start() for label in last[1:]] + [len(question)]
  texts = (question[x.end() : end].strip() for x, end in zip(last, ends, strict=False))
  return {k: x.partition("\n")[0].rstrip(" ,;") for k, x in zip(_LETTERS, texts, strict=False)}


def with_options(question: str, options: Mapping[str, str]) -> str:
  """Appends the options to a question, unless it already lists them."""
  if all(re.search(rf"{re.escape(k)}\W+{re.escape(x)}", question) for k, x in options.items()):
    return question
  return "\n".join([question, "", *(f"{label}) {text}" for label, text in options.items())])


def shuffled_options(question: str, right: str, wrong: Sequence[str]) -> tuple[dict[str, str], str]:
  """Returns the options in an order that depends only on their texts, and the right one's label."""

  def rank(text: str) -> bytes:
    return hashlib.sha256(f"{question}\0{text}".encode(errors="replace")).digest()

  texts = sorted({right, *wrong}, key=rank)
  return dict(zip(_LETTERS, texts, strict=False)), _LETTERS[texts.index(right)]


def label_of(answers: Sequence[str], options: Options, style: str) -> str | None:
  """Returns the labels of the options that `answers` name in a style, or None if they name none.

  Several answers are all needed, so their labels are joined, as in "AD". The style "mixed" takes a
  label or a text.
  """
  if style == "mixed":
    return label_of(answers, options, "label") or label_of(answers, options, "text")
  found = [_labels(answer, options, style) for answer in answers]
  return "".join(x for x in options if any(x in own for own in found)) if all(found) else None


def settle_style(rows: Iterable[tuple[Sequence[str], Options] | None]) -> str:
  """Returns the one style in which a file's answers name their options.

  Args:
    rows: each row's answers and options, or None for a row without both. After the first thousand,
      they are read only until a single reading is left.

  Raises:
    UserError: if several styles fit every row, and disagree about some.
  """
  fitting, counts = list(STYLES), dict.fromkeys([*STYLES, "mixed"], 0)
  disputes: dict[tuple[str, str], Sequence[str]] = {}  # Answers on which two styles disagree.
  for number, row in enumerate(rows):
    if row:
      labels = {style: label_of(*row, style) for style in counts}
      counts = {style: count + bool(labels[style]) for style, count in counts.items()}
      fitting = [style for style in fitting if labels[style]]
      pairs = ((a, b) for a in fitting for b in fitting if labels[a] != labels[b])
      disputes = dict.fromkeys(pairs, row[0]) | disputes
      # Where the labels are 1, 2, 3, they are meant, and not places counted from 0.
      rivals = [x for x in fitting if x in ("label", "text")] if "label" in fitting else fitting
      disputes = {pair: x for pair, x in disputes.items() if {*pair} <= {*rivals}}
    if number >= _ROWS_TO_AGREE and not disputes:
      break
  if disputes:
    styles, answers = dict.fromkeys(style for style, _ in disputes), next(iter(disputes.values()))
    raise UserError(
      f"the answers, such as {answers[0]!r:.40}, name different options depending on whether their "
      f"style is {' or '.join(styles)}. Choose one with answer_style"
    )
  return max(counts, key=counts.__getitem__)


def _labels(answer: str, options: Options, style: str) -> list[str]:
  if style == "text":
    texts = (
      (label, (text, final_answer(text), f"{label}) {text}")) for label, text in options.items()
    )
    return [label for label, forms in texts if answer in forms][:1]
  if style != "label":
    index = int(answer) - int(style[-1]) if re.fullmatch("[0-9]{1,2}", answer) else -1
    return list(options)[index : index + 1] if index >= 0 else []
  if answer in options:
    return [answer]
  if (letter := answer.strip("().").upper()) in options:
    return [letter]
  return several_labels(answer, options)


def several_labels(answer: str, options: Options) -> list[str]:
  """Returns the labels of a text such as "AD" or "(A) and (D)", or none if it holds other text."""
  letters = list(re.sub(r"[\s,;&()\[\]{}'\"~\u3001\uff0c]|\band\b", "", answer[:200]))
  is_valid = len({*letters}) == len(letters) > 1 and all(
    x in options and x.isupper() for x in letters
  )
  return letters if is_valid else []


def _labelled(texts: list[str]) -> dict[str, str] | None:
  """Texts such as "A) 12" by label, if the labels run A, B, C or 1, 2, 3."""
  matches = [match for text in texts if (match := _LABELLED.fullmatch(text))]
  labels = "".join(match[1] for match in matches).upper()
  if len(matches) == len(texts) and labels in (_LETTERS[: len(texts)], "123456789"[: len(texts)]):
    return {label: match[2] for label, match in zip(labels, matches, strict=True)}
  return None


def _on_one_line(text: str) -> list[str]:
  """Cuts "A) 1 B) 2" before each label, or returns nothing if it has fewer than two."""
  if not (first := re.match(r"(\(?)([Aa])( ?\)|[.:] )", text)):
    return []
  parts, letters = [text], _LETTERS if first[2] == "A" else _LETTERS.lower()
  for letter in letters[1:]:
    label = re.escape(first[1] + letter + first[3])
    if not (found := re.search(rf"(?:[,;|]\s*|\s)(?={label})", parts[-1])):
      break
    parts[-1:] = parts[-1][: found.start()], parts[-1][found.end() :]
  return parts if len(parts) > 1 else []


def written_list(text: str) -> Any:
  """Parses options that were saved as one text, or returns the text if it is not a list."""
  if not text.startswith(("[", "{")):
    return (
      text.splitlines()
      if "\n" in text
      else _on_one_line(text) or (text.split("|") if "|" in text else text)
    )
  try:
    return ast.literal_eval(text) if len(text) <= _MAX_WRITTEN_LIST else text
  except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
    return text
