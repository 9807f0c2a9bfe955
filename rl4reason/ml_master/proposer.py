"""A coder without a model. It draws scripts from a grammar, and knows only what a model is told."""

import json
import re
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, Protocol

from rl4reason.ml_master.coder import Proposal
from rl4reason.ml_master.memory import CoderContext

Choices = dict[str, Any]


class Grammar(Protocol):
  """A space of scripts: families of models, each with options."""

  @property
  def families(self) -> Sequence[str]: ...

  def options(self, family: str) -> Mapping[str, Sequence[Any]]:
    """Returns what may be chosen in a family. The first value of each is its default."""
    ...

  def script(self, choices: Choices) -> str: ...


class Proposer:
  """Drafts each family in turn, and improves a script by changing one option.

  A plan ends in its choices as JSON, so that they can be read back from the journal.
  """

  def __init__(self, grammar: Grammar) -> None:
    self._grammar = grammar

  def __call__(self, brief: CoderContext, seed: int) -> Proposal:
    parent, tried = _choices_in(brief.parent.plan), [_choices_in(x.plan) for x in brief.siblings]
    rng = Random(seed)
    if brief.better:  # It undoes the changes that did not help.
      parent = _choices_in(brief.better.plan) or parent
    # A journal may hold choices from a grammar with other options.
    parent = parent and {k: parent.get(k, x) for k, x in self.plain(parent["family"]).items()}
    plain = [self.plain(family) for family in self._grammar.families]
    if not parent:
      candidates = plain[brief.place :][:1] or [self.random(rng)]
    elif brief.action == "debug" and brief.parent.code != self._grammar.script(parent):
      candidates = [parent]  # The fault is not in the choices.
    elif brief.action == "debug":
      candidates = [x for x in plain if x != parent]
    else:
      options = self._grammar.options(parent["family"]).items()
      candidates = [
        parent | {key: x} for key, values in options for x in values if x != parent[key]
      ]
    choices = rng.choice([x for x in candidates if x not in tried] or candidates or [parent])
    changed = [f"{key} to {x}" for key, x in choices.items() if parent and parent.get(key) != x]
    what = (
      f"Change {changed[0]}" if changed else "Repair it" if parent else f"Try {choices['family']}"
    )
    return Proposal(f"{what}. {json.dumps(choices)}", self._grammar.script(choices))

  def random(self, rng: Random) -> Choices:
    """Returns a random family, with a random value for each of its options."""
    options = self._grammar.options(family := rng.choice(self._grammar.families))
    return {"family": family} | {key: rng.choice(values) for key, values in options.items()}

  def plain(self, family: str) -> Choices:
    """Returns a family's default choices."""
    return {"family": family} | {key: x[0] for key, x in self._grammar.options(family).items()}


def _choices_in(plan: str) -> Choices:
  found = re.search(r'\{"family": .*\}$', plan)
  return json.loads(found[0]) if found else {}
