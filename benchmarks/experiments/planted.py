"""Synthetic derivations and proofs with a planted error: is the first bad step found?"""

import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
from absl import app

from benchmarks.record import record
from rl4reason.consistency.analysis import Consistency

_CASES, _PEERS, _PEER_ERRORS = 60, 4, 0.25
_LEADS = ("So", "Thus", "Hence", "It follows that", "We get", "This gives", "Therefore")


class Written(NamedTuple):
  question: str
  lines: list[str]
  bad: int | None  # The first wrong line. Those after it go on from it correctly.


# From the problem's numbers, the writer's own choices, and whether to err.
Writer = Callable[[random.Random, random.Random, bool], Written]


def _slip(rng: random.Random, place: int, bad: int | None) -> int:
  return rng.choice([-3, -2, -1, 1, 2, 3]) * (place == bad)


def _expansion(problem: random.Random, rng: random.Random, errs: bool) -> Written:
  """Multiplies out one product after another, in any order, then collects the terms."""
  x, y = sympy.symbols("x y")

  def factor() -> Any:
    return problem.randint(1, 4) * x + problem.choice([-5, -2, 3, 7]) * problem.choice([1, y])

  terms = [sympy.Mul(factor(), factor(), evaluate=False) for _ in range(3)]
  shown = [f"({sympy.latex(a)})({sympy.latex(b)})" for a, b in (term.args for term in terms)]
  question, bad = f"Expand and simplify ${' + '.join(shown)}$.", rng.randrange(4) if errs else None
  forms = []
  for place, n in enumerate(rng.sample(range(3), 3)):
    terms[n] = sympy.expand(terms[n]) + _slip(rng, place, bad) * rng.choice([1, x, x**2])
    shown[n] = f"\\left({sympy.latex(terms[n])}\\right)"
    forms.append(" + ".join(shown))
  forms.append(f"\\boxed{{{sympy.latex(sum(terms) + _slip(rng, 3, bad) * x)}}}")
  style = rng.choice(["$= {}$", "Next, \\[ = {} \\]", "$$P = {}$$"])
  return Written(question, list(map(style.format, forms)), bad)


def _equation(problem: random.Random, rng: random.Random, errs: bool) -> Written:
  a, b, c, d = (
    problem.randint(5, 9),
    problem.randint(4, 9),
    problem.randint(2, 4),
    problem.randint(61, 99),
  )
  question, bad = f"Solve ${a}(x + {b}) = {c}x + {d}$.", rng.randrange(4) if errs else None
  constant = a * b + _slip(rng, 0, bad)
  forms = [f"{a}x + {constant} = {c}x + {d}"]
  if rng.random() < 0.5:
    constant += _slip(rng, 1, bad)
    forms.append(f"{a - c}x + {constant} = {d}")
  else:
    constant -= _slip(rng, 1, bad)
    forms.append(f"{a}x = {c}x + ({d - constant})")
  right = d - constant + _slip(rng, 2, bad)
  root = sympy.latex(sympy.Rational(right + _slip(rng, 3, bad), a - c))
  forms += [f"{a - c}x = {right}", f"x = \\boxed{{{root}}}"]
  return Written(question, [f"{rng.choice(_LEADS)} ${form}$." for form in forms], bad)


def _remainder(problem: random.Random, rng: random.Random, errs: bool) -> Written:
  """The error is in a formula. A writer names the variables, and may skip a step."""
  m = problem.randint(5, 12)
  r, (k, q) = problem.randint(2, m - 1), rng.sample("abkqst", 2)
  question = f"Prove that if $n$ leaves {r} on division by {m}, then $n^2$ leaves {r * r % m}."
  bad = rng.randrange(4) if errs else None
  r += _slip(rng, 0, bad) % m
  middle = 2 * r + _slip(rng, 1, bad)
  whole, rest = divmod(r * r + _slip(rng, 2, bad), m)
  inner = f"{m}{k}^2 + {middle}{k} + {whole}"
  lines = [
    rng.choice(["Write ${}$ for some integer ${}$.", "We have ${}$, where ${}$ is whole."]).format(
      f"n = {m}{k} + {r}", k
    ),
    f"{rng.choice(_LEADS)} $n^2 = ({m}{k} + {r})^2 = {m * m}{k}^2 + {m * middle}{k} + {r * r}$.",
    f"{rng.choice(_LEADS)} $n^2 = {m}({inner}) + {rest}$.",
    f"{rng.choice(_LEADS)} $n^2$ leaves the remainder {rest + _slip(rng, 3, bad) % m}.",
  ]
  if rng.random() < 0.3:  # A true step that most others leave out.
    lines.insert(3, f"Here ${q} = {inner}$ is an integer.")
    bad = 4 if bad == 3 else bad
  return Written(question, lines, bad)


def _classes(problem: random.Random, rng: random.Random, errs: bool) -> Written:
  """The error is in words: a step names the wrong class, or is negated."""
  kinds = problem.sample("square rhombus kite polygon figure shape tile region cell".split(), 7)  # noqa: SIM905
  rules = " ".join(f"Every {x} is a {y}." for x, y in itertools.pairwise(kinds[:6]))
  bad = rng.randrange(5) if errs else None
  lines, name = [], rng.choice("PQRT")
  for place, kind in enumerate(kinds[1:6]):
    claim = rng.choice([f"a {kinds[6]}", f"not a {kind}"]) if place == bad else f"a {kind}"
    lines.append(f"{rng.choice(_LEADS)} ${name}$ {rng.choice(['is', 'is', 'must be'])} {claim}.")
  return Written(f"{rules} Prove that any {kinds[0]} is a {kinds[5]}.", lines, bad)


WRITERS: dict[str, Writer] = {
  "expansions": _expansion,
  "equations": _equation,
  "remainder_proofs": _remainder,
  "proofs_in_words": _classes,
}


def first_suspect_line(writer: Writer, case: int, errs: bool) -> tuple[int | None, int | None]:
  """The line that is named and the one that is bad, for a solution among peers that may err too."""
  rng = random.Random(f"{case} {errs}")
  erring = [errs, *(rng.random() < _PEER_ERRORS for _ in range(_PEERS))]
  written = [writer(random.Random(case), rng, x) for x in erring]
  texts = ["\n".join(x.lines) for x in written]
  reading = Consistency().analyse(written[0].question, texts).readings[0]
  step = reading.first_suspect
  return None if step is None else texts[0].count("\n", 0, reading.steps[step].start), written[
    0
  ].bad


def main(_: list[str]) -> None:
  figures = {}
  for name, writer in WRITERS.items():
    cases = range(1000, 1000 + _CASES)  # The rules were worked out on cases from 0.
    planted, clean = (
      [first_suspect_line(writer, n, errs) for n in cases] for errs in (True, False)
    )
    figures[name] = {
      "cases": _CASES,
      "first_bad_step_found": sum(named == bad for named, bad in planted),
      "sound_solutions_with_a_suspect_step": sum(named is not None for named, _ in clean),
    }
  record("planted", "make bench-consistency", {"data": "synthetic", **figures})


if __name__ == "__main__":
  app.run(main)
