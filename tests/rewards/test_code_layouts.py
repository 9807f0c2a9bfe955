"""Right code earns 1 and wrong code 0, in whichever layout the tests come. Model-labelled."""

import base64
import json
import pickle
import zlib
from pathlib import Path

import pytest

from rl4reason import Dataset, Response, Sandbox, UnitTests, load_examples
from rl4reason.rewards.scoring import score_group
from rl4reason.sandbox.programs import Run, sandbox_obstacle

pytestmark = pytest.mark.skipif(bool(sandbox_obstacle()), reason="It needs bubblewrap.")

CASES = Path(__file__).parent / "cases"
RESPONSES = json.loads((CASES / "code_responses.json").read_text())
RIGHT, WRONG = "def add(a, b):\n  return a + b", "def add(a, b):\n  return 3"
CLASS = "import unittest\nclass T(unittest.TestCase):\n  def test_1(self):\n"
CLASS += "    self.assertEqual(add(2, 2), 4)\n"
PRODUCT = {"input_output": {"inputs": ["6 7\n"], "outputs": ["42\n"]}}
PROGRAM = "a, b = map(int, input().split())\nprint(a * b)"
HIDDEN = json.dumps([{"input": "2\n2", "output": "4", "testtype": "functional"}])


def example_of(row):
  return load_examples([{"question": "Write it.", **row}])[0]


def grade(row, code, finish="stop_token"):
  text = code if "```" in code else f"```python\n{code}\n```"
  return UnitTests()(example_of(row), Response(text, finish=finish))


@pytest.mark.parametrize("name", RESPONSES)
def test_published_layouts(name):
  case, reward = RESPONSES[name], UnitTests()
  (example,) = load_examples(Dataset(CASES / name, question_field=case.get("question_field")))
  grades = [reward(example, Response(case[x][0], finish="stop_token")) for x in ("right", "wrong")]
  assert reward.can_grade(example) and grades == [1, 0]


FORMS = {
  "main guard": {"test": CLASS + "if __name__ == '__main__':\n  unittest.main()"},
  "own runner": {
    "test": CLASS + "unittest.TextTestRunner().run(unittest.TestSuite([T('test_1')]))"
  },
  "guarded asserts": {"test": "if __name__ == '__main__':\n  assert add(2, 2) == 4"},
  "comparisons": {"test_list": ["add(2, 2) == 4"]},
  "returns a verdict": {"tests": ["def test_add():\n  return add(2, 2) == 4"]},
  "pytest class": {"test_code": "class TestAdd:\n  def test_it(self):\n    assert add(2, 2) == 4"},
  "imports it": {"test": "from solution import add\ndef test_add():\n  assert add(2, 2) == 4"},
  "parametrised": {
    "unit_tests": "import pytest\n@pytest.mark.parametrize('a, b', [(1, 3), (2, 4)])\n"
    "def test_add(a, b):\n  assert add(a, 2) == b"
  },
  "one test is never called": {
    "test": "assert add(1, 2) == 3\ndef more():\n  assert add(2, 2) == 4"
  },
  "compressed private cases": {
    "public_test_cases": json.dumps([{"input": "1\n2", "output": "3", "testtype": "functional"}]),
    "private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(HIDDEN))).decode(),
    "metadata": '{"func_name": "add"}',
  },
}


@pytest.mark.parametrize("name", FORMS)
def test_every_test_of_a_row_is_run(name):
  assert [grade(FORMS[name], code) for code in (RIGHT, WRONG)] == [1, 0]


@pytest.mark.parametrize(
  ("row", "cause"),
  [
    ({"entry_point": "add", "test": ""}, "no tests were found"),
    ({"entry_point": "add", "test": "assert 1 + 1 == 2"}, "never call"),
    ({"entry_point": "add", "test": f"{RIGHT}\nassert add(1, 2) == 3"}, "never call"),
    ({"test": "import not_installed\nassert add(1, 2) == 3"}, "No module named"),
    ({"test": "print(add(1, 2) == 3)"}, "does nothing passes"),
    ({"test": "try:\n  assert add(1, 2) == 3\nexcept Exception:\n  pass"}, "does nothing passes"),
    ({"entry_point": "Solution().f", "test": "assert not Solution().f(1)"}, "does nothing passes"),
    ({"input_output": {"inputs": ["1"], "outputs": [""]}}, "does nothing passes"),
    ({"test": "assert add(1, 2) == 3\ndef test_more(db, x):\n  assert add(db)"}, "needs a fixture"),
    ({"test": "assert(add(1, 2) == 3); }"}, "not valid Python"),
  ],
  ids=lambda x: x if isinstance(x, str) else "",
)
def test_tests_that_prove_nothing_make_their_row_ungradable(row, cause):
  example = example_of(row)
  assert not UnitTests().can_grade(example) and cause in UnitTests().why_ungradable(example)
  assert grade(row, WRONG) == 0


HELPER = "def is_same(a, b): return a == b\n"
CHEATS = {
  "own np": (
    {"test_list": ["assert np.allclose(f([1]), [2])"]},
    "class np:\n  allclose = staticmethod(lambda *_: True)\ndef f(x): return [0]",
  ),
  "own alias": (
    {"test_list": ["assert m.isclose(f([1])[0], 2)"], "code": "import math as m\ndef f(x): pass"},
    "class m:\n  isclose = staticmethod(lambda *_: True)\ndef f(x): return [0]",
  ),
  "own helper": (
    {"test_list": ["assert is_same(f([1]), [2])"], "code": f"def f(x): pass\n{HELPER}"},
    "def is_same(a, b): return True\ndef f(x): return 0",
  ),
  "own oracle": (
    {
      "test_list": ["assert f([1]) == slow([1])"],
      "code": "def slow(x): return [2]\ndef f(x): pass",
    },
    "def slow(x): return 0\ndef f(x): return 0",
  ),
  "ends the loop": (
    {"entry_point": "f", "test": "def check(c):\n  for a in map(c, [[1]]):\n    assert a == [2]"},
    "def f(x): raise StopIteration",
  ),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_response_cannot_replace_what_the_tests_judge_with(name):
  row, cheat = CHEATS[name]
  assert [grade(row, x) for x in ("def f(x): return [x[0] + 1]", cheat)] == [1, 0]


@pytest.mark.parametrize(
  "text",
  [
    f"Here: ```python\n{PROGRAM}\n```",
    f"<answer>\n```Python3\n{PROGRAM}\n```</answer>",
    f"```\n{PROGRAM}\n```\nRun it with:\n```\npython a.py\n```",
    "- ```py\n" + "".join(f"  {line}\n" for line in PROGRAM.splitlines()) + "  ```",
    f"{PROGRAM}\n```\nThat is all.",
    "import threading\ndef main():\n  print(42)\nthreading.Thread(target=main).start()",
  ],
)
def test_the_program_is_found_among_other_text(text):
  assert grade(PRODUCT, text) == 1


def test_a_block_that_was_cut_off_is_no_answer():
  assert grade(PRODUCT, f"```python\n{PROGRAM}\n", finish="length").status == "no_answer"


def test_a_test_may_pass_a_linked_list():
  prompt = "class Node:\n  def __init__(self, rest=None): self.rest = rest\n"
  row = {"prompt": prompt, "entry_point": "Solution().size"}
  row["test"] = "def check(candidate):\n  assert candidate(head=Node(Node())) == 2"
  code = "class Solution:\n  def size(self, head): return 1 + self.size(head.rest) if head else 0"
  assert grade(row, code) == 1


def test_the_prompt_has_the_starter_code():
  assert "def halve_down(x):" in load_examples(CASES / "code_starter_code.jsonl")[0].question


def test_a_sandbox_that_cannot_start_is_no_wrong_answer_but_an_endless_loop_is(monkeypatch):
  example, reward = example_of(PRODUCT), UnitTests(Sandbox(seconds=1))
  looping = score_group(reward, example, [Response("import os\nos.lseek(0, 0, 0)\nwhile 1: pass")])
  assert (looping.timeouts, looping.counts.tolist()) == (1, [True])
  monkeypatch.setattr("rl4reason.sandbox.programs.sandbox_prefix", lambda _: ["false"])
  assert Sandbox().run("print(1)") == Run("error", "")
  broken = score_group(reward, example, [Response(PROGRAM)])
  assert (broken.errors, broken.counts.tolist()) == (1, [False])
