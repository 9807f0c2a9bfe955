"""Estimates whether compiled programs and their arrays fit in the memory of a mesh's devices."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from rl4reason.devices.mesh import Tree, bytes_per_device
from rl4reason.devices.properties import memory_bytes

_TOO_LARGE = re.compile(r"([\d.]+)([GT])(?: of [\d.]+G hbm|\) exceeds available HBM)")


def verdict(mesh: Mesh, plans: Callable[[], list[dict[str, Any]]]) -> dict[str, Any]:
  """Reports whether the most demanding of a run's memory plans fits on a device.

  Args:
    mesh: the devices.
    plans: compiles the run's programs, and returns plans that each have `bytes_per_device`.

  Returns:
    The largest plan, with the keys `fits`, `mesh` and `device_bytes` added. If the compiler refused
    a program as too large, the key `refused` holds its message.
  """
  try:
    found = plans()
  except jax.errors.JaxRuntimeError as error:
    # The compiler refuses a program that alone is too large, and says how large.
    if not (used := _TOO_LARGE.search(str(error))):
      raise
    size = int(float(used[1]) * 2 ** (30 if used[2] == "G" else 40))
    reason = str(error).partition("\n")[0][:300]
    found = [{"bytes_per_device": size, "concurrent_rows": None, "refused": reason}]
  worst, limit = max(found, key=lambda plan: plan["bytes_per_device"]), memory_bytes(mesh)
  fits = worst["bytes_per_device"] <= limit and "refused" not in worst
  return {"fits": fits, "mesh": dict(mesh.shape), "device_bytes": limit} | worst


def added_bytes(program: Any) -> int:
  """Returns the bytes that a compiled program needs on each device, beyond those of its inputs."""
  stats = program.memory_analysis()
  outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
  return stats.temp_size_in_bytes + stats.generated_code_size_in_bytes + outputs


def memory_breakdown(mesh: Mesh, arrays: Mapping[str, Tree]) -> dict[str, dict[str, Any]]:
  """Returns each named tree's `bytes` on one device, and how many `copies` of it the mesh holds."""

  def count(tree: Tree) -> dict[str, Any]:
    whole = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
    return {"bytes": (size := bytes_per_device(tree)), "copies": round(size * mesh.size / whole, 2)}

  return {name: count(tree) for name, tree in arrays.items()}
