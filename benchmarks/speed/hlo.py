"""Counts the bytes that the kernels of an optimised GPU program move, and its products' FLOPs."""

import collections
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(
  r"^\s*(?:ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(,.*)?$", re.M
)
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "iota", "after-all")
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")
_UPDATE_OPERAND = {"scatter": 2, "dynamic-update-slice": 1}  # These write in place.


class Instruction(NamedTuple):
  """One line of a computation."""

  name: str
  result: str  # Its type.
  opcode: str
  operands: list[str]
  attributes: str

  @property
  def size(self) -> int:
    """The bytes of its result, without a library's workspace."""
    arrays = _ARRAY.findall(self.result)
    if self.opcode == "custom-call":
      arrays = [x for x in arrays if x[1] != "8"]
    return sum(math.prod(_numbers(shape)) * int(bits or 8) // 8 for _, bits, shape in arrays)

  @property
  def shape(self) -> list[int]:
    """The shape of its first result."""
    return _numbers(_ARRAY.findall(self.result)[0][2])

  @property
  def source(self) -> str:
    """The names of the JAX functions and Flax modules that it comes from."""
    return "".join(re.findall(r'op_name="(.*?)"', self.attributes))

  def called(self, key: str) -> list[str]:
    """Returns the computations that an attribute such as "body" names."""
    found = re.search(rf"{key}=(\{{.*?\}}|%[\w.-]+)", self.attributes)
    return re.findall(r"%([\w.-]+)", found[1]) if found else []


Computation = dict[str, Instruction]
Trips = Callable[[Instruction], float]  # Says how often a loop with a traced length runs.


class Program:
  """The text of an optimised program. Of two branches it takes the true one, unless it is top-k."""

  def __init__(self, text: str) -> None:
    self._computations: dict[str, Computation] = {}
    for part in text.split("\n\n"):
      if header := re.match(r"\s*(ENTRY )?%([\w.-]+) ", part):
        self._computations["" if header[1] else header[2]] = {
          name: Instruction(name, result, opcode, re.findall(r"%([\w.-]+)", operands), rest)
          for name, result, opcode, operands, rest in _INSTRUCTION.findall(part)
        }

  def traffic(self, trips: Trips) -> collections.Counter[int]:
    """Returns the bytes that are read and written, by the size of the array that they belong to."""
    moved = collections.Counter[int]()
    for kernel, own, times in self._kernels("", trips, 1):
      sizes = [own[name].size for name in kernel.operands]
      if kernel.opcode == "fusion":
        inside = self._computations[kernel.called("calls")[0]]
        inputs = [x for x in inside.values() if x.opcode == "parameter"]
        parts = [(x.size, min(x.size, _bytes_read(x, inside))) for x in inputs]
        parts += _written(list(inside.values())[-1], inside)
      elif kernel.opcode in _UPDATE_OPERAND:
        parts = _written(kernel, own)
      else:
        parts = [(size, size) for size in (*sizes, kernel.size)]
      for size, count in parts:
        moved[size] += round(times * count)
    return moved

  def products(self, trips: Trips) -> Iterator[tuple[str, float]]:
    """Yields the dtype of the operands and the FLOPs of each product, outside cuDNN's attention."""
    for kernel, own, times in self._kernels("", trips, 1):
      for x, among in self._within(kernel, own):
        if x.opcode == "dot" or "__cublas" in x.attributes:
          axes = re.search(r"lhs_contracting_dim\w*\W+([\d,\" ]*)", x.attributes)
          assert axes
          left = among[x.operands[0]]
          depth = math.prod(left.shape[i] for i in _numbers(axes[1]))
          yield left.result.partition("[")[0], 2 * times * math.prod(x.shape) * depth

  def _within(self, x: Instruction, own: Computation) -> Iterator[tuple[Instruction, Computation]]:
    yield x, own
    for name in x.called("calls"):
      for inner in self._computations[name].values():
        yield from self._within(inner, self._computations[name])

  def _kernels(
    self, name: str, trips: Trips, times: float
  ) -> Iterator[tuple[Instruction, Computation, float]]:
    """Yields each kernel, its computation, and how often it runs."""
    for x in (own := self._computations[name]).values():
      if x.opcode == "while":
        known = re.search(r'known_trip_count":\{"n":"(\d+)', x.attributes)
        count = int(known[1]) if known else trips(x)
        yield from self._kernels(x.called("body")[0], trips, times * count)
      elif x.opcode == "conditional":
        first, *_, last = x.called("branch_computations") or [
          *x.called("false_computation"),
          *x.called("true_computation"),
        ]
        is_top_k = any('{"n":"31"}' in y.attributes for y in self._computations[last].values())
        yield from self._kernels(first if is_top_k else last, trips, times)
      elif x.opcode == "call":
        yield from self._kernels(x.called("to_apply")[0], trips, times)
      elif x.opcode not in _FREE and not x.opcode.endswith("-done"):
        yield x, own, times


def _bytes_read(x: Instruction, inside: Computation) -> int:
  """Returns how much of a fusion's input its users read."""
  total = 0
  for user in (y for y in inside.values() if x.name in y.operands):
    is_first = user.operands[0] == x.name
    if user.opcode in ("bitcast", "bitcast-convert"):
      total += _bytes_read(user, inside)
    elif not (is_first and user.opcode in _UPDATE_OPERAND):
      total += user.size if is_first and user.opcode in _PARTIAL_READS else x.size
  return total


def _written(x: Instruction, inside: Computation) -> list[tuple[int, int]]:
  """Returns the size of each array that a kernel's result holds, and the bytes written to it."""
  if x.opcode in ("tuple", "bitcast"):
    return [part for name in x.operands for part in _written(inside[name], inside)]
  index = _UPDATE_OPERAND.get(x.opcode)
  return [(x.size, inside[x.operands[index]].size if index else x.size)]


def _numbers(text: str) -> list[int]:
  return list(map(int, re.findall(r"\d+", text)))
