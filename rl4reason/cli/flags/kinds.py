"""Describes flags by annotations, and derives them from the fields of a config."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from rl4reason.runtime import settings
from rl4reason.runtime.defaults import is_auto, set_value, value_of
from rl4reason.runtime.errors import UserError


@dataclasses.dataclass(frozen=True)
class Flag:
  """One flag of a command.

  Attributes:
    help: what the flag is for.
    kind: an annotation, as on a config's field. A flag for a sequence may be repeated.
    default: its value when it is left out.
    required: whether it must be given.
    key: the dotted key of a config that it sets, if any.
  """

  help: str
  kind: Any = str
  default: Any = None
  required: bool = False
  key: str | None = None


Flags = dict[str, Flag]
_Config = typing.TypeVar("_Config")


def flags_of(config: Any, helps: Mapping[str, str]) -> Flags:
  """Returns flags that have the types, ranges and defaults of fields of `config`.

  Args:
    config: a dataclass that holds the defaults.
    helps: each flag's help, under its name, or under "name=key" if the field has another name.
  """
  found = {}
  for entry, text in helps.items():
    name, _, key = entry.partition("=")
    key = key or name.replace("-", "_")
    default = value_of(config, key)
    if is_auto(default):  # A run may replace it, so it is not a value that the user gave.
      text, default = text if "(default" in text else f"{text[:-1]} (default: {default}).", None
    found[name] = Flag(text, settings.hint_of(config, key), default, key=key)
  return found


def set_keys(table: Flags, args: Any, config: _Config) -> _Config:
  """Sets the keys of `config` whose flags in `table` were given, and returns `config`."""
  for name in args.given:
    if name in table and (key := table[name].key):
      set_value(config, key, getattr(args, name.replace("-", "_")))
  return config


def to_absl(table: Flags) -> flags.FlagValues:
  """Returns absl's parser for these flags."""
  values = flags.FlagValues()
  for name, flag in table.items():
    options = (flag.kind, *typing.get_args(flag.kind))
    items = [typing.get_args(x)[0] for x in options if typing.get_origin(x) is Sequence]
    is_plain = str in options and not items
    text = flag.help if is_plain else f"{flag.help} Takes {settings.wording(flag.kind)}."
    made: flags.Flag[Any]
    if bool in options:
      made = flags.BooleanFlag(name, flag.default, flag.help)
    elif items:
      parser, default = _Parser(name, items[0]), None if flag.required else flag.default or []
      made = flags.MultiFlag(parser, flags.ArgumentSerializer(), name, default, flag.help)
    else:
      made = flags.Flag(
        _Parser(name, flag.kind), flags.ArgumentSerializer(), name, flag.default, text
      )
    flags.DEFINE_flag(made, values, required=flag.required)
  return values


@dataclasses.dataclass
class _Parser(flags.ArgumentParser[Any]):
  name: str
  kind: Any

  def parse(self, argument: Any) -> Any:
    if settings.fits(argument, self.kind):
      return argument
    if not settings.fits(value := settings.parse(argument, self.kind), self.kind):
      raise UserError(f"--{self.name} must be {settings.wording(self.kind)}, not {argument!r:.80}.")
    return value
