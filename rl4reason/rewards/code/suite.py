"""Gathers all of a row's tests, whichever fields hold them."""

import base64
import builtins
import contextlib
import dataclasses
import json
import pickletools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from rl4reason.data.example import Example
from rl4reason.data.fields import look_up, plain_name
from rl4reason.data.formats.text import MAX_ROW_CHARACTERS
from rl4reason.data.values import written_data
from rl4reason.rewards.code import sources

_TEST_FIELD = re.compile(r"(?:^|_)(?:unit)?test(?:s|cases?)?(?:_|$)|^input_output$|^verification")
_SETUP_FIELDS = ("test_imports", "test_setup_code")
_PROMPT_FIELDS = ("prompt", "complete_prompt", "code_prompt")
_PAIR_KEYS = [("inputs", "outputs"), ("input", "output"), ("stdin", "stdout")]
_PAIR_KEYS += [("input", "expected_output"), ("input", "expected")]
_DEEPEST = 4


@dataclasses.dataclass
class Suite:
  """A row's tests. All but `streams` call the response's functions, by way of `bridge`.

  Attributes:
    streams: pairs of a standard input and the output that is due.
    scripts: Python code that raises if the response's is wrong.
    calls: the arguments of `entry`, each with the results that are accepted.
    inputs: more arguments, for which `entry` must return what it does in `reference`.
    tolerance: how far a float in those results may be off.
    entry: an expression for the function under test, such as "add" or "Solution().add".
    required: the names that the response must define.
    optional: other names that the scripts may take from the response.
    setup: code that both sides start with, such as HumanEval's prompt.
    trusted: the reference solution's imports and helpers, which the response cannot replace.
    reference: the row's own solution, as a whole program.
  """

  streams: list[tuple[str, str]] = dataclasses.field(default_factory=list)
  scripts: list[str] = dataclasses.field(default_factory=list)
  calls: list[tuple[list[Any], list[Any]]] = dataclasses.field(default_factory=list)
  inputs: list[list[Any]] = dataclasses.field(default_factory=list)
  tolerance: float = 1e-6
  entry: str = ""
  required: list[str] = dataclasses.field(default_factory=list)
  optional: list[str] = dataclasses.field(default_factory=list)
  setup: str = ""
  trusted: list[str] = dataclasses.field(default_factory=list)
  reference: str = ""

  @property
  def calls_functions(self) -> bool:
    """Whether any test imports the response's code, as opposed to running it as a program."""
    return bool(self.scripts or self.calls or self.inputs)


@dataclasses.dataclass
class _Case:
  given: Any
  expected: Any
  function: str | None
  kind: str  # What the row calls it, such as "stdin" or "functional".

  @property
  def is_call(self) -> bool:
    return "function" in self.kind


class Unrunnable(Exception):
  """A row has tests that we cannot run. To run only its others would reward wrong code."""


def suite_of(example: Example) -> Suite | None:
  """Returns an example's tests, or None if it has none. It raises `Unrunnable` for broken ones."""
  row = {plain_name(name): x for name, x in example.row().items()}
  fields = [x for name, x in row.items() if _TEST_FIELD.search(name) and name not in _SETUP_FIELDS]
  fields.append(look_up({"reward": written_data(row.get("reward_model"))}, "reward.ground_truth"))
  found = [test for field in fields for test in _tests_in(field, None, 0)]
  cases = [x for x in found if isinstance(x, _Case)]
  prompts = [*map(row.get, _PROMPT_FIELDS), example.question]
  suite = Suite(setup=next(filter(sources.defines_something, prompts), None) or "")
  suite.reference = _reference(row, example, suite.setup)
  suite.entry = _entry(row, cases, example.question)

  if suite.entry and not all(x.kind.startswith("stdin") for x in cases):
    suite.calls = _calls(cases)
  elif any(x.is_call for x in cases):
    raise Unrunnable("its cases call a function that it does not name")
  else:
    suite.streams = [(_as_lines(x.given), _as_lines(x.expected)) for x in cases]
  if suite.reference and suite.entry:  # EvalPlus stores inputs alone.
    suite.inputs = [x for name in ("base_input", "plus_input") for x in _listed(row.get(name))]
  if isinstance(atol := row.get("atol"), float) and atol > 0:
    suite.tolerance = atol

  before = "".join(f"{_as_lines(written_data(row.get(x)) or '')}\n" for x in _SETUP_FIELDS)
  scripts = [sources.without_imports_of_the_solution(x) for x in found if isinstance(x, str)]
  suite.scripts = [before + scripts[0], *scripts[1:]] if scripts else []
  _name_the_responses_part(suite, example.question)
  return suite if suite.calls_functions or suite.streams else None


def _name_the_responses_part(suite: Suite, question: str) -> None:
  if not all(map(sources.parsed, suite.scripts)) or not sources.parsed(suite.entry or "0"):
    raise Unrunnable("its tests are not valid Python")
  tests = "\n".join(suite.scripts)
  if name := sources.test_with_fixtures(tests, has_entry=bool(suite.entry)):
    raise Unrunnable(f"its test {name} needs a fixture")
  named = sorted(sources.free_names(suite.entry))
  suite.required, suite.trusted = sources.divide(tests, suite.reference, named, question)
  suite.optional = sorted(sources.free_names(tests) - {*suite.required, *dir(builtins)})


def _tests_in(field: Any, function: str | None, depth: int) -> Iterator[str | _Case]:
  """Yields the scripts and the cases that a field holds, in lists, dicts or JSON text."""
  value = written_data(_unpacked(field))
  if depth > _DEEPEST:
    return
  if isinstance(value, list) and all(isinstance(x, str) and x[:1] != "{" for x in value):
    value = "\n".join(value)
  if isinstance(value, str) and sources.checks_something(value):
    yield value
  elif isinstance(value, list):
    yield from (test for item in value for test in _tests_in(item, function, depth + 1))
  elif isinstance(value, dict):
    function = _function_in(value) or function
    if not (keys := next((x for x in _PAIR_KEYS if all(k in value for k in x)), None)):
      yield from (test for item in value.values() for test in _tests_in(item, function, depth + 1))
      return
    given, expected = value[keys[0]], value[keys[1]]
    kind = str(value.get("testtype") or value.get("type") or keys[0])
    are_columns = isinstance(given, list) and isinstance(expected, list)
    if not (are_columns and (depth == 0 or keys[0] == "inputs")):
      given, expected = [given], [expected]
    yield from (_Case(*pair, function, kind) for pair in zip(given, expected, strict=False))


def _unpacked(value: Any) -> Any:
  """Returns the JSON text of LiveCodeBench's private tests, without running their pickle."""
  if not (isinstance(value, str) and re.fullmatch(r"eJ[\w+/]{20,}={0,2}", value)):
    return value
  try:
    data = zlib.decompressobj().decompress(base64.b64decode(value), MAX_ROW_CHARACTERS)
    if not data.startswith(b"\x80"):
      return data.decode()
    return next(x for _, x, _ in pickletools.genops(data) if isinstance(x, str))
  except (ValueError, zlib.error, StopIteration):
    raise Unrunnable("its compressed tests are damaged or too long") from None


def _function_in(fields: Mapping[str, Any]) -> str | None:
  metadata = written_data(fields.get("metadata"))
  places = [fields, metadata] if isinstance(metadata, dict) else [fields]
  names = (x.get(key) for x in places for key in ("entry_point", "fn_name", "func_name"))
  return next((name for name in names if name and isinstance(name, str)), None)


def _entry(row: Mapping[str, Any], cases: list[_Case], question: str) -> str:
  """Returns the function under test. Failing a name, cases call the starter code's last one."""
  if name := next((x.function for x in cases if x.function), None) or _function_in(row):
    return name
  defined = re.findall(r"(?m)^[ \t]*def (?!_)(\w+)\(", question)
  return defined[-1] if defined and any(x.is_call for x in cases) else ""


def _calls(cases: list[_Case]) -> list[tuple[list[Any], list[Any]]]:
  """Returns each case's arguments and accepted results."""
  are_wrapped = all(isinstance(x.expected, list) and len(x.expected) == 1 for x in cases)
  calls = []
  for case in cases:
    results = [case.expected, *(case.expected if are_wrapped else ())]  # As APPS often does.
    if not isinstance(case.given, str):
      calls.append((case.given if isinstance(case.given, list) else [case.given], results))
      continue
    try:  # LiveCodeBench writes each argument as a line of JSON.
      arguments = list(map(json.loads, filter(str.strip, case.given.split("\n"))))
    except (ValueError, RecursionError):
      raise Unrunnable(f"the arguments {case.given!r:.40} are not lines of JSON") from None
    with contextlib.suppress(ValueError, TypeError, RecursionError):
      results = [json.loads(case.expected)]
    calls.append((arguments, results))
  return calls


def _reference(row: Mapping[str, Any], example: Example, setup: str) -> str:
  """Returns the row's solution if it is Python, be it a whole program or a function's body."""
  for text in (row.get("code"), row.get("canonical_solution"), example.solution):
    if isinstance(text, str) and text.strip():
      fenced = re.findall(r"(?s)```(?:py\w*)?\n(.*?)```", text)
      code = fenced[-1] if fenced else text
      if "(" in (whole := f"{setup}\n{code}") and sources.parsed(whole):
        return whole
  return ""


def _listed(value: Any) -> list[Any]:
  return value if isinstance(value := written_data(value), list) else []


def _as_lines(value: Any) -> str:
  return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
