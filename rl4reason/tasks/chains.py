"""Two tasks for a small random model: coded arithmetic, and repeating the last digit.

A guess is right 4% of the time, and one wrong step leaves nothing better than a guess.
"""

import dataclasses
import hashlib
import random
from typing import Literal

from rl4reason.data.example import Example

Split = Literal["warm_up", "train", "dev", "test"]

_MODULUS, _STEPS = 23, 6
# Each is x -> factor * x + offset.
_OPERATIONS = {"+1": (1, 1), "+5": (1, 5), "-3": (1, -3), "*2": (2, 0), "*3": (3, 0), "*5": (5, 0)}
_CODE = dict(zip("abcdef", _OPERATIONS, strict=True))
_KNOWN = dict(zip("uvwxyz", _OPERATIONS, strict=True))
_SIZES = {"warm_up": 16384, "train": 4096, "dev": 256, "test": 256}
_JUMPS = (3, 2, 1)  # How many operations each line of the skipping expert's trace covers.

WORDS = ("\n", *_CODE, *_KNOWN, *_OPERATIONS, *map(str, range(_MODULUS)))


def chains(split: Split) -> list[Example]:
  """Returns problems such as "17 d b ...", which give a starting value and six letters.

  A trace has one line for each letter, such as "d *2 11". In the "warm_up" split, six other letters
  keep their meaning, and a random operation follows each of the task's own letters. That split
  teaches the format and the arithmetic, but not what the task's letters mean.
  """
  rng, examples = random.Random(split), dict[str, Example]()
  code = _KNOWN if split == "warm_up" else _CODE
  while len(examples) < _SIZES[split]:
    values, letters, lines = [rng.randrange(_MODULUS)], rng.choices([*_CODE | code], k=_STEPS), []
    for letter in letters:
      name = code.get(letter) or rng.choice(list(_OPERATIONS))
      factor, offset = _OPERATIONS[name]
      values.append((factor * values[-1] + offset) % _MODULUS)
      lines.append(f"{letter} {name} {values[-1]}")
    question = " ".join([str(values[0]), *letters])
    home = {0: "dev", 1: "test"}.get(hashlib.sha256(question.encode()).digest()[0] % 10, "train")
    if home == {"warm_up": "train"}.get(split, split):
      origin = f"chains:{split}, problem {len(examples) + 1}"
      examples[question] = Example(question, str(values[-1]), "\n".join(lines), origin=origin)
  return list(examples.values())


def skipping_chains(split: Split) -> list[Example]:
  """Returns `chains` with the traces of an expert who does several operations in one line.

  A line such as "d b a 17" names neither the operations nor the values between, which a small model
  needs. In the "warm_up" split, half of the traces open with one or two such lines and go on in
  full, so that the model learns to continue from a hint.
  """
  rng, examples = random.Random(split), []
  for example in chains(split):
    lines = str(example.solution).split("\n")
    jumps = _JUMPS[: rng.choice([0, 0, 1, 2])] if split == "warm_up" else _JUMPS
    for place, size in enumerate(jumps):
      steps = [line.split() for line in lines[place : place + size]]
      lines[place : place + size] = [" ".join([*(step[0] for step in steps), steps[-1][-1]])]
    solution, origin = "\n".join(lines), f"skipping_{example.origin}"
    examples.append(dataclasses.replace(example, solution=solution, origin=origin))
  return examples


def echo(split: str) -> list[Example]:
  """Returns three-digit strings, with one in seven held out. A trace has one digit per line."""
  name, held_out = f"echo:{split}", split == "test"
  chosen = [n for n in range(1000) if (n % 7 == 0) == held_out]
  return [
    Example(f"{n:03}", str(n % 10), "\n".join(f"{n:03}"), origin=f"{name}, problem {number}")
    for number, n in enumerate(chosen, 1)
  ]
