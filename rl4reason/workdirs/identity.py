"""Digests of a run's inputs, by which resuming, `eval` and `report` tell one run from another.

A workdir's config.json holds them under `inputs`: `data`, `weights`, `server`, and the user's own
`reward`, `guide` and `environment`. Only digests are stored, since the inputs may hold secrets.
"""

import contextlib
import dataclasses
import decimal
import dis
import enum
import functools
import hashlib
import logging
import numbers
import os
import re
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import default_of, is_secret
from rl4reason.workdirs.workdir import Workdir

READ_OTHERWISE = (
  "If the files are as they were, this release reads them otherwise than the run's did. Then use"
)

_MAX_DEPTH = 64
_PLAIN = (str, bytes, numbers.Number, decimal.Decimal, range, re.Pattern, types.NoneType)
_CALLED_IMPLICITLY = ("__call__", "__init__", "__post_init__", "__wrapped__")
_WORDING = {
  "data": "The examples have changed",
  "weights": "The model's weights have changed",
  "server": "The server's address or the model's name has changed",
  "served_model": "The model that the server lists under this name has changed",
}
# A run's own work may move a reward's counters. This maps the digest after it to the one before.
_BEFORE_A_RUN: dict[str, str] = {}

_log = logging.getLogger(__name__)


def code_digest(value: Any) -> str:
  """Returns a digest of a function or an object, with the user's code and values that it uses.

  It covers bytecode, defaults, closures, globals and attributes, but no comment or docstring, and
  no value under a name such as `api_key`. Code of other installed packages counts by its name.
  """
  found = _Digest(skips_secrets=True).of(value)
  return _BEFORE_A_RUN.get(found, found)


def data_digest(value: Any) -> str:
  """Returns a digest of nested containers, arrays and dataclasses, by their whole content."""
  return _Digest(skips_secrets=False).of(value)


@contextlib.contextmanager
def code_digests(parts: Mapping[str, Any]) -> Iterator[dict[str, str]]:
  """Yields each part's `code_digest`. What the block then changes in a part is not an edit."""
  before = {name: code_digest(part) for name, part in parts.items()}
  try:
    yield dict(before)
  finally:
    for name, part in parts.items():
      if (after := code_digest(part)) != before[name]:
        _BEFORE_A_RUN[after] = before[name]


def check_inputs(
  workdir: Workdir, inputs: Mapping[str, str], allow_edits: Collection[str] = (), at: int = 0
) -> dict[str, Any]:
  """Compares `inputs` with those that the workdir's run began with, where it has stored them.

  Args:
    workdir: a claimed workdir, which may be new.
    inputs: digests by name.
    allow_edits: the names that may differ.
    at: how many steps or problems are done, for the record of an edit.

  Returns:
    The entries `inputs` and `edits` for config.json.
  """
  stored = workdir.stored_config()
  old, edits = stored.get("inputs", {}), list(stored.get("edits", ()))
  for name in sorted(old.keys() & inputs.keys()):
    if old[name] == inputs[name]:
      continue
    change = _WORDING.get(name, f"The code or the attributes of the {name} have changed")
    if name not in allow_edits:
      if "kind" in stored:
        flag = "--allow-edits=server" if name in ("server", "served_model") else None
      else:
        flag = None if name == "data" else f"--config.allow_edits={name}"
      way_on = f"responses={workdir.path}" if "kind" in stored else f"fork={workdir.path}"
      raise UserError(
        f"{change} since the run in {workdir.path} began. Undo that, or choose another workdir."
        + f" To go on all the same, add {flag}." * bool(flag)
        + f" {READ_OTHERWISE} --{way_on}" * (name == "data")
      )
    _log.warning("%s. The run goes on, and its config.json records that.", change)
    edits.append({"input": name, "at": at, "before": old[name], "after": inputs[name]})
  return {"inputs": {**old, **inputs}} | ({"edits": edits} if edits else {})


class _Digest:
  """Walks a value in an order that is the same in every process."""

  def __init__(self, *, skips_secrets: bool) -> None:
    self._skips_secrets = skips_secrets
    self._hash = hashlib.sha256()
    self._seen: dict[int, tuple[int, Any]] = {}  # The value is held so that its id stays its own.

  def of(self, value: Any) -> str:
    # The user's code may be installed too, so the packages that the roots come from count as such.
    roots = value if isinstance(value, list) else [value]
    roots = [getattr(x, "func", None) or getattr(x, "function", x) for x in roots]
    self._own_packages = {_package(x) for x in roots} - {"rl4reason", "builtins"}
    self._add(value, 0)
    return self._hash.hexdigest()[:16]

  def _add(self, value: Any, depth: int) -> None:
    if isinstance(value, _PLAIN) or depth > _MAX_DEPTH:
      self._hash.update(_plain_bytes(value) + b"\0")
      return
    for part in self._parts(value):
      self._add(part, depth + 1)
    self._hash.update(b"\1")

  def _parts(self, value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic):
      return [value.tolist()] if value.dtype == object else [value.shape, value.tobytes()]
    if isinstance(value, os.PathLike | enum.Enum):
      return [os.fspath(value) if isinstance(value, os.PathLike) else value.name]
    if isinstance(value, set | frozenset):
      return sorted(map(data_digest, value))
    if type(value) in (tuple, list):
      return list(value) if not self._skips_secrets else self._once(value) or list(value)
    if self._skips_secrets and (reference := self._once(value)):
      return reference
    if isinstance(value, types.CodeType):
      return [(x.opname, x.argval) for x in dis.get_instructions(value) if x.opname != "NOP"]
    if isinstance(value, functools.partial):
      return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
      return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod | property | functools.cached_property):
      return [getattr(value, name, None) for name in ("__func__", "fget", "func")]
    if isinstance(value, dict | types.MappingProxyType):
      return self._named(value)
    if isinstance(value, types.FunctionType | type) and self._is_users(value):
      return self._of_class(value) if isinstance(value, type) else self._of_function(value)
    return self._of_object(value)

  def _once(self, value: Any) -> list[Any]:
    """Returns a reference to a value that was met before, which also ends a cycle."""
    if isinstance(value, tuple):  # Equal tuples may or may not be one object.
      return []
    if id(value) in self._seen:
      return [self._seen[id(value)][0]]
    self._seen[id(value)] = len(self._seen), value
    return []

  def _of_function(self, function: types.FunctionType) -> list[Any]:
    names = _names_in(function.__code__)
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
      with contextlib.suppress(ValueError):  # It has not been assigned yet.
        used[name] = cell.cell_contents
    for name, module in list(used.items()):
      if isinstance(module, types.ModuleType) and self._is_users(module):
        used[name] = {key: x for key, x in vars(module).items() if key in names}
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False))
    return [function.__code__, used, defaults, function.__kwdefaults__, vars(function)]

  def _of_class(self, kind: type) -> list[Any]:
    members = {
      name: member
      for name, member in vars(kind).items()
      if name in _CALLED_IMPLICITLY or not name.startswith(("__", "_abc_"))
    }
    return [members, kind.__bases__]

  def _of_object(self, value: Any) -> list[Any]:
    kind, name = type(value), getattr(value, "__name__", None)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
      return [kind, _chosen_fields(value)]
    if self._is_users(kind) or isinstance(value, types.SimpleNamespace):
      slots = [x for base in kind.__mro__ for x in vars(base).get("__slots__", ())]
      attributes = {x: getattr(value, x, None) for x in slots if not x.startswith("__")}
      items = list(value) if isinstance(value, tuple | list) else []
      return [kind, attributes | getattr(value, "__dict__", {}), items]
    # A decorator of a library, such as functools.cache, may wrap the user's function.
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None
    return [name if isinstance(name, str) else kind.__name__, wrapped]

  def _named(self, values: Mapping[Any, Any]) -> list[Any]:
    keys = sorted(values, key=lambda key: key if isinstance(key, str) else data_digest(key))
    skips = self._skips_secrets
    return [(key, None if skips and is_secret(key, values[key]) else values[key]) for key in keys]

  def _is_users(self, value: Any) -> bool:
    package = _package(value)
    return package in self._own_packages or not _is_library(package)


def _chosen_fields(value: Any) -> dict[str, Any]:
  """Returns a dataclass's arguments. Ours leave out their defaults, so a release may add one."""
  is_ours = _package(value) == "rl4reason"
  chosen = {}
  for field in dataclasses.fields(value):
    if field.init and field.compare:
      given = getattr(value, field.name)
      if not is_ours or isinstance(given, np.ndarray) or given != default_of(field):
        chosen[field.name] = given
  return chosen


def _names_in(code: types.CodeType) -> set[str]:
  inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
  return {name for name in code.co_names if not name.startswith("__")}.union(*inner)


def _package(value: Any) -> str:
  is_module = isinstance(value, types.ModuleType)
  module = str(value.__name__ if is_module else getattr(value, "__module__", None) or "builtins")
  return "__main__" if ".config_modules." in module else module.partition(".")[0]


@functools.cache
def _is_library(package: str) -> bool:
  if package == "__main__":
    return False
  if package == "rl4reason" or package in sys.stdlib_module_names:
    return True
  module = sys.modules.get(package)
  place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
  return place.startswith(sysconfig.get_path("stdlib")) or "-packages" + os.sep in place


def _plain_bytes(value: Any) -> bytes:
  if isinstance(value, bytes):
    return value
  if isinstance(value, re.Pattern):
    return ascii((value.pattern, value.flags)).encode()
  if isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer()):
    return hex(int(value)).encode()  # Python refuses to print long decimal numbers.
  if isinstance(value, str):
    return b"'" + value.encode(errors="surrogatepass")
  return str(value if isinstance(value, _PLAIN) else type(value).__name__).encode()


def check_hosts_agree(value: object, what: str) -> None:
  """Refuses a call whose inputs differ between hosts, which would mix unrelated shards."""
  if hosts.count() > 1 and len(set(hosts.gather(data_digest(value)))) > 1:
    raise UserError(
      f"The hosts passed different {what}. Give every host the whole batch, in the same order; "
      "the library splits it over the devices."
    )
