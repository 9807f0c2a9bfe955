"""Lets tests in one sandbox call a model's code in another.

If they shared a process, that code could read the tests, return an object that equals everything,
or report success itself. Here only plain data crosses, as JSON lines, and other objects stay behind
a handle. The verdict is the exit status of the tests' own process.

This file's text is the start of both programs, so it imports nothing from the package. The tests'
program goes on with the text of `checking`.
"""

import builtins
import collections
import decimal
import fractions
import json
import os
import sys
from typing import IO, Any

_MAX_MESSAGE = 2**24
# LeetCode's judge provides these, so solutions to its problems do not import them.
_USUAL_IMPORTS = """
from typing import *
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import ceil, comb, floor, gcd, inf, isqrt, lcm, log2, sqrt
import bisect, collections, functools, heapq, itertools, math, re, string, sys
"""
_SEQUENCES = {x.__name__: x for x in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {x.__name__: x for x in (collections.Counter, collections.OrderedDict, dict)}
_WRITTEN = {x.__name__: x for x in (complex, decimal.Decimal, fractions.Fraction)}
_OPERATIONS: dict[str, Any] = {x.__name__: x for x in (getattr, setattr, bool, len, list, str)}


class Handle:
  """Stands for an object of the model's code. It equals nothing but itself."""

  def __init__(self, link: "Link", number: int) -> None:
    vars(self).update(_link=link, _number=number)

  def __call__(self, *args: Any, **keywords: Any) -> Any:
    result, after = self._link.ask("call", self, args, keywords)
    for own, changed in zip(args, after, strict=True):  # The function may work in place.
      if type(own) is type(changed) and isinstance(own, list | dict | set) and own != changed:
        own.clear()
        getattr(own, "extend" if isinstance(own, list) else "update")(changed)
    return result

  def __getattr__(self, name: str) -> Any:
    return self._link.ask("getattr", self, name)

  def __setattr__(self, name: str, value: Any) -> None:
    self._link.ask("setattr", self, name, value)

  def __bool__(self) -> bool:
    return bool(self._link.ask("bool", self))

  def __len__(self) -> int:
    return self._link.ask("len", self)

  def __iter__(self) -> Any:
    return iter(self._link.ask("list", self))

  def __str__(self) -> str:
    return self._link.ask("str", self)


class Link:
  """One end of the connection between the two programs."""

  def __init__(self, descriptor: int, *, owns_objects: bool) -> None:
    self._reader: IO[bytes] = open(descriptor, "rb", closefd=False)  # noqa: SIM115
    self._writer: IO[bytes] = open(descriptor, "wb", closefd=False)  # noqa: SIM115
    self._owns_objects, self._objects = owns_objects, dict[int, Any]()
    self.names: dict[str, Any] = {}  # The program's globals.

  def send(self, value: Any) -> None:
    """Sends a value, with handles in place of the objects that are not plain data."""
    self._writer.write(json.dumps(self._encoded(value)).encode() + b"\n")
    self._writer.flush()

  def receive(self) -> Any:
    """Returns the next value. If the other program has ended, this one fails at once."""
    try:
      return self._decoded(json.loads(self._reader.readline(_MAX_MESSAGE)))
    except Exception:
      os._exit(1)  # No `except` of a test may take this for an expected error.

  def ask(self, operation: str, *args: Any) -> Any:
    """Has the model's program run an operation, and returns its result or raises its error."""
    self.send((operation, *args))
    error, result = self.receive()
    if error:
      kind = getattr(builtins, error, None)
      is_error = isinstance(kind, type) and issubclass(kind, Exception)
      # StopIteration would quietly end a test's loop over `map` or `zip`.
      raise (kind if kind and is_error and "Stop" not in error else RuntimeError)(result)
    return result

  def _encoded(self, value: Any) -> Any:
    if type(value) is Handle:
      return {"handle": value._number}
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
      value = value.tolist()
    if value is None or isinstance(value, bool | float | str):
      return value
    if isinstance(value, int | bytes | bytearray):
      return {"int": hex(value)} if isinstance(value, int) else {"bytes": value.hex()}
    for name, kind in (_SEQUENCES | _MAPPINGS | _WRITTEN).items():
      if isinstance(value, kind):
        items: Any = value.items() if isinstance(value, dict) else value
        return {name: str(value) if name in _WRITTEN else list(map(self._encoded, items))}
    if not self._owns_objects:
      if self.names.get(type(value).__name__) is type(value):  # Such as LeetCode's ListNode.
        return {"object": [type(value).__name__, self._encoded(vars(value))]}
      raise TypeError(f"A test cannot pass {type(value).__name__} to the model's code.")
    self._objects[id(value)] = value
    return {"handle": id(value)}

  def _decoded(self, data: Any) -> Any:
    if not isinstance(data, dict):
      return data
    ((name, content),) = data.items()
    if name == "handle":
      return self._objects.setdefault(content, Handle(self, content))
    if name == "object" and self._owns_objects:
      made = object.__new__(self.names[content[0]])
      vars(made).update(self._decoded(content[1]))
      return made
    if name in ("int", "bytes"):
      return int(content, 16) if name == "int" else bytes.fromhex(content)
    if name in _WRITTEN:
      return _WRITTEN[name](content)
    items = map(self._decoded, content)
    return _MAPPINGS[name](dict(items)) if name in _MAPPINGS else _SEQUENCES[name](items)


def serve(descriptor: int) -> None:
  """Runs the first of the model's programs that compiles, and then answers the tests' calls.

  Standard input holds those programs, and the names that they must define, as JSON.
  """
  link, (programs, required) = Link(descriptor, owns_objects=True), json.load(sys.stdin)
  usual: dict[str, Any] = {}
  if any("class Solution" in program for program in programs):
    exec(_USUAL_IMPORTS, usual)
  else:
    exec("from typing import *", usual)
  names = link.names = {k: x for k, x in usual.items() if k not in required}
  names["__name__"] = "solution"
  for program in programs:
    try:
      code = compile(program, "<solution>", "exec")
    except SyntaxError:
      continue
    exec(code, names)
    break
  for name in required:
    if name not in names and hasattr(names.get("Solution"), name):
      names[name] = getattr(names["Solution"](), name)
  link.send(list(names))
  result: Any
  while True:
    operation, *args = link.receive()
    try:
      if operation == "call":
        result = args[0](*args[1], **args[2]), args[1]
      else:
        result = names[args[0]] if operation == "name" else _OPERATIONS[operation](*args)
      link.send((None, result))
    except Exception as error:
      built_in = next(x for x in type(error).__mro__ if x.__module__ == "builtins")
      link.send((built_in.__name__, str(error)))
