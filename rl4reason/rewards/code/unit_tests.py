"""A reward that runs a row's tests on the code in a response."""

import contextlib
import dataclasses
import functools
import json
import math
import re
import socket
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rl4reason.data.example import Example
from rl4reason.rewards.code.suite import Suite, Unrunnable, suite_of
from rl4reason.rewards.extraction import after_thought
from rl4reason.rewards.protocol import NO_TESTS
from rl4reason.rewards.scoring import Grade
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.settings import digest
from rl4reason.sandbox.programs import Run, Sandbox

_DEFINED = re.compile(r"(?m)^[ \t]*(?:async )?(?:def|class) +(\w+)")
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0")
# Markdown wants a fence on a line of its own, and models also write "Here: ```python".
_FENCE_IN_A_LINE = re.compile(r"(?m)^(?=[^\n`]*[^\s`>])([^\n`]+)(```[\w+]*[ \t\r]*)$")
_TEXT_AFTER_A_FENCE = re.compile(r"(?m)^([ \t]*```)(?=<)")

_FLOAT_TOLERANCE = 1e-6
_CALLED = "The tests called this."
_DO_NOTHING = f"""
def _nothing(*args, _print=print, **keywords):
  _print({_CALLED!r}, flush=True)

class _Nothing:
  def __init__(self, *args, **keywords): pass
  def __getattr__(self, name): return _nothing() or _nothing
"""
# Contest programs start a thread only to get a deeper stack, and the sandbox allows none.
_WITHOUT_THREADS = """
import threading
threading.Thread.start, threading.Thread.join = lambda self: self.run(), lambda *_, **__: None
exec(compile({!a}, "<program>", "exec"), {{"__name__": "__main__"}})
"""
_FLAWS: dict[str, str | None] = {}  # What `_flaw` has found, by the digest of a suite.


def program_in(response: Response, names: Collection[str]) -> str:
  """Returns the fenced block that is most likely the program, or else the text before any fence.

  Args:
    response: only what follows its thought is searched.
    names: the functions that the program must define. Without any, it must read its input.
  """
  text = _FENCE_IN_A_LINE.sub(_on_its_own_line, after_thought(response.text))
  text = _TEXT_AFTER_A_FENCE.sub("\\1\n", text)
  ranked: list[tuple[bool, bool, bool, int, str]] = []
  for fence in (x for x in _markdown().parse(text) if x.type == "fence"):
    code, language = fence.content, fence.info.strip().lower()
    is_tagged = bool(re.match(r"py(?:thon)?3?\b", language))
    fits = bool({*names} & {*_DEFINED.findall(code)} if names else _READS_INPUT.search(code))
    is_closed = fence.map[1] - fence.map[0] == len(re.findall(r"[^\n]*\n|[^\n]+", code)) + 2
    # A lone fence may also close a block that the prompt opened.
    is_whole = is_closed or (response.finish != "length" and (is_tagged or fits))
    if is_whole and (is_tagged or not language):
      ranked.append((fits, is_tagged, "(" in code, len(ranked), code))
  return max(ranked)[-1] if ranked else re.split(r"(?m)^[ \t]*```", text, maxsplit=1)[0]


def _on_its_own_line(found: re.Match[str]) -> str:
  """Breaks the line before a fence. After a list's marker, the fence keeps its column."""
  is_item = re.fullmatch(r"\s*(?:[-*+]|\d+[.)]) +", found[1])
  return f"{found[1]}\n{' ' * len(found[1]) if is_item else ''}{found[2]}"


@functools.cache
def _markdown() -> Any:
  """Returns a parser of fences alone, which then takes one at any indent."""
  from markdown_it import MarkdownIt

  return MarkdownIt("zero").enable(["fence", "blockquote"]).disable("inline")


@dataclasses.dataclass(slots=True)
class UnitTests:
  """Gives 1 if the response's Python code passes all of the row's tests, and else 0.

  The tests may be asserts, unittest or pytest code, calls with their results, or pairs of a
  standard input and its output. They never enter the process that runs the response's code.

  Attributes:
    sandbox: the limits on each program. Every pair of an input and an output is one program.
  """

  sandbox: Sandbox = dataclasses.field(
    default_factory=lambda: Sandbox(seconds=10.0, output_bytes=2**22)
  )

  concurrent, needs_answer = True, False

  def __call__(self, example: Example, response: Response) -> Grade:
    if not (suite := _runnable_suite(example)):
      return Grade(0, "unscored")
    if not (code := program_in(response, suite.required or suite.optional)).strip():
      return Grade(0, "no_answer")
    if suite.calls_functions and (status := _status(*self._run_both(code, suite))) != "right":
      return Grade(0, status)
    program = _WITHOUT_THREADS.format(code) if "threading" in code else code
    for given, expected in suite.streams:
      run = self.sandbox.run(program, given, keeps_stderr=False)
      if run.status != "ok" or not _same_output(run.output, expected):
        return Grade(0, run.status if run.status in ("timeout", "error") else "wrong")
    # Training tries only a sample of the rows in advance, so a pass is believed only now.
    return Grade(0, "error") if self._flaw(suite) else Grade(1)

  def can_grade(self, example: Example) -> bool:
    """Returns whether the example has tests that fail a program which does nothing."""
    return self.why_ungradable(example) is None

  def may_grade(self, example: Example) -> bool:
    """Returns whether the example has any tests. It refuses a machine without a sandbox."""
    self.sandbox.check()
    return _runnable_suite(example) is not None

  def why_ungradable(self, example: Example) -> str | None:
    """Returns what is wrong with an example's tests, or None if they are sound."""
    self.sandbox.check()
    try:
      return self._flaw(suite) if (suite := suite_of(example)) else NO_TESTS
    except Unrunnable as cause:
      return str(cause)

  def reference_response(self, example: Example) -> str | None:
    """Returns the example's solution as a response, if that is Python."""
    suite = _runnable_suite(example)
    return f"````python\n{suite.reference}\n````" if suite and suite.reference else None

  def _flaw(self, suite: Suite) -> str | None:
    """Runs a suite on functions that do nothing, and says why it proves nothing if so."""
    passes = "a program that does nothing passes its tests"
    if not suite.calls_functions:
      return None if any(expected.strip() for _, expected in suite.streams) else passes
    if (key := digest(repr(suite))) not in _FLAWS:
      names = [*suite.required, *suite.optional]
      idle = "".join(f"{x} = {'_Nothing' if x[0].isupper() else '_nothing'}\n" for x in names)
      tests, code = self._run_both(_DO_NOTHING + idle, suite)
      if _status(tests, code) in ("timeout", "error"):
        return None  # This may be the machine's doing, and so is not remembered.
      cause = tests.output.strip().rpartition("\n")[2]
      unused = "its tests never call the response's code" + f" ({cause!r:.200})" * bool(cause)
      _FLAWS[key] = (
        unused if _CALLED not in code.output else passes if tests.status == "ok" else None
      )
    return _FLAWS[key]

  def _run_both(self, code: str, suite: Suite) -> tuple[Run, Run]:
    """Runs the tests and the code in a sandbox each, and returns the runs in that order."""
    runs: dict[str, Run] = {}

    def run(source: str, call: str, end: socket.socket, given: Any) -> None:
      with end:  # Closing it tells the other side that this one has ended.
        program = f"{source}\n{call.format(end.fileno())}"
        runs[call] = self.sandbox.run(program, json.dumps(given, default=str), fds=[end.fileno()])

    ours, theirs = socket.socketpair()
    serve, check = "serve({})", "check(Link({}, owns_objects=False))"
    given = [f"{suite.setup}\n{code}", code], suite.required
    solution = threading.Thread(
      target=run, args=(_text("bridge"), serve, theirs, given), daemon=True
    )
    solution.start()
    run(_text("bridge") + _text("checking"), check, ours, vars(suite) | {"streams": []})
    solution.join()
    return runs[check], runs.get(serve, Run("error", ""))


def _runnable_suite(example: Example) -> Suite | None:
  try:
    return suite_of(example)
  except Unrunnable:
    return None


def _status(tests: Run, code: Run) -> str:
  """Returns the `Grade.status` for the runs of the two programs."""
  if tests.status == "ok":
    return "right"
  return next((x for x in ("error", "timeout") if x in (tests.status, code.status)), "wrong")


@functools.cache
def _text(module: str) -> str:
  return Path(__file__).with_name(f"{module}.py").read_text()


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
