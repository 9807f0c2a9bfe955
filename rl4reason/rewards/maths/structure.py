"""Parses a normalised answer down to its scalars, which stay text."""

import dataclasses
import itertools
import re

from rl4reason.rewards.maths.notation import trim

MAX_DEPTH = 32
_MOST_SIGNS = 4


class Unreadable(ValueError):
  """The text is no mathematics that we can read, or is past a limit."""


@dataclasses.dataclass(frozen=True)
class Node:
  """A part of a parsed answer, whose `kind` says what `items` and `marks` hold.

  scalar    nothing
  list      items in any order; marks are the words between them ("", "or", "and")
  set       its members
  tuple     items in order; marks are its two brackets, if written. It may also be an interval
  matrix    rows, each a tuple
  relation  its sides; marks are the signs between them
  ratio     its terms
  sets      sets; marks are the operations between them
  either    readings, any of which will do
  """

  kind: str
  text: str
  items: tuple["Node", ...] = ()
  marks: tuple[str, ...] = ()


_OPEN = r"\\begin\{\w+\}|\\langle|\\\{|[(\[{]"
_CLOSE = r"\\end\{\w+\}|\\rangle|\\\}|[)\]}]"
_SEPARATOR = r"(?:[,;][ ~]?)?(?<![a-zA-Z\\])(?:or|and)(?![a-zA-Z])|[,;]"
_RELATION = r"\\(?:le|ge|ne|in)(?![a-zA-Z])|[=<>]"
_MATRIX = re.compile(
  r"([^&]*?)[(\[]? ?\\begin\{([pbB]?matrix|smallmatrix|array)\}"
  r"(?:\{[lcr| ]+\})?(.*)\\end\{\2\} ?[)\]]?"
)
_BETWEEN_MATRICES = re.compile(r"(\\end\{\w*matrix\} ?)(?=[-+])")
_PART_LABEL = re.compile(r"(?:^|(?<=[ ~,;.]))(?:\(~?(\w{1,4})~?\)|(\w{1,4})(?:\)|[.:](?=[ ~])))")
_NUMBERINGS = ([*"123456789", "10"], [*"abcdefghij"], ["i", "ii", "iii", "iv", "v", "vi"])
# C_n^k and ^nC_k, and the same with A or P for ordered choices.
_CHOICES = [
  re.compile(rf"(?<![a-zA-Z\\])(?P<kind>[CAP])~?{x}")
  for x in (
    r"_(?:\{(?P<n>[^{}]+)\}|(?P<n1>\w))\^(?:\{(?P<k>[^{}]+)\}|(?P<k1>\w))",
    r"\^(?:\{(?P<k>[^{}]+)\}|(?P<k1>\w))_(?:\{(?P<n>[^{}]+)\}|(?P<n1>\w))",
  )
]
_CHOICES.append(
  re.compile(
    r"(?:^|\{\})[_^](?:\{(?P<n>[^{}]+)\}|(?P<n1>\w))[ ~]?(?P<kind>[CAP])~?"
    r"_(?:\{(?P<k>[^{}]+)\}|(?P<k1>\w))"
  )
)
_ASSIGNMENTS = re.compile(r"(?: ?[a-zA-Z] ?=[^,;=]+,)+ ?[a-zA-Z] ?=[^,;=]+")
_CHOICE = re.compile(r"(?:\(~?([A-J])~?\)|([A-J])[).:])[ ~:]*+(?![-+*/^]\s)(.+)")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)")
_NOTHING = re.compile(r"(?i)\\emptyset|none|(?:the )?empty set|no (?:real )?(?:solution|root)s?")
_EVERYTHING = re.compile(r"(?i)\\mathbb ?\{?R\}?|all reals?(?: numbers)?(?: ?~?[a-z])?")
_LEAD_IN = re.compile(
  r"(?i)^(?:(?:the )?(?:final )?(?:answer|solution|result)s?(?: is| are)?|option|choice"
  r"|an?(?= [a-z]{4})|the)[ ~:]+"
)


def parse(text: str) -> Node:
  r"""Parses an answer into a tree, with an "either" node at its root if it is ambiguous.

  A comma between digits may separate items or thousands, \log may be natural or decimal, and C_n^k
  may be a binomial coefficient or a power.
  """
  text = _LEAD_IN.sub("", text)
  text = re.sub(
    r"^[A-Z](?= ?\([^()]*,[^()]*\)$)|(?<=\))\^\{?~?(?:T|\\top)~?\}?$", "", text
  )  # P(3, 4)
  merged = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
  if re.fullmatch(r"[(\[][^,()]*[)\]]", merged):  # (2,500) is a pair.
    merged = text
  texts = [merged] if re.search(r"\d,0\d\d", text) and merged != text else [merged, text]
  texts += [re.sub(r"\\log(?! ?_)", r"\\ln", reading) for reading in texts]
  texts += list(map(_with_binomials, texts))
  readings = tuple(_parse(reading, 0) for reading in dict.fromkeys(texts))
  return Node("either", text, readings) if len(readings) > 1 else readings[0]


def _with_binomials(text: str) -> str:
  def binomial(found: re.Match[str]) -> str:
    n, k = found["n"] or found["n1"], found["k"] or found["k1"]
    if n.isdecimal() and k.isdecimal() and (len(n), n) < (len(k), k):
      return found[0]
    return rf"\binom{{{n}}}{{{k}}}" if found["kind"] == "C" else rf"(\binom{{{n}}}{{{k}}}*({k})!)"

  for pattern in _CHOICES:
    text = pattern.sub(binomial, text)
  return text


def _numbered_parts(text: str) -> list[str] | None:
  """Returns the parts of an answer such as "(a) 5 (b) 7", in the order of their labels."""
  labels = list(_PART_LABEL.finditer(text))
  for numbering in _NUMBERINGS if labels and labels[0].start() == 0 else ():
    own = [x for x in labels if (x[1] or x[2]).lower() in numbering]
    own = [x for x in own if _is_outside_brackets(text, x.start())]
    places = [numbering.index((x[1] or x[2]).lower()) for x in own]
    if len(own) < 2 or own[0].start() or sorted(places) != list(range(len(own))):
      continue
    ends = [x.start() for x in own[1:]] + [len(text)]
    parts = [text[x.end() : end].strip(" ~,;:") for x, end in zip(own, ends, strict=True)]
    parts = [re.sub(r"[ ~,]+and$", "", part) for part in parts]
    if all(part and not re.search(r"^[*/^=]|[-+*/^=]$|\bor$", part) for part in parts):
      return [part for _, part in sorted(zip(places, parts, strict=True))]
  return None


def _is_outside_brackets(text: str, place: int) -> bool:
  depth = 0
  for bracket in re.findall(r"[][(){}]", text[:place]):
    depth = max(0, depth + (1 if bracket in "[({" else -1))
  return depth == 0


def split(text: str, separator: str) -> tuple[list[str], list[str]]:
  """Splits `text` at separators outside all brackets, and returns the parts and the separators."""
  parts, marks, depth, at = [], [], 0, 0
  for token in re.finditer(rf"({_OPEN})|({_CLOSE})|({separator})|\\.", text):
    depth += bool(token[1]) - bool(token[2])
    if token[3] and depth == 0:
      parts.append(text[at : token.start()])
      marks.append(token[3].strip(",; ~"))
      at = token.end()
  return [*parts, text[at:]], marks


def closing(text: str, start: int) -> re.Match[str] | None:
  """Finds the bracket that closes the one at `start`."""
  depth = 0
  for token in re.compile(rf"({_OPEN})|({_CLOSE})|\\.").finditer(text, start):
    depth += bool(token[1]) - bool(token[2])
    if depth == 0:
      return token
  return None


def _enclosed(text: str) -> tuple[str, str, str] | None:
  """Returns (opening bracket, contents, closing bracket) if one pair encloses all of `text`."""
  opening = re.match(_OPEN, text)
  if opening and (end := closing(text, 0)) and end.end() == len(text):
    return opening[0], text[opening.end() : end.start()], end[0]
  return None


def _parse(text: str, depth: int) -> Node:
  if depth > MAX_DEPTH:
    raise Unreadable(f"nested more than {MAX_DEPTH} deep")
  text = trim(text)
  enclosed = _enclosed(text)
  while enclosed and enclosed[0] + enclosed[2] in ("{}", "()", "[]") and _only_groups(*enclosed):
    enclosed = _enclosed(text := trim(enclosed[1]))

  def node(kind: str, parts: list[str], marks: list[str]) -> Node:
    items = [_parse(part, depth + 1) for part in parts]
    if kind in ("list", "set"):  # A plus-or-minus gives several items.
      items = [x for item in items for x in (item.items if item.kind == "list" else [item])]
    return Node(kind, text, tuple(items), tuple(marks))

  if _NOTHING.fullmatch(text):
    return Node("set", text)
  if _EVERYTHING.fullmatch(text):
    return node("sets", [r"(-\infty,\infty)"], [])
  if numbered := _numbered_parts(text):
    return node("tuple", numbered, [])
  if choice := _CHOICE.fullmatch(text):  # "(B) 12" is both B and 12, unless it goes on to "(C)".
    hedged = re.search(r"(?<![\w\\])(?:\(~?[A-J]~?\)|[A-J]\)|(?:or|and|,)[ ~]?[A-J]$)", choice[3])
    if not hedged:
      return node("either", [choice[1] or choice[2], choice[3]], [])
  solutions = split(text, ";")[0]
  if solutions[1:] and all(_ASSIGNMENTS.fullmatch(part) for part in solutions):
    return Node("list", text, tuple(_parse(x, depth + 1) for x in solutions), ("or",))
  if len((found := split(text, _SEPARATOR))[0]) > 1:
    return node("list", [part for part in found[0] if trim(part)], found[1])
  if enclosed and enclosed[0] in (r"\{", "{"):
    return _parse_set(text, enclosed[1], depth)
  if len((found := split(text, r"\\approx"))[0]) > 1:
    exact, rounded = trim(found[0][0]), found[0][1]
    named = re.fullmatch(r"[a-zA-Z]|\\(?!pi)[a-z]+", exact)
    return _parse(f"{exact}={rounded}" if named else exact or rounded, depth + 1)
  if re.search(r"\\(?:pm|mp)(?![a-z])", text) and not re.search(r"\\\{|\\cup", text):
    return node("list", _with_each_sign(text), [])
  for kind, separator in (
    ("relation", _RELATION),
    ("sets", r"\\(?:cup|cap|setminus)|(?<=[)\]] )U"),
  ):
    if len((found := split(text, separator))[0]) > 1:
      return node(kind, *found)
  if len((found := split(text, r"-(?= ?\\\{)"))[0]) > 1:
    return node("sets", found[0], [r"\setminus"] * len(found[1]))
  if cells := _matrix_cells(text):
    return Node("matrix", text, tuple(node("tuple", row, []) for row in cells))
  if enclosed and not enclosed[0].startswith(r"\begin"):
    parts = split(enclosed[1], "[,;]")[0]
    return (
      node("tuple", parts, [enclosed[0], enclosed[2]]) if parts[1:] else _parse(parts[0], depth + 1)
    )
  if len((found := split(text, ":"))[0]) > 1:
    return node("ratio", *found)
  return Node("scalar", text)


def _only_groups(opening: str, inside: str, closing: str) -> bool:
  """Returns whether a pair of brackets makes no tuple or set, as in (x + 1) or [x=1, y=2]."""
  return not re.search("[,;]", inside) or (opening == "[" and bool(_ASSIGNMENTS.fullmatch(inside)))


def _matrix_cells(text: str) -> list[list[str]] | None:
  """Returns the entries, by row, of a matrix or of a sum of matrices with scalar factors."""
  terms = []
  for term in _BETWEEN_MATRICES.sub("\\1\0", text).split("\0") if r"\begin" in text else ():
    if not (matrix := _MATRIX.fullmatch(term.lstrip(" +"))) or r"\begin" in matrix[3]:
      return None
    factor = {"": "", "-": "-"}.get(trim(matrix[1]), f"({matrix[1].rstrip(' *')})*")
    rows = [split(row, "&")[0] for row in split(matrix[3], r"\\\\")[0] if trim(row)]
    terms.append([[f"{factor}({cell})" for cell in row] for row in rows])
  if len({tuple(map(len, term)) for term in terms}) != 1:
    return None
  by_row = zip(*terms, strict=True)
  return [["+".join(cells) for cells in zip(*rows, strict=True)] for rows in by_row]


def _parse_set(text: str, inside: str, depth: int) -> Node:
  """Parses a set that lists its members, or that states a condition such as {x | x > 2}."""
  if builder := re.fullmatch(r"[ ~]?[a-z][ ~]?(?:\\in[ ~]?\\mathbb ?\{R\}[ ~]?)?[|:](.+)", inside):
    return Node("sets", text, (_parse(builder[1], depth + 1),))
  members = _parse(inside, depth + 1) if trim(inside) else Node("list", "")
  if members.kind != "list" and text.startswith("{"):
    return members
  return Node("set", text, members.items if members.kind == "list" else (members,))


def _with_each_sign(text: str) -> list[str]:
  """Signs vary freely, unless a minus-or-plus ties them together."""
  pieces = re.split(r"\\(pm|mp)(?![a-z])", text)
  count = len(pieces) // 2
  if count > _MOST_SIGNS:
    raise Unreadable(f"more than {_MOST_SIGNS} plus-or-minus signs")
  tied = [["+-"[(name == "mp") != flip] for name in pieces[1::2]] for flip in (False, True)]
  choices = tied if "mp" in pieces[1::2] else map(list, itertools.product("+-", repeat=count))
  return [
    "".join(piece + sign for piece, sign in zip(pieces[::2], [*signs, ""], strict=True))
    for signs in choices
  ]
