"""Collective operations among a job's hosts. Every host must make the same calls, in order.

Host 0 is the primary host, which writes the workdir. With one host, nothing is communicated.
"""

import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from rl4reason.runtime.errors import UserError

T = TypeVar("T")


def count() -> int:
  """Returns the number of hosts in the job."""
  # Importing JAX here would add a second to commands that never need it.
  jax: Any = sys.modules.get("jax")
  return jax.process_count() if jax and jax.distributed.is_initialized() else 1


def index() -> int:
  """Returns the index of this host, which is 0 for the primary one."""
  return sys.modules["jax"].process_index() if count() > 1 else 0


def gather(value: T) -> list[T]:
  """Returns every host's `value`, in the order of the hosts. The value must be picklable."""
  if count() == 1:
    return [value]
  from jax.experimental.multihost_utils import process_allgather

  data = np.frombuffer(pickle.dumps(value), np.uint8)
  # Pad to a power of two, since each new size is compiled. Unpickling ignores the padding.
  size = max(4096, 1 << int(process_allgather(np.int32(len(data))).max()).bit_length())
  return [pickle.loads(row) for row in process_allgather(np.pad(data, (0, size - len(data))))]


def run_on_all(function: Callable[[], T]) -> list[T]:
  """Runs `function` on every host, and returns all their results.

  If it fails on any host, this raises on all of them, so that none is left waiting.
  """
  try:
    result = function()
  except (Exception, KeyboardInterrupt) as error:
    if count() == 1 or type(error) is KeyboardInterrupt:
      raise
    known = isinstance(error, UserError)
    text = f"Host {index()}: {error if known or isinstance(error, OSError) else repr(error)}"
    gather((None, (type(error) if known else UserError, text)))
    _mark_shared(error)
    raise
  outcomes: list[Any] = gather((result, None))
  if fault := next((fault for _, fault in outcomes if fault), None):
    raise _mark_shared(fault[0](fault[1]))
  return [result for result, _ in outcomes]


def is_shared(error: BaseException) -> bool:
  """Returns whether `run_on_all` has raised on every host, so that they are all still in step."""
  return getattr(error, "on_every_host", False)


def _mark_shared(error: Any) -> Any:
  error.on_every_host = True
  return error


def on_primary(function: Callable[[], T]) -> T:
  """Runs `function` on host 0, while the others wait for its result."""
  results: list[Any] = run_on_all(function if index() == 0 else lambda: None)
  return results[0]


def spread(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
  """Maps `function` over `items`, with each host computing a share, and returns all the results.

  Every host must pass the same `items`.
  """
  hosts = count()
  shares = run_on_all(lambda: [function(item) for item in items[index() :: hosts]])
  return [shares[i % hosts][i // hosts] for i in range(len(items))]
