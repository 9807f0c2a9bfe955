"""Marks config values as defaults, so that a run can replace them unless the user has set them."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from rl4reason.runtime import settings

T = TypeVar("T", int, float, str)


class _Int(int): ...


class _Float(float): ...


class _Str(str): ...


def auto(value: T) -> T:
  """Returns `value` marked as a default. It acts like `value`, but `is_auto` recognises it."""
  return {int: _Int, float: _Float, str: _Str}[type(value)](value)


def is_auto(value: Any) -> bool:
  """Returns whether `value` is still a default that `auto` marked."""
  return isinstance(value, _Int | _Float | _Str)


def is_unset(config: Any, key: str) -> bool:
  """Returns whether a dotted key of `config` is None or still an `auto` default."""
  return (value := value_of(config, key)) is None or is_auto(value)


def value_of(config: Any, key: str) -> Any:
  """Returns the value of a dotted key."""
  return functools.reduce(getattr, key.split("."), config)


def set_value(config: Any, key: str, value: Any) -> None:
  """Sets a dotted key in place."""
  *sections, name = key.split(".")
  setattr(functools.reduce(getattr, sections, config), name, value)


def fill_unset(config: Any, keys: Iterable[str], values: Mapping[str, Any]) -> None:
  """Sets, in place, each of the dotted `keys` that is unset and that `values` has."""
  for key in keys:
    if key in values and is_unset(config, key):
      set_value(config, key, values[key])


def fill_from_stored(config: Any, keys: Iterable[str], stored: Mapping[str, Any]) -> None:
  """Gives unset keys the values that a workdir's run began with, from its config.json."""
  values = {key: x for key, x in settings.flatten(stored).items() if x is not None}
  fill_unset(config, keys, values)
