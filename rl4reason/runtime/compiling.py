"""`jax.jit` with the compiler settings that suit a decoder."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# XLA's CPU backend also hands every sum and maximum to its kernel library, where a small one costs
# far more to start than to do, and none fuses with its neighbours.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}


class Compiled:
  """A jitted function. It is set up on first use, since an import must not start the backend."""

  def __init__(self, function: Callable[..., Any], **options: Any) -> None:
    self._function, self._options = function, options

  def __call__(self, *args: Any) -> Any:
    return self._jitted(*args)

  def ahead_of_time(self, *args: Any) -> Any:
    """The executable for these arguments, which may be mere shapes."""
    return self._jitted.lower(*args).compile()

  def eval_shape(self, *args: Any) -> Any:
    return self._jitted.eval_shape(*args)

  @functools.cached_property
  def _jitted(self) -> Any:
    return jax.jit(self._function, compiler_options=_compiler_options(), **self._options)


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Compiled]:
  """A decorator that takes the options of `jax.jit`."""
  return functools.partial(Compiled, **options)


@functools.cache
def _compiler_options() -> dict[str, Any] | None:
  if jax.default_backend() != "cpu":
    return None
  try:
    jax.jit(lambda: None, compiler_options=_CPU_OPTIONS).lower().compile()
  except jax.errors.JaxRuntimeError:  # Another version of XLA may not know them.
    return None
  return _CPU_OPTIONS
