"""Describes TPU slices to the compiler, so that programs can be compiled without the hardware."""

import importlib.util
import math
import os
import re
from typing import Any

import jax
from jax.experimental import topologies

from rl4reason.runtime.errors import UserError

# For each TPU generation: its name in TPU_ACCELERATOR_TYPE, a slice's axes, and a chip's cores.
_GENERATIONS = {
  "v4": ("v4", 3, 2),
  "v5e": ("v5litepod", 2, 1),
  "v5p": ("v5p", 3, 2),
  "v6e": ("v6e", 2, 1),
}
_MAX_CHIPS = 8960


def compile_only_devices(topology: str) -> list[Any]:
  """Returns the devices of a slice such as "v5e:8x8". They can be compiled for, but run nothing."""
  generation, _, grid = topology.partition(":")
  name, axes, cores = _GENERATIONS.get(generation, ("", 0, 0))
  sizes = list(map(int, grid.split("x"))) if re.fullmatch(r"\d{1,4}(x\d{1,4})*", grid) else []
  if not name or len(sizes) != axes or not 0 < math.prod(sizes) <= _MAX_CHIPS:
    raise UserError(
      f"There is no topology '{topology}'. Write v5e:8x8, v6e:4x4, v4:2x2x4 or v5p:4x4x4, "
      f"with at most {_MAX_CHIPS} chips."
    )
  if not importlib.util.find_spec("libtpu"):
    raise UserError('A plan needs the TPU compiler. In the checkout, run: pip install ".[tpu]"')
  os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Or libtpu would ask a cloud metadata server.
  os.environ["TPU_ACCELERATOR_TYPE"] = f"{name}-{cores * math.prod(sizes)}"
  os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
  jax.config.update("jax_enable_compilation_cache", False)  # Reading it needs real chips.
  try:
    return list(topologies.get_topology_desc(topology, "tpu").devices)
  except RuntimeError as error:
    raise UserError(f"The TPU compiler refuses '{topology}': {str(error)[:300]}") from None
