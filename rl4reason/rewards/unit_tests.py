"""A reward that runs a row's tests on the code in a response."""

import ast
import contextlib
import dataclasses
import functools
import json
import math
import re
import socket
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rl4reason.data.example import Example
from rl4reason.data.fields import look_up
from rl4reason.rewards.extraction import after_thought
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.sandbox import Run, Sandbox

_FENCED = re.compile(r"(?s)```[ \t]*(\w*)[ \t]*\r?\n(.*?)```")
_DEFINED = re.compile(r"(?m)^(?:def|class) +(\w+)")
# APPS, CodeContests, Open-R1, verl, and plain lists of cases.
_CASE_FIELDS = (
  *("input_output", "public_tests", "private_tests", "generated_tests"),
  *("verification_info.test_cases", "reward_model.ground_truth", "test_cases", "tests"),
)
_FLOAT_TOLERANCE = 1e-6


class _Asserts(NamedTuple):
  """Tests that call the response's functions."""

  tests: str
  names: list[str]  # Those that the response must define.
  setup: str = ""  # Code that both sides start with, such as HumanEval's prompt.


@dataclasses.dataclass(slots=True)
class UnitTests:
  """Gives 1 if the response's Python code passes all of the row's tests, and else 0.

  It reads HumanEval's `test` and `entry_point`, MBPP's `test_list`, and pairs of a standard input
  and its output. The tests and the expected outputs never enter the process that runs the code.

  Attributes:
    sandbox: the limits on each program. Every pair of an input and an output is one program.
  """

  sandbox: Sandbox = dataclasses.field(
    default_factory=lambda: Sandbox(seconds=10.0, output_bytes=2**22)
  )

  concurrent, needs_answer = True, False

  def __call__(self, example: Example, response: Response) -> Grade:
    asserts, cases = _tests_of(example)
    if not (code := _code_of(response.text, asserts.names if asserts else [])).strip():
      return Grade(0, "no_answer")
    if asserts and (run := self._run_asserts(code, asserts)).status != "ok":
      return Grade(0, "timeout" if run.status == "timeout" else "wrong")
    for given, expected in cases:
      run = self.sandbox.run(code, given, keeps_stderr=False)
      if run.status != "ok" or not _same_output(run.output, expected):
        return Grade(0, "timeout" if run.status == "timeout" else "wrong")
    return Grade(bool(asserts or cases))

  def can_grade(self, example: Example) -> bool:
    """Returns whether the example has any tests. It refuses a machine without a sandbox."""
    self.sandbox.check()
    return any(_tests_of(example))

  def _run_asserts(self, code: str, asserts: _Asserts) -> Run:
    """Runs the code and the tests in a sandbox each, and returns the run that decides."""
    programs, runs = [f"{asserts.setup}\n{code}", code], {}

    def run(side: str, end: socket.socket, *args: Any) -> None:
      with end:  # Closing it tells the other side that this one has ended.
        source = f"{_bridge()}\n{side}(*{[end.fileno(), *args]!a})"
        runs[side] = self.sandbox.run(source, fds=[end.fileno()])

    ours, theirs = socket.socketpair()
    solution = threading.Thread(target=run, args=("serve", theirs, programs), daemon=True)
    solution.start()
    run("check", ours, asserts.setup, asserts.tests, asserts.names)
    solution.join()
    is_late = runs["check"].status == "failed" and runs["serve"].status == "timeout"
    return runs["serve" if is_late else "check"]


@functools.cache
def _bridge() -> str:
  return Path(__file__).with_name("code_bridge.py").read_text()


def _code_of(text: str, names: list[str]) -> str:
  """Returns the last fenced block that defines one of `names`, or the last, or the whole text."""
  text = after_thought(text)
  blocks = [
    x for kind, x in _FENCED.findall(text) if kind.lower() in ("", "py", "python", "python3")
  ]
  defining = [block for block in blocks if {*names} & {*_DEFINED.findall(block)}]
  return (defining or blocks or [text.partition("\n```")[0]])[-1]


def _tests_of(example: Example) -> tuple[_Asserts | None, list[tuple[str, str]]]:
  """Returns an example's tests of functions, and its pairs of an input and an output."""
  row = example.row()
  fields = [_parsed(look_up(row, name)) for name in _CASE_FIELDS]
  if (name := row.get("entry_point")) and isinstance(tests := row.get("test"), str):
    prompt = next((x for x in (row.get("prompt") or "", example.question) if _compiles(x)), "")
    call = f"check({name})" if re.search(r"(?m)^def check\(", tests) else ""
    return _Asserts(f"{tests}\n{call}", [name], prompt), []
  lines = [_parsed(row.get(x)) for x in ("test_imports", "test_list", "challenge_test_list")]
  if statements := [
    x for own in [*lines, fields[-1]] if isinstance(own, list) for x in own if isinstance(x, str)
  ]:
    tests = "\n".join([row.get("test_setup_code") or "", *statements])
    defined = _DEFINED.findall(row.get("code") or example.solution or "")
    return _Asserts(tests, [x for x in defined if re.search(rf"\b{x}\(", tests)]), []
  if calls := next((x for x in fields if isinstance(x, dict) and x.get("fn_name")), None):
    return _calls(calls), []
  return None, [(_as_lines(a), _as_lines(b)) for field in fields for a, b in _pairs(field)]


def _calls(cases: Mapping[str, Any]) -> _Asserts | None:
  """Returns APPS's tests of a function, or of a method of LeetCode's class `Solution`."""
  name, pairs = cases["fn_name"], _pairs(cases)
  tests = (
    f"import json\nfunction = {name} if {name!r} in globals() else Solution().{name}\n"
    f"for given, expected in json.loads({json.dumps(pairs)!r}):\n"
    "  found = json.loads(json.dumps(function(*given)))\n"
    "  assert expected in (found, [found])"  # APPS often wraps the output in a list.
  )
  return _Asserts(tests, [], "from typing import *") if pairs and name.isidentifier() else None


def _pairs(cases: Any) -> list[tuple[Any, Any]]:
  """Reads a list of {input, output}, or a dict of two lists."""
  if isinstance(cases, list):
    return [
      pair
      for case in cases
      if isinstance(case, dict)
      for pair in _pairs({k: [x] for k, x in case.items()})
    ]
  if not isinstance(cases, dict):
    return []
  for inputs, outputs in (("inputs", "outputs"), ("input", "output"), ("stdin", "stdout")):
    if isinstance(cases.get(inputs), list) and isinstance(cases.get(outputs), list):
      return list(zip(cases[inputs], cases[outputs], strict=False))
  return []


def _parsed(value: Any) -> Any:
  """Returns the list or the dict that a table's cell spells out, or any other value as it is."""
  if isinstance(value, str) and value.startswith(("[", "{")):
    for parse in (json.loads, ast.literal_eval):
      with contextlib.suppress(ValueError, SyntaxError, RecursionError):
        return parse(value)
  return value


def _compiles(source: Any) -> bool:
  with (
    contextlib.suppress(SyntaxError, ValueError, TypeError),
    warnings.catch_warnings(action="ignore"),
  ):
    return "def " in source and bool(ast.parse(source))
  return False


def _as_lines(value: Any) -> str:
  return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _same_output(found: str, expected: str) -> bool:
  """Compares word by word. A number that is written with a decimal point may be slightly off."""

  def is_same(word: str, wanted: str) -> bool:
    with contextlib.suppress(ValueError):
      if "." in wanted and math.isclose(
        float(word), float(wanted), rel_tol=_FLOAT_TOLERANCE, abs_tol=_FLOAT_TOLERANCE
      ):
        return True
    return word == wanted

  words, wanted = found.split(), expected.split()
  return len(words) == len(wanted) and all(map(is_same, words, wanted))
