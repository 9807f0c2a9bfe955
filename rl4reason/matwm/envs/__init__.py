"""Environments by name. Each family's package is imported only when it is used."""

import importlib

from rl4reason.matwm.config import EnvConfig
from rl4reason.matwm.envs.interface import Env
from rl4reason.runtime.errors import UserError, suggest

_MARL = "Install it with: pip install 'rl4reason[marl]'"
# The module and the maker of each family, and how to get what it imports.
_FAMILIES = {
  "toy": ("toys", "make_toy", ""),
  "smax": ("jax_marl", "Smax", _MARL),
  "mpe": ("jax_marl", "Particles", _MARL),
  "pettingzoo": ("petting_zoo", "PettingZoo", _MARL),
  "meltingpot": ("melting_pot", "MeltingPot", "Install it with: pip install dm-meltingpot"),
  "smac": ("starcraft", "StarCraft", "Install it from https://github.com/oxwhirl/smac"),
}


def is_named(name: object) -> bool:
  """Returns whether `name` has the form FAMILY:NAME, for a family that is known."""
  return isinstance(name, str) and name.partition(":")[0] in _FAMILIES


def make_env(config: EnvConfig) -> Env:
  """Returns the environment that a config names. The caller closes it."""
  if callable(config.name):
    family, name = "pettingzoo", ""
  else:
    family, _, name = config.name.partition(":")
    if family not in _FAMILIES or not name:
      raise UserError(
        f"env.name must be FAMILY:NAME, such as smax:3m, not '{config.name}'. "
        + suggest(family, _FAMILIES)
      )
  module, kind, fix = _FAMILIES[family]
  try:
    return getattr(importlib.import_module(f"{__name__}.{module}"), kind)(name, config)
  except ImportError as error:
    raise UserError(f"The family {family} lacks a package ({error}). {fix}") from error
  except (TypeError, ValueError, AssertionError) as error:
    if not config.options:
      raise
    raise UserError(f"The environment refuses env.options={config.options}: {error}") from error
