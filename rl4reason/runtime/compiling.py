"""`jax.jit` with the compiler settings that suit a decoder."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# XLA's CPU backend also hands every sum and maximum to its kernel library, where a small one costs
# far more to start than to do, and none fuses with its neighbours.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}
# It also adds up in two stages, for accuracy, and so stores all the terms of a sum first.
_FUSED_SUMS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}


class Compiled:
  """A jitted function. It is set up on first use, since an import must not start the backend."""

  def __init__(
    self, function: Callable[..., Any], *, fused_sums: bool = False, **options: Any
  ) -> None:
    """`fused_sums` is quicker on a CPU, but rounds too much for a sum over the vocabulary."""
    self._function, self._fused_sums, self._options = function, fused_sums, options

  def __call__(self, *args: Any) -> Any:
    return self._jitted(*args)

  def ahead_of_time(self, *args: Any) -> Any:
    """The executable for these arguments, which may be mere shapes."""
    return self._jitted.lower(*args).compile()

  def eval_shape(self, *args: Any) -> Any:
    return self._jitted.eval_shape(*args)

  @functools.cached_property
  def _jitted(self) -> Any:
    settings = _compiler_options(self._fused_sums)
    return jax.jit(self._function, compiler_options=settings, **self._options)


class AotCompiler:
  """Stands in for calling programs: it compiles them, and gives the shapes of their outputs."""

  def __init__(self) -> None:
    self.programs: list[Any] = []

  def __call__(self, function: Compiled, *inputs: Any) -> Any:
    self.programs.append(program := function.ahead_of_time(*inputs))
    return jax.tree.map(
      lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to),
      program.out_info,
      program.output_shardings,
    )


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Compiled]:
  """A decorator that takes the options of `Compiled` and `jax.jit`."""
  return functools.partial(Compiled, **options)


@functools.cache
def _compiler_options(fused_sums: bool) -> dict[str, Any] | None:
  if jax.default_backend() != "cpu":
    return None
  options = _CPU_OPTIONS | (_FUSED_SUMS if fused_sums else {})
  try:
    jax.jit(lambda: None, compiler_options=options).lower().compile()
  except jax.errors.JaxRuntimeError:  # Another version of XLA may not know them.
    return None
  return options
