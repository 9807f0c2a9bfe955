"""Turns a step function's memory into JSON and back, exactly and without pickle.

Any value but None, a boolean, an integer or text becomes a list of its kind and its contents.
"""

import base64
import dataclasses
import functools
import io
import weakref
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.collecting.guide import Outcome, Proposal
from rl4reason.collecting.partial import Begun
from rl4reason.data.chats import ToolCall
from rl4reason.data.example import Example, Turn
from rl4reason.data.images import Picture
from rl4reason.methods.step import StageState
from rl4reason.rewards.scoring import ScoredGroup, Scores
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.rollouts.groups import Group, Rollout
from rl4reason.rollouts.responses import Ending, Response
from rl4reason.runtime.errors import TaskError
from rl4reason.sampling.decoding.requests import Request

_MAX_DEPTH = 32
_PARTS = (
  Begun,
  Request,
  Proposal,
  Group,
  Rollout,
  Response,
  Ending,
  Scores,
  Turn,
  ToolCall,
  SamplingConfig,
)
_CLASSES = {kind.__name__: kind for kind in (Outcome, ScoredGroup, *_PARTS)}
# These hold live objects, which training on a group does not need.
_DROPPED = ("environment", "partner", "rng", "trace")


class MemoryCodec:
  """Encodes and decodes one stage's memory. An example is stored as its index in the stage's."""

  def __init__(self, stage: StageState) -> None:
    self._stage = stage
    self._groups = weakref.WeakKeyDictionary[ScoredGroup, Any]()  # Each is encoded only once.

  def encode(self, value: Any, place: str = "run.memory", depth: int = 0) -> Any:
    """Returns `value` as JSON data, or raises a `TaskError` that names what cannot be saved."""

    def inner(item: Any, step: str) -> Any:
      return self.encode(item, place + step, depth + 1)

    if depth > _MAX_DEPTH:
      raise TaskError(f"{place:.80} is nested more than {_MAX_DEPTH} deep, or holds itself.")
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
      return ["key", inner(jax.random.key_data(value), "")]
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not value.dtype.hasobject:
      kind = "jax" if isinstance(value, jax.Array) else "numpy" if np.ndim(value) else "scalar"
      dtype = value.dtype.name if value.dtype.kind == "V" else value.dtype.str  # V is bfloat16's.
      return [kind, dtype, list(value.shape), _as_text(np.asarray(value).tobytes())]
    if value is None or isinstance(value, bool | int | str):
      return value
    if isinstance(value, float):
      return ["float", repr(float(value))]
    if type(value) in (list, tuple):
      return [type(value).__name__, *(inner(x, f"[{n}]") for n, x in enumerate(value))]
    if type(value) is dict:
      return ["dict", *([inner(k, "'s key"), inner(x, f"[{k!r:.40}]")] for k, x in value.items())]
    if isinstance(value, Example) and id(value) in self._indices:
      return ["example", self._indices[id(value)]]
    if isinstance(value, Picture):
      value.load().save(png := io.BytesIO(), "PNG")
      return ["picture", int(value.key), list(value.size), _as_text(png.getvalue())]
    if type(value) not in _CLASSES.values():
      raise TaskError(
        f"{place} is a {type(value).__name__}, which cannot be saved with a checkpoint. Keep only "
        "plain dicts, lists, tuples, numbers, text, arrays, and groups of the run's own examples."
      )
    if isinstance(value, ScoredGroup) and value in self._groups:
      return self._groups[value]
    fields = {x.name: getattr(value, x.name) for x in dataclasses.fields(value) if x.init}
    fields = {name: None if name in _DROPPED else x for name, x in fields.items()}
    shared = {x: [x] for x in ("tokenizer", "collected_for") if fields.pop(x, None) is not None}
    own = {name: inner(x, f".{name}") for name, x in fields.items()}
    encoded = [type(value).__name__, own | shared]
    if isinstance(value, ScoredGroup):
      self._groups[value] = encoded
    return encoded

  def decode(self, encoded: Any) -> Any:
    """Returns the value that `encode` was given."""
    match encoded:
      case ["key", data]:
        return jax.random.wrap_key_data(self.decode(data))
      case ["numpy" | "scalar" | "jax" as kind, dtype, shape, text]:
        array = np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
        return jnp.asarray(array) if kind == "jax" else array[()] if kind == "scalar" else array
      case ["float", text]:
        return float(text)
      case ["list" | "tuple" as kind, *items]:
        return (list if kind == "list" else tuple)(map(self.decode, items))
      case ["dict", *pairs]:
        return {self.decode(key): self.decode(x) for key, x in pairs}
      case ["example", index]:
        return self._stage.examples.examples[index]
      case ["picture", key, size, text]:
        from PIL import Image

        return Picture(key, tuple(size), lambda: Image.open(io.BytesIO(base64.b64decode(text))))
      case ["tokenizer"]:
        return self._stage.model.tokenizer
      case ["collected_for"]:
        return self._stage.config.objective
      case [name, Mapping() as fields]:
        return _CLASSES[name](**{key: self.decode(x) for key, x in fields.items()})
    return encoded

  @functools.cached_property
  def _indices(self) -> dict[int, int]:
    return {id(x): index for index, x in enumerate(self._stage.examples.examples)}


def _as_text(data: bytes) -> str:
  return base64.b64encode(data).decode()
