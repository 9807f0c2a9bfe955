"""Generated word problems of one step and of several, with worked solutions.

Some wordings mislead on purpose: "lost" where one must add, "more" where one must subtract.
"""

import hashlib
import itertools
import operator
import random
from typing import Literal

from rl4reason.data.example import Example

Split = Literal["train", "dev", "test"]

# The answer is always `a` (operator) `b`.
_TEMPLATES = {
  "+": (
    "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
    "{name} has {a} {things}. {other} has {b} {things}. How many {things} do they have together?",
    "A box holds {a} red {things} and {b} blue {things}. How many {things} are in the box?",
    "{name} finds {a} {things} on Monday and {b} on Tuesday. How many is that in total?",
    "There are {a} {people} on a bus. Then {b} more get on. How many {people} are on the bus?",
    "{other} has {a} {things}. {name} has {b} more than {other}. How many does {name} have?",
    "A shop sold {a} {things} in the morning and {b} in the evening. How many did it sell in all?",
    "{name} is {a} years old. How old will {name} be in {b} years?",
    "{name} walks {a} miles, rests, and walks another {b} miles. How far does {name} walk?",
    "{name} lost {a} {things} and still has {b}. How many {things} did {name} have at first?",
  ),
  "-": (
    "{name} has {a} {things} and gives {b} to {other}. How many {things} does {name} have left?",
    "There are {a} {people} in a room. Then {b} leave. How many {people} are still in the room?",
    "{name} had {a} {things} and lost {b} of them. How many {things} does {name} have now?",
    "{name} has {a} dollars and spends {b} dollars. How many dollars are left?",
    "A shop has {a} {things} and sells {b}. How many {things} remain?",
    "{name} has {a} {things}. {other} has {b}. How many more does {name} have than {other}?",
    "A rope is {a} feet long. {name} cuts off {b} feet. How long is the rope now?",
    "A book has {a} pages. {name} has read {b}. How many pages are left to read?",
    "{other} has {a} {things}. {name} has {b} fewer than {other}. How many does {name} have?",
    "{name} has {b} {things} but needs {a}. How many more {things} does {name} need?",
  ),
  "*": (
    "{name} has {a} bags with {b} {things} in each bag. How many {things} does {name} have?",
    "One ticket costs {b} dollars. How many dollars do {a} tickets cost?",
    "{name} reads {b} pages every day. How many pages does {name} read in {a} days?",
    "There are {a} rows of chairs with {b} chairs in each row. How many chairs are there?",
  ),
  "/": (
    "{name} shares {a} {things} equally among {b} friends. How many does each friend get?",
    "{a} {people} split into {b} equal teams. How many {people} are in each team?",
  ),
}
NAMES = (
  "Amy",
  "Ben",
  "Carla",
  "Dev",
  "Emma",
  "Femi",
  "Gina",
  "Hugo",
  "Ivy",
  "Jin",
  "Lena",
  "Omar",
)
THINGS = ("apples", "marbles", "pencils", "stickers", "cards", "shells", "buttons", "balloons")
_PEOPLE = ("children", "students", "people", "players")
_SIZES = {"train": 4096, "dev": 256, "test": 256}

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
_STORY_SIZES = {"train": 512, "dev": 128, "test": 128}
_STEPS, _MOST = 3, 30


def word_problems(split: Split) -> list[Example]:
  """Returns a split's fixed set of problems, taking the templates in turn.

  A calculation such as 17 + 5 belongs to one split, under any wording and in either order, so
  held-out problems cannot be answered from memory. No answer is a number in its question.
  """
  rng = random.Random(split)
  calculations = {op: _calculations(op, split) for op in _TEMPLATES}
  templates = [(op, text) for op, texts in _TEMPLATES.items() for text in texts]
  examples: dict[str, Example] = {}
  for index, (op, template) in itertools.cycle(enumerate(templates)):
    if len(examples) == _SIZES[split]:
      break
    a, b, answer = rng.choice(calculations[op])
    name, other = rng.sample(NAMES, 2)
    things, people = rng.choice(THINGS), rng.choice(_PEOPLE)
    question = template.format(a=a, b=b, name=name, other=other, things=things, people=people)
    solution = f"{_PLANS[op].format(a=a, b=b)} {a} {op} {b} = {answer}. The answer is {answer}."
    origin = f"word_problems:{split}, problem {len(examples) + 1}"
    examples.setdefault(
      question, Example(question, str(answer), solution, extra={"template": index}, origin=origin)
    )
  return list(examples.values())


_PLANS = {
  "+": "Add {a} and {b}.",
  "-": "Take {b} from {a}.",
  "*": "Multiply {a} by {b}.",
  "/": "Divide {a} by {b}.",
}


def _calculations(op: str, split: Split) -> list[tuple[int, int, int]]:
  """Lists every (a, b, answer) of this operation that belongs to the split."""
  largest = 25 if op in "+-" else 10
  found = []
  for x, y in itertools.product(range(2, largest + 1), repeat=2):
    whole = x + y if op in "+-" else x * y
    a, b, answer = (x, y, whole) if op in "+*" else (whole, x, y)
    tenth = hashlib.sha256(f"{op in '+-'} {min(x, y)} {max(x, y)}".encode()).digest()[0] % 10
    if answer not in (a, b) and split == {0: "dev", 1: "test", 2: "test"}.get(tenth, "train"):
      found.append((a, b, answer))
  return found


def stories(split: Split) -> list[Example]:
  """Returns a split's problems. No calculation is in two splits, and no answer occurs early."""
  rng, examples = random.Random(split), dict[str, Example]()
  while len(examples) < _STORY_SIZES[split]:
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


def story_sums(split: Split) -> list[Example]:
  """Returns stories of eight amounts to add up. A solution is one expression, "43 + 75 + ..."."""
  rng, examples = random.Random(split), list[Example]()
  for number in range(1, _SIZES[split] + 1):
    (name, other), things = rng.sample(NAMES, 2), rng.choice(THINGS)
    amounts = rng.sample(range(10, 100), 8)
    events = [rng.choice(_EVENTS["+"]).format(name=name, other=other, n=n) for n in amounts[1:]]
    story = f"{name} has {amounts[0]} {things}. {' '.join(events)}"
    question = f"{story} How many {things} does {name} have now?"
    origin = f"story_sums:{split}, problem {number}"
    examples.append(
      Example(question, str(sum(amounts)), " + ".join(map(str, amounts)), origin=origin)
    )
  return examples
