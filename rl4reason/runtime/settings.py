"""Checks, overrides and describes configs, which are trees of dataclasses.

A field's annotation is its whole specification: the type, the choices (`Literal`) and the range
(`Annotated` with a `Rule`). Slotted dataclasses make a mistyped key fail where it is assigned.
"""

import ast
import contextlib
import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from rl4reason.runtime.errors import UserError, suggest


@dataclasses.dataclass(frozen=True)
class Rule:
  """In an `Annotated` field, a condition on the value, with the words that an error uses for it."""

  wording: str
  holds: Callable[[Any], bool]


@dataclasses.dataclass(frozen=True)
class Parser:
  """In an `Annotated` field, the function that turns a command line's text into the value."""

  parse: Callable[[str], Any]


Count = Annotated[int, Rule("at least 1", lambda n: n >= 1)]
Several = Annotated[int, Rule("at least 2", lambda n: n >= 2)]
Natural = Annotated[int, Rule("at least 0", lambda n: n >= 0)]
Seed = Annotated[int, Rule("from 0 to 2**32 - 1", lambda n: 0 <= n < 2**32)]
Positive = Annotated[float, Rule("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Rule("at least 0", lambda x: x >= 0)]
Share = Annotated[float, Rule("above 0 and at most 1", lambda x: 0 < x <= 1)]
Probability = Annotated[float, Rule("from 0 to 1", lambda x: 0 <= x <= 1)]
Decay = Annotated[float, Rule("at least 0 and below 1", lambda x: 0 <= x < 1)]

_TYPE_WORDS = {
  bool: "true or false",
  int: "a whole number",
  float: "a finite number",
  str: "text",
  types.NoneType: "None",
  Callable: "a function",
  os.PathLike: "a path",
}
_LONGEST_DESCRIBED_LIST = 32
_SECRET, _HIDDEN = "(a secret)", "(text with the digest "
_SECRET_NAME = re.compile(
  r"(?i)(?:^|[-_.])(?:(?:api|access|private|secret|openai)[-_]?key|secret|password|passwd"
  r"|(?:api|access|auth|hf|bearer)[-_]token|^token|credentials?|authorization)$"
)


def check(config: Any, prefix: str = "") -> None:
  """Raises a `UserError` that names the first field whose value its annotation forbids."""
  for name, hint in _hints(config).items():
    value = getattr(config, name)
    if not fits(value, hint):
      raise UserError(f"{prefix}{name} must be {wording(hint)}, not {value!r:.80}.")
    # A user's own dataclass keeps to its annotations as it sees fit.
    if dataclasses.is_dataclass(hint) or is_ours(value):
      check(value, f"{prefix}{name}.")


def copy_sections(config: Any) -> Any:
  """Copies the tree of dataclasses, but not the user's examples, functions and other objects."""
  if not dataclasses.is_dataclass(config) or isinstance(config, type):
    return config
  twin = copy.copy(config)
  for entry in dataclasses.fields(config):
    object.__setattr__(twin, entry.name, copy_sections(getattr(config, entry.name)))
  return twin


def override(config: Any, changes: Mapping[str, Any]) -> None:
  """Sets dotted keys in place. Text is read as the field's type, as a command line gives it.

  A config whose keys are not all fields can take those over in a method `override_part`.
  """
  # Whole sections go first, so that a preset does not undo a change to one of its fields.
  for key in sorted(changes, key=lambda key: key.count(".")):
    if hasattr(config, "override_part") and config.override_part(key, changes[key]):
      continue
    *sections, name = key.split(".")
    owner = config
    for section in sections:
      # Text that is short for a section, as a path is for a Dataset, is spelt out first.
      kinds = [x for x in typing.get_args(_hint(owner, section, key)) if hasattr(x, "named")]
      if kinds and isinstance(getattr(owner, section), str | os.PathLike):
        setattr(owner, section, kinds[0].named(getattr(owner, section)))
      owner = getattr(owner, section)
    value, hint = changes[key], _hint(owner, name, key)
    setattr(owner, name, parse(value, hint) if isinstance(value, str) else value)


class Section(dict[str, Any]):
  """A dataclass as a JSON object, which also knows the default of each field."""

  def __init__(self, values: Mapping[str, Any], fields: Sequence[dataclasses.Field[Any]]) -> None:
    super().__init__(values)
    self._fields = fields

  def __or__(self, more: Any) -> "Section":  # type: ignore[override]
    return Section({**self, **more}, self._fields)

  def at_default(self) -> set[str]:
    """Returns the names of the fields that still have their default values."""
    return {
      x.name
      for x in self._fields
      if self[x.name] == hidden_like(describe(default_of(x)), self[x.name])
    }


def default_of(field: Any) -> Any:
  """Returns a dataclass field's default value, which is made anew if it has a factory."""
  made = field.default_factory is not dataclasses.MISSING
  return field.default_factory() if made else field.default


def without_defaults(described: Any, unless_in: Any = None) -> Any:
  """Returns `described` without the keys that are at their defaults, unless `unless_in` has them.

  A key that a later release adds must not make a stored run look like another.
  """
  if isinstance(described, list):
    olds = itertools.chain(unless_in if isinstance(unless_in, list) else (), itertools.repeat(None))
    return list(map(without_defaults, described, olds))
  if not isinstance(described, dict):
    return described
  old = unless_in if isinstance(unless_in, dict) else {}
  left_out = described.at_default() - old.keys() if isinstance(described, Section) else ()
  return {k: without_defaults(x, old.get(k)) for k, x in described.items() if k not in left_out}


def describe(value: Any, *, is_users: bool = False) -> Any:
  """Returns `value` as JSON that is the same in every process, and that holds no secret.

  A function or a plain object is known by its name here, and by its content in `identity`. Text
  that is passed to the user's own code (`is_users`) could be a key, so only its digest is given.
  """
  if value is None or isinstance(value, bool):
    return value
  if isinstance(value, numbers.Real):
    return int(value) if isinstance(value, numbers.Integral) else float(value)
  if isinstance(value, str | os.PathLike):
    return _hidden(os.fspath(value)) if is_users else str(os.fspath(value))
  if isinstance(value, Mapping):
    return {str(key): _describe_named(key, item, is_users) for key, item in value.items()}
  if isinstance(value, list | tuple):
    if len(value) > _LONGEST_DESCRIBED_LIST:
      return f"{len(value)} items, digest {digest(without_defaults(list(map(describe, value))))}"
    return [describe(item, is_users=is_users) for item in value]
  if isinstance(value, functools.partial):
    arguments = describe({"args": value.args, **value.keywords}, is_users=True)
    return {"function": describe(value.func), **arguments}
  if dataclasses.is_dataclass(value) and not isinstance(value, type):
    fields, is_users = [x for x in dataclasses.fields(value) if x.init], not is_ours(value)
    values = {x.name: _describe_named(x.name, getattr(value, x.name), is_users) for x in fields}
    return Section({"class": type(value).__name__, **values}, fields)
  return getattr(value, "__name__", type(value).__name__)


def is_secret(name: Any, value: Any) -> bool:
  """Returns whether text under this name is a credential, which may change during a run."""
  return isinstance(name, str) and isinstance(value, str) and bool(_SECRET_NAME.search(name))


def hidden_like(stored: Any, described: Any) -> Any:
  """Returns a stored config with its plain text hidden wherever `described` hides that text."""
  if isinstance(stored, dict) and isinstance(described, dict):
    return {key: hidden_like(item, described.get(key)) for key, item in stored.items()}
  if isinstance(stored, list) and isinstance(described, list):
    return list(map(hidden_like, stored, itertools.chain(described, itertools.repeat(None))))
  if not (isinstance(stored, str) and isinstance(described, str)) or stored.startswith(_HIDDEN):
    return stored
  if described == _SECRET:
    return _SECRET
  return _hidden(stored) if described.startswith(_HIDDEN) else stored


def _describe_named(name: Any, value: Any, is_users: bool) -> Any:
  if is_secret(name, value):
    return _SECRET
  # `eval` reads the answer format back from the stored config.
  return describe(value, is_users=is_users and name != "answer_format")


def _hidden(text: str) -> str:
  return f"{_HIDDEN}{digest(text)})"


def is_ours(value: Any) -> bool:
  """Returns whether a value's class is one of this package's, and not the user's own."""
  module = type(value).__module__
  return module.startswith("rl4reason.") and ".config_modules." not in module


def digest(value: Any) -> str:
  """Returns a short fingerprint of JSON data."""
  return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def flatten(described: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
  """Returns nested dicts as one dict with dotted keys."""
  flat = {}
  for name, value in described.items():
    if isinstance(value, Mapping):
      flat.update(flatten(value, f"{prefix}{name}."))
    else:
      flat[prefix + name] = value
  return flat


def hint_of(config: Any, key: str) -> Any:
  """Returns the annotation of the field that a dotted key names."""
  *sections, name = key.split(".")
  return _hint(functools.reduce(getattr, sections, config), name, key)


def _hints(config: Any) -> dict[str, Any]:
  if not dataclasses.is_dataclass(config):
    return {}
  hints = typing.get_type_hints(type(config), include_extras=True)
  return {field.name: hints[field.name] for field in dataclasses.fields(config) if field.init}


def _hint(owner: Any, name: str, key: str) -> Any:
  hints = _hints(owner)
  if name not in hints:
    raise UserError(f"The config has no key '{key}'. {suggest(name, hints) if hints else ''}")
  return hints[name]


def parse(text: str, hint: Any) -> Any:
  """Returns the first reading of `text` that fits `hint`, or the text, for `check` to refuse."""
  if typing.get_origin(hint) is Annotated and isinstance(hint.__metadata__[0], Parser):
    return hint.__metadata__[0].parse(text)
  if isinstance(hint, type) and hasattr(hint, "named"):
    return hint.named(text)
  readings: list[Any] = [None] if text.lower() in ("none", "null") else []
  readings.append(text)
  if (truth := {"true": True, "1": True, "false": False, "0": False}.get(text.lower())) is not None:
    readings.append(truth)
  with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
    readings.append(ast.literal_eval(text))
  readings.append((text,) if text else ())
  return next((reading for reading in readings if fits(reading, hint)), text)


def fits(value: Any, hint: Any) -> bool:
  """Returns whether an annotation allows `value`."""
  origin, args = typing.get_origin(hint), typing.get_args(hint)
  if hint is Any:
    return True
  if origin is Annotated:
    return fits(value, args[0]) and (isinstance(args[1], Parser) or args[1].holds(value))
  if origin is Literal:
    return value in args
  if origin in (typing.Union, types.UnionType):
    return any(fits(value, option) for option in args)
  if origin in (tuple, list, typing.get_origin(typing.Sequence)):
    return isinstance(value, list | tuple) and all(fits(item, args[0]) for item in value)
  if hint in (int, float):
    kind = numbers.Integral if hint is int else numbers.Real
    is_number: bool = isinstance(value, kind) and not isinstance(value, bool)
    return is_number and abs(value) < math.inf
  return isinstance(value, origin or hint)


def wording(hint: Any) -> str:
  """Returns the values that an annotation allows, in words."""
  origin, args = typing.get_origin(hint), typing.get_args(hint)
  if origin is Annotated:
    return wording(args[0]) + (f", {args[1].wording}" if isinstance(args[1], Rule) else "")
  if origin is Literal:
    return f"one of {', '.join(args)}"
  if origin in (typing.Union, types.UnionType):
    return " or ".join(dict.fromkeys(map(wording, args)))
  if origin in (tuple, list, typing.get_origin(typing.Sequence)):
    return f"a list, each item {wording(args[0])}"
  if typing.Protocol in getattr(hint, "__bases__", ()):  # Ours all describe functions.
    return _TYPE_WORDS[Callable]
  return _TYPE_WORDS.get(origin or hint) or f"of type {(origin or hint).__name__}"
