import pytest

from rl4reason import CorrectAnswer, Response, load_examples
from rl4reason.rewards.numbers import calculate


@pytest.mark.parametrize("task", ["chains", "stories"])
def test_the_splits_are_apart_and_each_trace_ends_in_its_answer(task):
  splits = [load_examples(f"{task}:{split}") for split in ("train", "dev", "test")]
  examples = [example for split in splits for example in split]
  assert len({example.solution for example in examples}) > 0.99 * len(examples)
  assert not {x.solution for x in splits[0]} & {x.solution for x in splits[2]}
  assert all(CorrectAnswer("last-number")(x, Response(x.solution)) for x in examples)


def test_a_story_is_worked_out_rightly():
  for example in load_examples("stories:test"):
    for sum_, result in (line.split("=") for line in example.solution.splitlines()):
      assert calculate(sum_) == int(result)


@pytest.mark.parametrize(("split", "meanings"), [("train", 6), ("warm_up", 6 + 36)])
def test_the_warm_up_has_the_arithmetic_of_the_chains_but_not_their_code(split, meanings):
  pairs = set()
  for example in load_examples(f"chains:{split}")[:500]:
    value = example.question.split()[0]
    for letter, operation, result in map(str.split, example.solution.splitlines()):
      assert calculate(value + operation) % 23 == int(value := result)
      pairs.add((letter, operation))
  assert len(pairs) == meanings


def test_the_skipping_expert_keeps_only_the_values_after_its_jumps():
  pairs = zip(load_examples("chains:train"), load_examples("skipping_chains:train"), strict=True)
  for full, skipping in pairs:
    (a, _, _), (b, _, _), (c, _, x), (d, _, _), (e, _, y), (f, _, z) = map(
      str.split, full.solution.splitlines()
    )
    assert skipping.solution == f"{a} {b} {c} {x}\n{d} {e} {y}\n{f} {z}"
    assert (skipping.question, skipping.answer) == (full.question, full.answer)
  lengths = [len(x.solution.splitlines()) for x in load_examples("skipping_chains:warm_up")]
  assert set(lengths) == {6, 4, 3} and 0.48 < lengths.count(6) / len(lengths) < 0.52
