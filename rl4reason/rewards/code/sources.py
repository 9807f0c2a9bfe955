"""Reads a row's Python without running it, to tell the response's names from the tests' own."""

import ast
import builtins
import re
import symtable
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

_OF_THE_SOLUTION = "solutions?|submission|answer|main|program|your_\\w+|my_?\\w+"
_IMPORT = re.compile(rf"(?m)^([ \t]*)from \.?(?:{_OF_THE_SOLUTION}) import (\([^)]*\)|.*)")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def parsed(source: str) -> ast.Module | None:
  """Returns the tree of a program, or None if it is not valid Python."""
  try:
    with warnings.catch_warnings(action="ignore"):
      return ast.parse(source)
  except (SyntaxError, ValueError, RecursionError, MemoryError):
    return None


def defines_something(text: Any) -> bool:
  """Returns whether a value is Python code that defines or imports a name."""
  is_likely = isinstance(text, str) and re.search(r"(?m)^(?:def|class|import|from) ", text)
  return bool(is_likely and parsed(text))


def checks_something(text: str) -> bool:
  """Returns whether a text may be a test, as opposed to a name, a number or a formula."""
  return bool(re.search(r"assert|\braise\b|\(.*\) *(?:[=!]=|is )|== *[\w.]+\(|\bdef test", text))


def without_imports_of_the_solution(tests: str) -> str:
  """Removes `from solution import f` and the like, so that `f` is left for the response."""

  def aliases(found: re.Match[str]) -> str:
    renamed = re.findall(r"(\w+) as (\w+)", found[2])
    return found[1] + ("; ".join(f"{new} = {old}" for old, new in renamed) or "pass")

  if module := re.search(rf"(?m)^import ({_OF_THE_SOLUTION})$", tests):
    tests = re.sub(rf"(?<![\w.]){module[1]}\.(?=\w)", "", tests.replace(module[0], "", 1))
  return _IMPORT.sub(aliases, tests)


def free_names(source: str) -> set[str]:
  """Returns the global names that a program reads and never sets."""

  def symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (x for x in table.get_symbols() if x.is_global())
    yield from (x for child in table.get_children() for x in symbols(child))

  try:
    with warnings.catch_warnings(action="ignore"):
      found = list(symbols(symtable.symtable(source, "<tests>", "exec")))
  except (SyntaxError, RecursionError):
    return set()
  bound = {x.get_name() for x in found if x.is_assigned() or x.is_imported()}
  return {x.get_name() for x in found if x.is_referenced()} - bound


def test_with_fixtures(tests: str, *, has_entry: bool) -> str | None:
  """Returns the name of a test that nothing calls, and whose arguments we cannot supply."""
  tree = parsed(tests) or ast.Module([], [])
  used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
  for node in tree.body:
    if isinstance(node, _Function) and node.name.startswith("test") and node.name not in used:
      given = {*re.findall(r"\w+", " ".join(map(ast.unparse, node.decorator_list)))}
      needed = [x for x in node.args.args[: -len(node.args.defaults) or None] if x.arg not in given]
      if len(needed) > (has_entry and "fixture" not in tests):
        return node.name
  return None


def divide(
  tests: str, reference: str, named: Sequence[str], question: str
) -> tuple[list[str], list[str]]:
  """Decides which of the reference solution's names the response must supply.

  A helper with which the tests judge a result, such as `is_same`, stays the reference's. Otherwise
  a response could define it to accept anything.

  Args:
    tests: the row's test code.
    reference: its solution, which may be empty.
    named: the functions under test, if the row names them.
    question: its text, which may mention them.

  Returns:
    The names that the response must define, and the source of the reference's other imports and
    definitions.
  """
  statements = (parsed(reference) or ast.Module([], [])).body
  defined = {x.name: x for x in statements if isinstance(x, _Function | ast.ClassDef)}
  free = free_names(tests)
  used = [name for name in defined if name in free]
  functions = [name for name in used if isinstance(defined[name], _Function)]
  checks = [x for x in ast.walk(parsed(tests) or ast.Pass()) if isinstance(x, ast.Assert)]
  required = {*named} or _under_test(functions, checks, question)
  # Objects cannot be compared across the two programs, so classes are the response's.
  classes = {name for name, node in defined.items() if isinstance(node, ast.ClassDef)}
  required |= {x for x in used if x in classes or _names(defined[x]) & classes}
  if not named:  # A function that is tested by itself is under test too.
    required |= {
      x for check in checks if len(own := _names(check) & {*functions}) == 1 for x in own
    }
  kinds = _Function | ast.Import | ast.ImportFrom | ast.Assign
  kept = [x for x in statements if isinstance(x, kinds) and getattr(x, "name", "") not in required]
  is_needed = any(name not in required and not hasattr(builtins, name) for name in free)
  return sorted(required), list(map(ast.unparse, kept)) if is_needed else []


def _under_test(functions: list[str], checks: list[ast.Assert], question: str) -> set[str]:
  """Returns the functions that the question names, or else the last that judges no other."""
  prose = re.sub(r"(?m)^\s*assert .*", "", question)
  judges = {
    node.func.id
    for check in checks
    for node in ast.walk(check)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and len(node.args) > 1
    if any(_names(argument) & {*functions} for argument in node.args)
  }
  others = [name for name in functions if name not in judges] or functions
  return {x for x in functions if re.search(rf"\b{x}\(|`{x}`", prose)} or {*others[-1:]}


def _names(tree: ast.AST) -> set[str]:
  return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
