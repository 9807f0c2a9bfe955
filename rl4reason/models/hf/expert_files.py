"""Converts between stacks of experts' matrices [experts, out, in] and their forms in files."""

import collections
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from rl4reason.models.architecture import Architecture
from rl4reason.models.hf.families import decoder_family

_STACK = re.compile(r"(.*\.experts)\.(gate|up|down)_proj\.weight")


@dataclasses.dataclass
class _View:
  """A stack that is read on demand, with the methods of a safetensors slice."""

  shape: tuple[int, ...]
  dtype: str
  read: Callable[[slice], np.ndarray]  # Returns the whole matrices of some experts.

  def get_shape(self) -> tuple[int, ...]:
    return self.shape

  def get_dtype(self) -> str:
    return self.dtype

  def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
    return self.read(index[0])[:, *index[1:]]


def as_stacks(arch: Architecture, tensors: dict[str, Any]) -> dict[str, Any]:
  """Returns a folder's lazy tensors with the experts in stacks, whichever form they have there."""
  if not arch.experts:
    return tensors
  found, apart = {}, collections.defaultdict[str, dict[int, Any]](dict)
  for name, tensor in tensors.items():
    if one := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+_proj\.weight)", name):
      apart[f"{one[1]}.{one[3]}"][int(one[2])] = tensor
    elif fused := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
      inputs = arch.experts.width if fused[2] == "down" else arch.width
      for number, part in enumerate(parts := fused[2].split("_")):
        found[f"{fused[1]}.{part}_proj.weight"] = _part(tensor, inputs, number, len(parts))
    else:
      found[name] = tensor
  for name, by_expert in apart.items():
    found[name] = _joined([by_expert[i] for i in range(len(by_expert)) if i in by_expert])
  return found


def as_files_have_them(arch: Architecture, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
  """Returns `arrays` with each stack in the family's own form. A gate needs its up beside it."""
  form, found = decoder_family(arch.family).experts, {}
  for name, x in arrays.items():
    if not (stack := _STACK.fullmatch(name)):
      found[name] = x
    elif form == "apart":
      found |= {f"{stack[1]}.{i}.{stack[2]}_proj.weight": matrix for i, matrix in enumerate(x)}
    elif stack[2] != "up":
      if stack[2] == "gate":
        x = np.concatenate([x, arrays[f"{stack[1]}.up_proj.weight"]], 1)
      # Transformers tells the two forms apart by their shapes, and takes a square as it is.
      x = np.ascontiguousarray(x.mT) if form == "transposed" and x.shape[1] != x.shape[2] else x
      found[f"{stack[1]}.{'gate_up' if stack[2] == 'gate' else 'down'}_proj"] = x
  return found


def _joined(matrices: list[Any]) -> _View:
  shape = (len(matrices), *matrices[0].get_shape()) if matrices else ()
  dtype = matrices[0].get_dtype() if matrices else ""
  return _View(shape, dtype, lambda experts: np.stack([x[:] for x in matrices[experts]]))


def _part(fused: Any, inputs: int, number: int, parts: int) -> _View:
  count, *sides = fused.get_shape()
  is_transposed = sides[-1] != inputs
  rows, columns = sides[::-1] if is_transposed else sides

  def read(experts: slice) -> np.ndarray:
    whole = fused[experts]
    return np.split(whole.mT if is_transposed else whole, parts, 1)[number]

  return _View((count, rows // parts, columns), fused.get_dtype(), read)
