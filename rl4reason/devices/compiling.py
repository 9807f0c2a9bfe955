"""`jax.jit` with the compiler settings that suit a decoder."""

import functools
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding

# Restricts XLA's CPU kernel library to matmuls. By default it also gets every sum and maximum,
# where a small one costs far more to launch than to compute, and none fuses with its neighbours.
# Each matmul goes alone: fused with a cast, a bfloat16 one is computed in float32.
_CPU_OPTIONS: dict[str, Any] = {
  "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
# Where the processor has vectors so wide. With them, jax 0.11 takes minutes to compile a sampler.
_CPU_OPTIONS |= {"xla_cpu_prefer_vector_width": 512} if jax.__version_info__ < (0, 11) else {}
# LLVM's higher levels take a fifth longer to compile, and the kernels that they give are no faster.
if "xla_backend_optimization_level" not in os.getenv("XLA_FLAGS", ""):
  _CPU_OPTIONS["xla_backend_optimization_level"] = 1
# Disables XLA's two-stage sums, which are more accurate but store all their terms first.
_FUSED_SUMS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
# A GPU would join the weights of products that share an input, copying them for every token.
_GPU_OPTIONS = {"xla_gpu_dot_merger_threshold_mb": 0}
_SHARED_STEPS = 16  # How many results each `shared_by_shapes` cache keeps.

_Steps = TypeVar("_Steps")


class Compiled:
  """A function that is jitted on first use, since an import must not start the JAX backend."""

  def __init__(
    self, function: Callable[..., Any], *, fused_sums: bool = False, **options: Any
  ) -> None:
    """Wraps `function`.

    Args:
      function: the function to jit.
      fused_sums: whether a CPU sums in one stage. That is quicker, but its rounding error is too
        large for one sum over the whole vocabulary.
      **options: passed to `jax.jit`.
    """
    self._function, self._fused_sums, self._options = function, fused_sums, options

  def __call__(self, *args: Any) -> Any:
    return self._for_backend(*args)

  def nested(self, *args: Any) -> Any:
    """Calls the function inside another program, which traces it once however often it is used."""
    return self._nestable(*args)

  def trace(self, *args: Any) -> Any:
    """Returns the traced function, which can be lowered for any platform."""
    return self._nestable.trace(*args)

  def ahead_of_time(self, *args: Any) -> Any:
    """Compiles and returns the executable for these arguments, which may be abstract."""
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(args))
    meshes = (
      x.mesh for x in shardings if isinstance(x, NamedSharding) and isinstance(x.mesh, Mesh)
    )
    platform = next((mesh.devices.flat[0].platform for mesh in meshes), jax.default_backend())
    jitted = self._for_backend if platform == jax.default_backend() else self._jit(platform)
    return jitted.lower(*args).compile()

  @functools.cached_property
  def _nestable(self) -> Any:
    return jax.jit(self._function, **self._options)  # Only an outermost jit takes compiler options.

  @functools.cached_property
  def _for_backend(self) -> Any:
    return self._jit(jax.default_backend())

  def _jit(self, platform: str) -> Any:
    settings = _compiler_options(platform, self._fused_sums)
    return jax.jit(self._function, compiler_options=settings, **self._options)


class AotCompiler:
  """Compiles functions ahead of time instead of running them, to plan their memory.

  Calling it on a function and its inputs appends the executable to `programs`, and returns the
  shapes and shardings of the outputs, which can be the next function's inputs.
  """

  def __init__(self) -> None:
    self.programs: list[Any] = []

  def __call__(self, function: Compiled, *inputs: Any) -> Any:
    self.programs.append(program := function.ahead_of_time(*inputs))
    return jax.tree.map(
      lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to),
      program.out_info,
      program.output_shardings,
    )


def shared_by_shapes(build: Callable[..., _Steps]) -> Callable[..., _Steps]:
  """Caches a function that builds jitted steps from a tree of shapes and hashable settings.

  Later runs in the process, as in a sweep or a notebook, then neither trace nor compile them again.
  The settings must hold none of a user's functions, whose globals may change between runs.
  """

  @functools.lru_cache(maxsize=_SHARED_STEPS)
  def cached(structure: Any, leaves: tuple[Any, ...], *settings: Hashable) -> _Steps:
    return build(jax.tree.unflatten(structure, leaves), *settings)

  def shared(shapes: Any, *settings: Hashable) -> _Steps:
    leaves, structure = jax.tree.flatten(shapes)
    return cached(structure, tuple(leaves), *settings)

  return shared


@functools.cache
def keep_compiled_programs() -> None:
  """Turns JAX's persistent compilation cache on, unless the user has chosen for or against it.

  Several hosts must all compile or all load, so they get no cache that they may not share.
  """
  if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
    name = "jax_persistent_cache_min_compile_time_secs"
    jax.config.update(name, min(jax.config.values[name], 0.03))
  if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
    caches = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache").expanduser()
    compilation_cache.set_cache_dir(str(caches / "rl4reason" / "compiled"))
    compilation_cache.reset_cache()


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Compiled]:
  """Returns a decorator that makes a `Compiled`, with its options and those of `jax.jit`."""
  return functools.partial(Compiled, **options)


@functools.cache
def _compiler_options(platform: str, fused_sums: bool) -> dict[str, Any] | None:
  on_cpu = _CPU_OPTIONS | (_FUSED_SUMS if fused_sums else {})
  by_platform: dict[str, dict[str, Any]] = {"cpu": on_cpu, "gpu": _GPU_OPTIONS}
  if not (options := by_platform.get(platform)):
    return None
  try:
    jax.jit(lambda: None, compiler_options=options).lower().compile()
  except jax.errors.JaxRuntimeError:  # Another version of XLA may not know them.
    return None
  return options
