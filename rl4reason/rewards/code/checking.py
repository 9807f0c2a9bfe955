"""Runs a row's tests, in a sandbox of their own, against the model's code in another.

This file's text follows that of `bridge` in the tests' program, so it imports nothing from the
package. The program ends with status 0 only if every test has passed.
"""

import ast
import contextlib
import copy
import importlib
import itertools
import json
import math
import sys
import types
from typing import Any

_MODULES = {"np": "numpy", "pd": "pandas", "plt": "matplotlib.pyplot"}
_MODULES |= {name: name for name in ("numpy", "pandas", "pytest", "scipy", "sympy", "torch")}


def check(link: Any) -> None:
  """Runs the `Suite` that standard input holds as JSON. `link` is the end of a `bridge.Link`."""
  suite, module = types.SimpleNamespace(**json.load(sys.stdin)), types.ModuleType("__main__")
  names = link.names = vars(module)
  names["__name__"] = "setup"  # Its own main guard is not ours to run.
  exec(compile(suite.setup, "<setup>", "exec"), names)
  for source in suite.trusted:
    with contextlib.suppress(Exception):  # It matters only if a test uses it, which then fails.
      exec(source, names)
  defined = link.receive()
  for name in suite.optional:
    if name in names:
      continue
    if name in _MODULES or (name in sys.stdlib_module_names and _is_module(name, suite.scripts)):
      names[name] = importlib.import_module(_MODULES.get(name, name))
    elif name in defined:
      names[name] = link.ask("name", name)
  names |= {name: link.ask("name", name) for name in suite.required}
  entry = eval(suite.entry, names) if suite.entry else None

  for arguments, results in suite.calls:
    found = json.loads(json.dumps(entry(*arguments)))  # type: ignore[misc]
    assert any(_is_close(found, result, suite.tolerance) for result in results)
  if suite.inputs:
    _compare_with_reference(entry, suite)
  names["__name__"], sys.modules["__main__"] = "__main__", module
  for script in suite.scripts:
    _run_script(script, names, entry)


def _is_module(name: str, scripts: list[str]) -> bool:
  return any(f"{name}." in script for script in scripts)


def _compare_with_reference(entry: Any, suite: Any) -> None:
  exec(suite.reference, own := {"__name__": "reference"})
  reference = eval(suite.entry, own)
  for arguments in suite.inputs:
    try:
      expected = reference(*copy.deepcopy(arguments))
    except Exception:  # JSON has no tuples or sets, so the arguments may not be what it takes.
      continue
    assert _is_close(entry(*arguments), expected, suite.tolerance)


def _is_close(found: Any, expected: Any, tolerance: float) -> bool:
  """Compares two results. Where a float is due, any number within the tolerance will do."""
  if isinstance(expected, float) and type(found) in (int, float):
    is_nan = math.isnan(expected) and math.isnan(found)
    return is_nan or math.isclose(found, expected, rel_tol=1e-6, abs_tol=tolerance)
  if isinstance(expected, dict) and isinstance(found, dict) and found.keys() == expected.keys():
    return all(_is_close(found[key], expected[key], tolerance) for key in expected)
  if isinstance(expected, list | tuple) and type(found) is type(expected):
    pairs = zip(found, expected, strict=False)
    return len(found) == len(expected) and all(_is_close(*x, tolerance) for x in pairs)
  return bool(found == expected)


def _run_script(script: str, names: dict[str, Any], entry: Any) -> None:
  """Runs a script, and then the tests that it defines, as unittest or pytest would."""
  for runner in ("unittest", "pytest"):
    if f"{runner}.main" in script:
      importlib.import_module(runner).main = lambda *_, **__: 0  # type: ignore[attr-defined]
  tree = ast.fix_missing_locations(_ComparisonsAsAsserts().visit(ast.parse(script)))
  try:
    exec(compile(tree, "<tests>", "exec"), names)
  except SystemExit as end:
    assert not end.code
  used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
  for node in tree.body:
    if isinstance(node, ast.ClassDef):
      _run_class(names[node.name])
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
      needed, is_unused = len(node.args.args) - len(node.args.defaults), node.name not in used
      is_named = node.name.startswith("test") or node.name == "check"
      asserts = any(isinstance(x, ast.Assert) for x in ast.walk(node))
      is_test = is_named or (is_unused and (asserts or node.name == "main"))
      if is_test and (needed == 0 or hasattr(names[node.name], "pytestmark")):
        _run_function(names[node.name])
      elif needed == 1 and is_unused and entry is not None and is_named:
        _run_function(names[node.name], entry)


class _ComparisonsAsAsserts(ast.NodeTransformer):
  """Turns the statement `f(1) == 2`, which by itself checks nothing, into an assertion."""

  def visit_Expr(self, node: ast.Expr) -> ast.stmt:
    return ast.Assert(node.value) if isinstance(node.value, ast.Compare) else node


def _run_class(kind: type) -> None:
  unittest = sys.modules.get("unittest")
  if unittest and issubclass(kind, unittest.TestCase):
    result = unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(unittest.TestResult())
    assert result.wasSuccessful()
  elif kind.__name__.startswith("Test"):
    for name in (x for x in dir(kind) if x.startswith("test")):
      getattr(instance := kind(), "setup_method", lambda: None)()
      _run_function(getattr(instance, name))


def _run_function(function: Any, *arguments: Any) -> None:
  """Calls a test with each combination of its pytest parameters."""
  choices = []
  for mark in getattr(function, "pytestmark", ()):
    if mark.name in ("skip", "xfail"):
      return
    if mark.name == "parametrize":
      keys, rows = mark.args[:2]
      keys = keys.replace(",", " ").split() if isinstance(keys, str) else keys
      rows = [x.values if hasattr(x, "marks") else x if keys[1:] else [x] for x in rows]
      choices.append([list(zip(keys, row, strict=True)) for row in rows])
  for combination in itertools.product(*choices):
    result = function(*arguments, **dict(itertools.chain(*combination)))
    if isinstance(result, types.CoroutineType):
      result = importlib.import_module("asyncio").run(result)
    assert result is not False
