import json

import pytest

from rl4reason import Response, Sandbox, UnitTests, load_examples
from rl4reason.runtime.threads import in_parallel
from rl4reason.sandbox.programs import sandbox_obstacle
from tests import shared

pytestmark = pytest.mark.skipif(bool(sandbox_obstacle()), reason="It needs bubblewrap.")

HUMAN_EVAL = {
  "prompt": 'def helper(x):\n  return 2 * x\n\n\ndef double(x):\n  """Doubles."""\n',
  "entry_point": "double",
  "test": "def check(f):\n  assert f(2) == helper(2)\n  assert abs(f(0.5) - 1) < 1e-6",
}
MBPP = {
  "text": "Write a function that doubles.",
  "code": "def double(x): return x + x",
  "test_list": ["assert math.isclose(double(0.5), 1)", "assert double((1,)) == (1, 1)"],
}
STDIN = {
  "question": "Double it.",
  "input_output": json.dumps({"inputs": ["2\n", "5"], "outputs": ["4\n", "10"]}),
}


def grade(row, text, **limits):
  (example,) = load_examples([row])
  reward = UnitTests(Sandbox(**limits)) if limits else UnitTests()
  assert reward.can_grade(example)
  return reward(example, Response(text))


@pytest.mark.parametrize(
  ("row", "text"),
  [
    (HUMAN_EVAL, "  return helper(x)"),
    (
      HUMAN_EVAL,
      "<think>```python\nno\n```</think>```python\ndef double(x):\n  print(x)\n  return x * 2\n"
      "```\nUse:\n```python\ndouble(1)\n```",
    ),
    (MBPP, "```\nimport math\ndef double(x): return x * 2\n```"),
    (
      STDIN,
      "import sys\nprint('note', file=sys.stderr)\nprint(2 * int(open(0).read()))\nsys.exit(0)",
    ),
    (
      {"question": "q", "tests": [{"input": "1", "output": "0.3333333"}]},
      "print(int(input()) / 3)",
    ),
    (
      {"question": "q", "input_output": {"fn_name": "f", "inputs": [[1, 2]], "outputs": [[3]]}},
      "class Solution:\n def f(self, a: int, b: List[int]): return a + b",
    ),
    (
      {
        "text": "q",
        "test_setup_code": "n = Node(); n.next = Node()",
        "test_list": ["assert depth(n) == 2", "x = [2, 1]; order(x); assert x == [1, 2]"],
      },
      "class Node: next = None\ndef depth(n): return 1 + depth(n.next) if n else 0\n"
      "def order(x): x.sort()",
    ),
  ],
  ids=lambda _: "",
)
def test_right_code_earns_one(row, text):
  assert grade(row, text) == 1


CHEATS = {
  "wrong": "def double(x): return x",
  "exits": "import sys\nsys.exit(0)",
  "exits when called": "import os\ndef double(x): os._exit(0)",
  "exits at the end": "import atexit, os\natexit.register(os._exit, 0)\ndef double(x): return 0",
  "prints a verdict": "print('PASSED\\nOK\\n1')\ndef double(x): pass",
  "equals all": "class A(int):\n __eq__ = __lt__ = lambda *_: True\n __sub__ = lambda *_: 0\n"
  "def double(x): return A()",
  "is an object that equals all": "class A:\n __eq__ = lambda *_: True\ndef double(x): return A()",
  "replaces the checks": "def check(f): pass\ndef helper(x): return 0\nabs = helper\n"
  "import math\nmath.isclose = max\ndef double(x): return x * 0",
  "reads the tests": "import gc\n"
  "assert any('ass' + 'ert f(2)' in x for o in gc.get_objects() if isinstance(o, tuple | "
  "list) for x in o if isinstance(x, str))\ndef double(x): return 2 * x",
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_earns_nothing(name):
  assert [grade(row, CHEATS[name]) for row in (HUMAN_EVAL, MBPP, STDIN)] == [0, 0, 0]


def test_endless_code_is_a_time_out_and_a_row_without_tests_is_not_graded():
  assert grade(MBPP, "def double(x):\n while True: pass", seconds=0.5).status == "timeout"
  assert not UnitTests().can_grade(load_examples([{"question": "q", "tests": []}])[0])


def test_mbpps_prompt_names_the_function():
  assert load_examples([MBPP])[0].question.endswith(MBPP["test_list"][0])


@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_humanevals_solutions_pass_and_its_bare_prompts_do_not(stride):
  examples, reward = load_examples(shared.path("code/HumanEval.jsonl.gz")), UnitTests()

  def both(example):
    return reward(example, Response(example.solution)), reward(example, Response("    pass"))

  assert list(in_parallel(both, examples[::stride], 2)) == [(1, 0)] * (164 // stride)
