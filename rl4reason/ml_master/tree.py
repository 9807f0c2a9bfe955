"""The search's rules: which node is expanded next, when a rollout ends, and what it backs up.

A tree is a function of its results in the order that they came, so a journal rebuilds it.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import field
from typing import Literal

from rl4reason.runtime.settings import Count, Natural, NonNegative

Action = Literal["draft", "debug", "improve"]

_FIRST_C, _LAST_C, _C_STEP = 1.414, 0.5, 0.01


@dataclasses.dataclass(slots=True)
class TreeConfig:
  """The shape of the tree, and the rules that end a rollout."""

  drafts: Count = 5
  improvements: Count = 3  # Children of a working node. A buggy one has one.
  threshold: NonNegative = 1e-4  # The least gain that counts, in the metric's own units.
  failures: Natural = 3  # Improvements that may fail before a rollout ends.
  debug_depth: Count = 3  # A rollout ends after this many attempts to debug a script.
  terminal_debug_depth: Count = 20  # A node is given up after this many.
  backup: Literal["rollout", "node"] = "rollout"  # As the paper's code, or as its text.


@dataclasses.dataclass(frozen=True)
class Result:
  """A script, with what happened when it ran."""

  plan: str = ""
  code: str = ""
  output: str = ""
  fault: str | None = None  # Why it is buggy.
  metric: float | None = None  # On validation data. None exactly if it is buggy.


@dataclasses.dataclass(eq=False)
class Node:
  """One script in the tree, with the statistics that UCT needs."""

  number: int  # The root's is 0.
  parent: "Node | None" = None
  result: Result = Result()
  children: list["Node"] = field(default_factory=list)
  visits: int = 0
  reward: float = 0.0
  reserved: int = 0  # Children that are being made.
  baseline: "Node | None" = None  # The best node on its path.
  failures: int = 0
  goes_on: bool = False
  is_repaired: bool = False
  is_terminal: bool = False

  @property
  def is_buggy(self) -> bool:
    return self.result.fault is not None

  @property
  def next_action(self) -> Action:
    return "draft" if self.parent is None else "debug" if self.is_buggy else "improve"

  @property
  def debug_depth(self) -> int:
    return next(n for n, x in enumerate(self.path()) if not (x.parent and x.parent.is_buggy))

  def path(self) -> Iterator["Node"]:
    """Yields this node and its ancestors, up to the root."""
    node: Node | None = self
    while node:
      yield node
      node = node.parent

  def uct(self, exploration: float) -> float:
    """Returns the node's mean reward plus its exploration bonus."""
    if not (self.visits and self.parent):
      return math.inf
    bonus = exploration * math.sqrt(math.log(self.parent.visits) / self.visits)
    return self.reward / self.visits + bonus


def exploration(nodes: int, budget: int, config: TreeConfig) -> float:
  """Returns UCT's exploration constant, which decays as the budget is used."""
  start = min(config.drafts * config.improvements**2, round(0.3 * budget))
  if nodes > round(0.7 * budget):
    return _LAST_C
  return max(_LAST_C, _FIRST_C - _C_STEP * max(0, nodes - start))


class Tree:
  """The search tree. A worker calls `reserve`, then `add` or `release`, holding a lock."""

  def __init__(self, config: TreeConfig, budget: int, *, lower_is_better: bool) -> None:
    self._config, self._budget, self.lower_is_better = config, budget, lower_is_better
    self.nodes = [Node(0)]
    self.best: Node | None = None
    self._heads: list[Node] = []  # The last nodes of the rollouts that go on.

  def reserve(self) -> Node | None:
    """Returns the node to expand next, or None if every draft is held or used up."""
    waiting = (head for head in self._heads if not head.reserved)
    if parent := next(waiting, None) or self._select():
      parent.reserved += 1
    return parent

  def release(self, parent: Node) -> None:
    """Gives back a reserved parent for which no child was made."""
    parent.reserved -= 1

  def add(self, parent: Node, result: Result) -> Node:
    """Adds a parent's new child, backs up any reward, and returns the child."""
    node = Node(len(self.nodes), parent, result, baseline=parent.baseline)
    parent.reserved = max(0, parent.reserved - 1)  # A journal's nodes were never reserved.
    parent.children.append(node)
    self.nodes.append(node)
    is_record = not node.is_buggy and (not self.best or self._gain(node, self.best) > 0)
    beats_another, self.best = is_record and bool(self.best), node if is_record else self.best
    ends = self._judge(node)
    self._heads = [x for x in self._heads if x is not parent] + [node] * (not ends)
    if self._config.backup == "node":
      self._back_up(node, is_record + parent.is_buggy + node.is_terminal)
    elif ends:
      self._back_up(node, 1 + beats_another)
    if ends:
      self._close(node)
    return node

  def _select(self) -> Node | None:
    root = self.nodes[0]
    if not self._is_full(root):
      return root
    held = {[*x.path()][-2] for x in self.nodes[1:] if x.reserved or x in self._heads}
    has_room: set[Node] = set()
    for x in reversed(self.nodes):
      if not x.is_terminal and (not self._is_full(x) or not has_room.isdisjoint(x.children)):
        has_room.add(x)
    node, c = root, exploration(len(self.nodes) - 1, self._budget, self._config)
    while choices := [x for x in node.children if x in has_room and x not in held]:
      if not (self._is_full(node) or node.is_repaired or node.goes_on):
        break
      node = max(choices, key=lambda x: x.uct(c))
    return None if node is root else node

  def _is_full(self, node: Node) -> bool:
    limits = {"draft": self._config.drafts, "improve": self._config.improvements, "debug": 1}
    return len(node.children) + node.reserved >= limits[node.next_action]

  def _gain(self, node: Node, other: Node) -> float:
    assert node.result.metric is not None and other.result.metric is not None
    return (-1 if self.lower_is_better else 1) * (node.result.metric - other.result.metric)

  def _judge(self, node: Node) -> bool:
    """Updates a new node's baseline and flags, and returns whether its rollout ends there."""
    config, baseline = self._config, node.baseline
    if node.is_buggy:
      node.is_terminal = node.debug_depth >= config.terminal_debug_depth
      return node.is_terminal or node.debug_depth >= config.debug_depth
    if not baseline or self._gain(node, baseline) >= config.threshold:
      node.baseline = node
    elif baseline.failures < config.failures:
      baseline.failures += 1
    else:
      node.is_terminal = True
    node.goes_on = not node.is_terminal
    return node.is_terminal or bool(node.parent and node.parent.is_buggy)

  def _back_up(self, node: Node, reward_if_working: float) -> None:
    for x in node.path():
      x.visits += 1
      x.reward += -1 if node.is_buggy else reward_if_working

  def _close(self, node: Node) -> None:
    is_repair = not node.is_buggy
    for x in [*node.path()][1:-1]:
      is_repair &= x.is_buggy
      x.failures, x.goes_on, x.is_repaired = 0, node.goes_on, x.is_repaired or is_repair
