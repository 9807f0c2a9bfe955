"""The sizes and the heap settings that suit a CPU."""

import collections
from typing import NamedTuple

from jax.sharding import Mesh

from rl4reason.runtime.process import release_free_memory

_recent_shapes = collections.deque[tuple[int, ...]](maxlen=2)


class LogitChunks(NamedTuple):
  """How much of a micro-batch's logits a device forms at one time."""

  tokens: int
  vocabulary: int | None  # None is all of it.


def logit_chunks(mesh: Mesh) -> LogitChunks:
  """Returns the chunk sizes for the mesh's devices. On a CPU, a chunk fits in the cache."""
  is_cpu = mesh.devices.flat[0].platform == "cpu"
  return LogitChunks(512, 2048) if is_cpu else LogitChunks(1024, None)


def trim_heap_between_shapes(shape: tuple[int, ...]) -> None:
  """Gives free heap memory back to the kernel, unless the last two passes had this shape too.

  Passes of one shape soon reuse the same blocks, but those of another would not fit in the holes.
  """
  if list(_recent_shapes) != [shape] * 2:
    release_free_memory()
  _recent_shapes.append(shape)
