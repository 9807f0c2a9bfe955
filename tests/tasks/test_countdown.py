import random
from fractions import Fraction

import pytest

from rl4reason import Countdown, Example, Response, TagFormat, load_examples
from rl4reason.rewards.numbers import calculate

EXAMPLE = Example("...<think>", "98", extra={"numbers": [44, 19, 35]})


@pytest.mark.parametrize(
  ("text", "reward"),
  [
    ("x</think>\n<answer>44+19+35</answer>", 1.1),
    ("x</think>\n<answer>44+19-35</answer>", 0.1),
    ("<answer>44+19+35</answer>", 1.05),
    ("x</think> <answer>(35 + 44) - -19</answer>", 1.06),
    ("<answer>98</answer>", 0.05),
    ("<answer>44+19+35+35-35</answer>", 0.05),
    ("<answer>44**19**35</answer>", 0.05),
    ("<answer>44+19+35=98</answer>", 0.05),
    ("<answer>exit(44+19+35)</answer>", 0.05),
    ("44+19+35", 0),
  ],
)
def test_the_published_reward(text, reward):
  assert sum(Countdown()(EXAMPLE, Response(text)).values()) == pytest.approx(reward)


def test_generated_problems_are_solved_by_their_solutions_and_splits_share_none():
  train, test = (load_examples(f"countdown:{split}") for split in ("train", "test"))
  assert all(Countdown()(e, Response(e.solution)) == {"correct": 1, "format": 0.1} for e in test)
  numbers = [{tuple(sorted(e.extra["numbers"])) for e in split} for split in (train, test)]
  assert not numbers[0] & numbers[1]


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_arithmetic_agrees_with_python_on_random_text():
  rng, valid = random.Random(0), 0
  for _ in range(20_000):
    tokens = rng.choices([*"+-*/()", *"012357"], k=rng.randint(1, 7))
    try:  # Our own text, not a model's.
      code = " ".join(f"F[{token}]" if token.isdigit() else token for token in tokens)
      expected = eval(
        compile(code.replace("] (", "] ?"), "", "eval"), {"F": list(map(Fraction, range(8)))}
      )
    except (SyntaxError, TypeError, ZeroDivisionError):
      expected = None
    expected = expected if isinstance(expected, Fraction) else None
    assert calculate(" ".join(tokens)) == expected
    valid += expected is not None
  assert valid > 1000


@pytest.mark.parametrize(
  ("text", "strict", "with_text"),
  [
    (" <think>a</think>\n<answer>b</answer>\n", 1, 1),
    ("<think>a</think><answer>b</answer> c", 0, 1),
    ("c <think>a</think><answer>b</answer>", 0, 0),
    ("<think>a</think> c <answer>b</answer>", 0, 0),
    ("<answer>b</answer><think>a</think>", 0, 0),
    ("<think><think></think><answer></answer>", 0, 0),
  ],
)
def test_tag_format(text, strict, with_text):
  rewards = [TagFormat(text_after=after)(EXAMPLE, Response(text)) for after in (False, True)]
  assert rewards == [strict, with_text]
