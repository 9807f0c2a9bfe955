"""Rewrites an answer into one notation. Every step takes time in proportion to the length."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

from rl4reason.rewards.numbers import calculate

GAP = "~"  # Stands for explicit spacing and for the edges of \text{}: both set words apart.

_NAMED_SIGNS = dict(
  pair.split(":")
  for line in (
    "sqrt:√ infty:∞ pm:± mp:∓ approx:≈ in:∈ le:≤⩽ ge:≥⩾ ne:≠ angle:∠ cup:\u222a cap:∩ emptyset:∅",
    "setminus:\u2216 lfloor:⌊ rfloor:⌋ lceil:⌈ rceil:⌉ langle:⟨ rangle:⟩",
  )
  for pair in line.split()
)
_SYMBOLS = {
  **dict.fromkeys("\u2212\u2013\u2014\u2010\u2011", "-"),
  **dict.fromkeys("\u00d7\u00b7\u22c5\u2217\u2219", "*"),
  **dict.fromkeys("\u00f7\u2044\u2215", "/"),
  **dict.fromkeys("\u00a0\u2009\u202f", GAP),
  **dict.fromkeys("\u200b\ufeff\u20ac\u00a3\u00a5\u20b9", ""),
  "¢": " cents",
  "\u00ba": "°",
  "\u2236": ":",
  "\u2032": "'",
  "\u2026": "...",
  "\u2103": "°C",
  "\u2109": "°F",
  "\u221b": r"\sqrt[3]",
  "\u221c": r"\sqrt[4]",
  "\u211d": r"\mathbb{R}",
  "\u2124": r"\mathbb{Z}",
  "\u2115": r"\mathbb{N}",
  "\u211a": r"\mathbb{Q}",
  **{sign: f"\\{name} " for name, signs in _NAMED_SIGNS.items() for sign in signs},
}
_TRANSLATION = str.maketrans(_SYMBOLS)
_COMMANDS = {
  **dict.fromkeys(("left", "right", "middle", "displaystyle", "textstyle", "limits", "!", "$"), ""),
  **{size + side: "" for size in ("big", "Big", "bigg", "Bigg") for side in ("", "l", "r")},
  **dict.fromkeys(("(", ")", "[", "]", "bf", "it", "textdollar", "pounds", "euro"), ""),
  **dict.fromkeys(("tiny", "small", "normalsize", "large", "Large", "LARGE", "huge", "Huge"), ""),
  "lg": r"\log_{10}",
  **dict.fromkeys((",", ";", ":", " ", "\n", "quad", "qquad", "rm"), GAP),
  **dict.fromkeys(("dfrac", "tfrac", "cfrac", "nicefrac", "sfrac"), r"\frac"),
  **dict.fromkeys(("dbinom", "tbinom"), r"\binom"),
  **dict.fromkeys(("times", "cdot", "ast"), "*"),
  **dict.fromkeys(("leq", "leqslant", "leqq"), r"\le"),
  **dict.fromkeys(("geq", "geqslant", "geqq"), r"\ge"),
  **dict.fromkeys(("ldots", "dots", "cdots"), "..."),
  **dict.fromkeys(("vert", "lvert", "rvert", "mid"), "|"),
  **dict.fromkeys(("degree", "textdegree"), "°"),
  **dict.fromkeys(("backslash", "smallsetminus"), r"\setminus"),
  "neq": r"\ne",
  "lt": "<",
  "gt": ">",
  "div": "/",
  "%": "%",
  "colon": ":",
  "imath": " i",
  "lbrace": r"\{",
  "rbrace": r"\}",
  "lbrack": "[",
  "rbrack": "]",
  "varnothing": r"\emptyset",
  "lor": " or ",
  "vee": " or ",
  "land": " and ",
  "wedge": " and ",
  "bigcup": r"\cup",
}
_WRAPPER = re.compile(
  r"\\(?:(text(?:bf|it|rm|normal|sf|tt|up)?|mathrm|mbox|operatorname)"
  r"|math(?:bf|it|sf|tt)|boldsymbol|bm|underline|emph|boxed|fbox) ?\{"
)
_FUNCTIONS = "sqrt|(?:arc)?(?:sin|cos|tan|sec|csc|cot)h?|ln|log|exp|pi|infty"

_Replacement = str | Callable[[re.Match[str]], str]


def _rules(*rules: tuple[str, _Replacement]) -> Callable[[str], str]:
  compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules]

  def apply(text: str) -> str:
    for pattern, replacement in compiled:
      text = pattern.sub(replacement, text)
    return text

  return apply


def _greek(match: re.Match[str]) -> str:
  name = unicodedata.name(match[0], "unassigned").split()[-1].lower().replace("lamda", "lambda")
  return f"\\{name.title() if match[0].isupper() else name} "


def _vulgar_fraction(match: re.Match[str]) -> str:
  top, bottom = unicodedata.normalize("NFKD", match[0]).split("\u2044")
  return rf"\frac{{{top}}}{{{bottom}}}"


def _command(match: re.Match[str]) -> str:
  new = _COMMANDS.get(match[1], match[0])
  return " " if not new and match[1].isalpha() else new


_from_unicode = _rules(
  (r"(?<![\w)}])([³⁴-⁹])√", lambda m: rf"\sqrt[{int(unicodedata.digit(m[1]))}]"),
  ("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}"),
  ("[₀-₉]+", r"_{\g<0>}"),
  ("[¼-¾⅐-⅞]", _vulgar_fraction),
  (r"(?s).+", lambda m: unicodedata.normalize("NFKC", m[0].translate(_TRANSLATION))),
  (r"(?s).+", lambda m: m[0].translate(_TRANSLATION)),
  ("[\u0391-\u03a9\u03b1-\u03c9]", _greek),
)
_from_latex = _rules(
  (r"\s+", " "),
  (r"(?<=\d)(?: ?\{,\} ?|,\\! ?|')(?=\d{3}(?!\d))", ""),
  (r"(?<=\d)\{,\}(?=\d)", "."),
  (
    r"\\(?:left|right)\.|\\hspace\{[^{}]{0,20}\}|\\(?:begin|end)\{(?:align|gather|equation)\w*\*?\}",
    "",
  ),
  (r"\\(?:text)?color ?\{\w+\}|(?<=\\\\)\[[\d.]+[a-z]+\]", ""),
  (r"\\([a-zA-Z]+|.)", _command),
  (r"\$", ""),
  (r"\{:\}", ":"),
  (r"^\\begin\{cases\}(.*)\\end\{cases\}$", r"\1"),
  (r"^(?!.*\\begin).*\\\\.*", lambda m: m[0].replace("\\\\", ",") if m[0].count("=") > 1 else m[0]),
)
_tidy = _rules(
  (r"\^ ?(?:\{ ?(?:\\circ|°) ?\}|\\circ)|\\circ(?![a-z])", "°"),
  (r"\^ ?\{ ?((?:\\prime ?)+)\}|\^ ?(\\prime)", lambda m: "'" * m[0].count("prime")),
  (r"\b(?:np|numpy|math|sympy)\.|\{\}(?=°)", ""),
  (r"(?i)(?<![a-z\\])(?:infinity|inf|oo)(?![a-z])", r"\\infty "),
  (rf"~?(?<![a-zA-Z\\])({_FUNCTIONS})(?![a-zA-Z])~?", r"\\\1 "),
  (r"(?<=\d)(?:\^\{~?(?:st|nd|rd|th)~?\}|~?(?:st|nd|rd|th))$", ""),
  (r"^(?:Rs\.?|USD|US)[ ~]+(?=\d)", ""),
  (r"(?<=~)\\mu[ ~]*(?=[a-zA-Z]+$)", "micro"),
  (r"(?<=~)(?:[kM]~?)?\\Omega$", "ohms"),
  (r"^\]([^\[\]]*,)", r"(\1"),
  (r"\[$", ")"),
  (r"\*\*", "^"),
  (r"<=", r"\\le "),
  (r">=", r"\\ge "),
  (r"(?<=[a-z ] )!=|(?<=^[a-z])!=|\\not ?=", r"\\ne "),
  (r"\+ ?/ ?-", r"\\pm "),
  (r"&? ?==? ?", "="),
  (r"[ ~]+", lambda m: GAP if GAP in m[0] else " "),
  (r"(?<![\d.])\d{1,3}(?:[ ~]\d{3}(?![\d/]))++", lambda m: re.sub("[ ~]", "", m[0])),
)
_SIMPLE_FRACTION = re.compile(r"(-?) ?\\frac ?\{([-\d. ]+)\} ?\{([-\d. ]+)\}")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


def normalise(text: str) -> str:
  """Rewrites an answer's Unicode, LaTeX and Markdown into the notation that the parser reads."""
  if not text.isascii():
    text = _from_unicode(text)
  text = _from_latex(text.strip().strip("*`"))
  return trim(_tidy(trim(_unwrapped(text))))


def trim(text: str) -> str:
  """Removes surrounding spaces and a final full stop, but keeps a final ellipsis."""
  text = text.strip(" ~")
  return text if text.endswith("...") else text.rstrip(" ~.")


def rational(text: str) -> Fraction | None:
  """Returns the value of a normalised number, fraction or arithmetic on those, or else None."""
  if fraction := _SIMPLE_FRACTION.fullmatch(text):
    return calculate("{}({})/({})".format(*fraction.groups()))
  return calculate(text.replace(",", "") if _GROUPED.fullmatch(text) else text)


def _unwrapped(text: str) -> str:
  """Removes font commands. Upright text is set off by spaces, except for the constants e and i."""
  if not _WRAPPER.search(text):
    return text
  parts, closers, at = [], list[str](), 0
  for token in re.finditer(rf"{_WRAPPER.pattern}|\\.|[{{}}]", text):
    parts.append(text[at : token.start()])
    at = token.end()
    if token[0] == "}":
      parts.append(closers.pop() if closers else "}")
    elif token[0] == "{" or len(token[0]) == 2:
      parts.append(token[0])
      closers += ["}"] * (token[0] == "{")
    else:
      closers.append(GAP if token[1] and not re.match(r" ?[ei] ?\}", text[at : at + 4]) else " ")
      parts.append(closers[-1])
  return "".join(parts) + text[at:]
