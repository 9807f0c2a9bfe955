"""Generated word problems of three steps, each of which needs the result of the one before."""

import hashlib
import operator
import random

from rl4reason.data.example import Example
from rl4reason.tasks.word_problems import NAMES, THINGS, Split

_EVENTS = {
  "+": (
    "{name} buys {n} more.",
    "{name} finds {n} more.",
    "{other} gives {name} {n} more.",
    "{name} wins another {n}.",
  ),
  "-": (
    "{name} loses {n}.",
    "{name} gives {n} to {other}.",
    "{name} sells {n}.",
    "{other} takes {n} away.",
  ),
}
_OPERATIONS = {"+": operator.add, "-": operator.sub}
_SIZES = {"train": 512, "dev": 128, "test": 128}
_STEPS, _MOST = 3, 30


def stories(split: Split) -> list[Example]:
  """Returns a split's problems. No calculation is in two splits, and no answer occurs early."""
  rng, examples = random.Random(split), dict[str, Example]()
  while len(examples) < _SIZES[split]:
    (name, other), things = rng.sample(NAMES, 2), rng.choice(THINGS)
    values, events, lines = [rng.randint(3, 20)], [], []
    changes = [(rng.choice("+-"), rng.randint(2, 9)) for _ in range(_STEPS)]
    for sign, n in changes:
      values.append(_OPERATIONS[sign](values[-1], n))
      events.append(rng.choice(_EVENTS[sign]).format(name=name, other=other, n=n))
      lines.append(f"{values[-2]} {sign} {n} = {values[-1]}")
    *earlier, answer = values
    key = str((values[0], changes))
    tenth = hashlib.sha256(key.encode()).digest()[0] % 10
    ours = split == {0: "dev", 1: "test"}.get(tenth, "train")
    fresh = answer not in [*earlier, *(n for _, n in changes)]
    if ours and fresh and min(values) > 0 and max(values) <= _MOST:
      story = f"{name} has {values[0]} {things}. {' '.join(events)}"
      question = f"{story} How many {things} does {name} have now?"
      origin = f"stories:{split}, problem {len(examples) + 1}"
      examples.setdefault(key, Example(question, str(answer), "\n".join(lines), origin=origin))
  return list(examples.values())
