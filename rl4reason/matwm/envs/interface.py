"""What MATWM needs of an environment. N is the number of agents, and A that of actions."""

import abc
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import flax.struct
import jax
import numpy as np

from rl4reason.runtime.errors import UserError

# For each part of an observation: the keys that lead to it, its count of numbers, and for a
# discrete part each number's first value and count of values.
Layout = list[dict[str, Any]]

MAX_VECTOR = 65_536


def layout_of(space: Any, path: tuple[Any, ...] = ()) -> Layout:
  """Returns the layout of a Gymnasium space, which may nest `Dict` and `Tuple` spaces."""
  kind = type(space).__name__
  if kind in ("Dict", "Tuple"):
    parts = space.spaces.items() if kind == "Dict" else enumerate(space.spaces)
    return [x for key, part in parts if key != "action_mask" for x in layout_of(part, (*path, key))]
  if kind in ("Box", "MultiBinary"):
    return [{"path": list(path), "size": int(np.prod(space.shape))}]
  if kind in ("Discrete", "MultiDiscrete"):
    counts = np.ravel(space.n if kind == "Discrete" else space.nvec).tolist()
    starts = np.ravel(space.start).tolist()
    return [{"path": list(path), "size": len(counts), "counts": counts, "starts": starts}]
  raise UserError(
    f"MATWM cannot observe a {kind} space. It reads Box, Discrete, MultiDiscrete and MultiBinary "
    "spaces, and any Dict or Tuple of those."
  )


def width_of(layout: Layout) -> int:
  """Returns the length of the vectors that `flatten` makes."""
  return sum(sum(part["counts"]) if "counts" in part else part["size"] for part in layout)


def flatten(layout: Layout, observation: Any) -> np.ndarray:
  """Returns an observation as one vector, with each discrete value as a one-hot.

  Raises `ValueError`, `TypeError` or `LookupError` if the observation does not fit the layout.
  """
  pieces = []
  for part in layout:
    value = observation
    for key in part["path"]:
      value = value[key]
    numbers = np.asarray(value, np.float32).reshape(part["size"])
    if "counts" not in part:
      pieces.append(numbers)
      continue
    for number, start, count in zip(numbers, part["starts"], part["counts"], strict=True):
      pieces.append(np.arange(start, start + count) == number)
      if not pieces[-1].any():
        raise ValueError(f"{number:g} is not from {start} to {start + count - 1}")
  return np.concatenate(pieces, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class Spec:
  """The shapes of a team's observations and actions."""

  agents: tuple[str, ...]
  observation: tuple[int, ...]  # (features,) or (side, side, colours)
  action_counts: tuple[int, ...]
  has_wins: bool = False
  # Each agent's `layouts.Layout` as JSON, if some observations are not plain arrays.
  layouts: tuple[str, ...] = ()

  @classmethod
  def from_json(cls, stored: Mapping[str, Any]) -> "Spec":
    """Returns the spec that a checkpoint stored."""
    fields: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
    return cls(**fields)

  def fits(self, other: "Spec") -> bool:
    """Returns whether a team that was built for one spec can play under the other."""
    return dataclasses.replace(self, has_wins=other.has_wins) == other

  @classmethod
  def of(
    cls, shapes: Mapping[str, Sequence[int]], spaces: Mapping[str, Any], image_size: int | None
  ) -> "Spec":
    """Builds a spec from each agent's observation shape and action space."""
    for agent, space in spaces.items():
      if type(space).__name__ != "Discrete":
        raise UserError(
          f"MATWM needs one discrete action a step, but {agent} has a {type(space).__name__} "
          "space. Many environments have a switch, such as continuous=False, for env.options."
        )
    if image_size:
      observation = image_size, image_size, (*next(iter(shapes.values())), 1)[2]
      return cls(tuple(spaces), observation, tuple(int(x.n) for x in spaces.values()))
    if (longest := max(map(math.prod, shapes.values()))) > MAX_VECTOR:
      raise UserError(
        f"An observation has {longest:,} numbers, and a vector may have {MAX_VECTOR:,}. "
        "An image is uint8, of height x width x 1 or 3 colours."
      )
    return cls(tuple(spaces), (longest,), tuple(int(x.n) for x in spaces.values()))

  @property
  def size(self) -> int:
    return len(self.agents)

  @property
  def actions(self) -> int:
    return max(self.action_counts)

  @property
  def is_image(self) -> bool:
    return len(self.observation) == 3

  @property
  def dtype(self) -> type[np.generic]:
    return np.uint8 if self.is_image else np.float32

  @property
  def exists(self) -> np.ndarray:
    """[N, A]: the actions that each agent has at all."""
    return np.arange(self.actions) < np.array(self.action_counts)[:, None]

  def stack(
    self, observations: Mapping[str, Any], legal: Mapping[str, Any]
  ) -> tuple[np.ndarray, np.ndarray]:
    """Observations [N, F] and legal actions [N, A], from the agents' own.

    An agent that is absent sees zeros, and has only action 0.
    """
    seen = np.zeros((self.size, math.prod(self.observation)), self.dtype)
    allowed = self.exists
    for i, agent in enumerate(self.agents):
      own, mask = unwrapped(observations.get(agent))
      if own is not None and self.layouts:
        own = self._flatten(i, observations[agent])
      if own is not None:
        flat = self._flat(agent, np.asarray(own))
        seen[i, : len(flat)] = flat
      if (mask := legal.get(agent) if mask is None else mask) is not None:
        if np.shape(mask) != (count := self.action_counts[i],):
          raise UserError(f"{agent} has {count} actions, but a mask of shape {np.shape(mask)}.")
        allowed[i, :count] = mask
      if own is None or not allowed[i].any():
        allowed[i] = np.arange(self.actions) == 0
    return seen, allowed

  def _flatten(self, number: int, observation: Any) -> np.ndarray:
    try:
      return flatten(json.loads(self.layouts[number]), observation)
    except (LookupError, TypeError, ValueError) as error:
      raise UserError(
        f"The observation of {self.agents[number]} does not fit its space ({error!r}): "
        f"{observation!r:.200}"
      ) from None

  def _flat(self, agent: str, x: np.ndarray) -> np.ndarray:
    if not self.is_image:
      if x.size > self.observation[0] or not np.isfinite(x).all():
        raise UserError(f"{agent} must see up to {self.observation[0]} finite numbers, not {x!r}.")
      return x.ravel()
    if x.dtype != np.uint8 or (*x.shape, 1)[2:3] != self.observation[2:]:
      raise UserError(
        f"{agent} must see a uint8 image with {self.observation[2]} colour(s), "
        f"not {x.dtype} of shape {x.shape}."
      )
    from PIL import Image

    image = Image.fromarray(x.reshape(x.shape[:2]) if self.observation[2] == 1 else x)
    return np.asarray(image.resize((self.observation[0],) * 2, Image.Resampling.BOX)).ravel()


class Outcome(flax.struct.PyTreeNode):
  """What a reset or a step leaves the team with."""

  observations: Any  # [N, F]
  legal: Any  # [N, A]
  rewards: Any  # [N]
  over: Any = False
  continues: Any = True  # False at a true end; true if only time ran out.
  won: Any = False


class Env(abc.ABC):
  """A multi-agent environment.

  One that `compiles` is pure JAX. Any other keeps its own state, and returns None for it.
  """

  spec: Spec
  compiles = False

  @abc.abstractmethod
  def reset(self, key: jax.Array) -> tuple[Any, Outcome]: ...

  @abc.abstractmethod
  def step(self, key: jax.Array, state: Any, actions: Any) -> tuple[Any, Outcome]: ...

  def render(self, state: Any) -> np.ndarray | None:
    """Returns a picture [height, width, 3] of the whole game, if there is one."""
    return None

  def health_features(self) -> dict[str, list[int]]:
    """Returns the indices of the features that give units' health, under names like "enemies"."""
    return {}

  def close(self) -> None:
    return None


def unwrapped(seen: Any) -> tuple[Any, Any]:
  """Returns an observation and its mask, which PettingZoo may give as one dictionary.

  It does the same for their spaces.
  """
  if not isinstance(seen, Mapping):
    return seen, None
  is_wrapper = set(seen.keys()) - {"action_mask"} == {"observation"}
  return seen["observation"] if is_wrapper else seen, seen.get("action_mask")


def seed_of(key: jax.Array) -> int:
  """Returns an integer seed for an environment that takes no JAX key."""
  return int(jax.random.randint(key, (), 1, 2**31 - 1))
