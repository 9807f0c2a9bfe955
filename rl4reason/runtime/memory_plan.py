"""Whether compiled programs, and the arrays that they work on, fit the devices of a mesh."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from rl4reason.runtime.devices import memory_bytes
from rl4reason.runtime.mesh import Tree, bytes_per_device

_TOO_LARGE = re.compile(r"([\d.]+)([GT])(?: of [\d.]+G hbm|\) exceeds available HBM)")


def verdict(mesh: Mesh, plans: Callable[[], list[dict[str, Any]]]) -> dict[str, Any]:
  """The largest of `plans()`, by their `bytes_per_device`, and whether it `fits`."""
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
  """What a program needs beyond its inputs."""
  stats = program.memory_analysis()
  outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
  return stats.temp_size_in_bytes + stats.generated_code_size_in_bytes + outputs


def memory_breakdown(mesh: Mesh, arrays: Mapping[str, Tree]) -> dict[str, dict[str, Any]]:
  """Each tree's bytes on a device, and how many copies of it the mesh holds."""

  def count(tree: Tree) -> dict[str, Any]:
    whole = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
    return {"bytes": (size := bytes_per_device(tree)), "copies": round(size * mesh.size / whole, 2)}

  return {name: count(tree) for name, tree in arrays.items()}
