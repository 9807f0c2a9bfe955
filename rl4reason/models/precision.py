"""Chooses the dtype of a model's matrix products."""

from typing import Literal

from jax.sharding import Mesh

from rl4reason.devices.properties import has_fast_bfloat16
from rl4reason.models.architecture import Architecture

Dtype = Literal["auto", "float32", "bfloat16"]

_MIN_BFLOAT16_WIDTH = 512


def compute_dtype(dtype: Dtype, arch: Architecture, mesh: Mesh) -> str:
  """Returns the dtype of matrix products. "auto" is bfloat16 wherever that is the faster one.

  That takes a device with bfloat16 instructions. On a CPU it also takes a model that is wide enough
  for the products to outweigh the casts, on a single device.
  """
  if dtype != "auto":
    return dtype
  device = mesh.devices.flat[0]
  is_worth_it = device.platform != "cpu" or (mesh.size == 1 and arch.width >= _MIN_BFLOAT16_WIDTH)
  return "bfloat16" if is_worth_it and has_fast_bfloat16(device) else "float32"
