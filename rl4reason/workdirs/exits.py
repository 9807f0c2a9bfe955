"""Handles every exit from a training run, saving the last completed step whenever possible."""

import contextlib
import gc
import logging
import mmap
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from rl4reason.devices.mesh import Tree, is_finite
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import TaskError, UserError
from rl4reason.runtime.files import read_stored
from rl4reason.runtime.process import release_free_memory
from rl4reason.runtime.signals import Stopped
from rl4reason.workdirs.checkpoints import Checkpoints
from rl4reason.workdirs.jsonl import read_rows
from rl4reason.workdirs.workdir import Workdir

_RESERVED_BYTES = 2**29
_MOST_STALLED_STEPS = 5

_log = logging.getLogger(__name__)


class Diverged(UserError):
  """Training has broken its weights. They are not saved, so the older checkpoints all stay."""


class Saver:
  """Holds the state of the last finished step, and saves it on request or when the run fails."""

  def __init__(
    self,
    workdir: Workdir,
    checkpoints: Checkpoints,
    host_state: Callable[[], dict[str, Any]],
    saved_step: int | None,
  ) -> None:
    """Starts with no step to save.

    Args:
      workdir: the run's workdir.
      checkpoints: where to save.
      host_state: returns the JSON state of the step that was last passed to `finished`.
      saved_step: the step of the checkpoint that the run resumes from, or None.
    """
    self._workdir, self._checkpoints, self._host_state = workdir, checkpoints, host_state
    self._saved_step, self._step = saved_step, saved_step or 0
    self._arrays: dict[str, Tree] | None = None
    self._stalled_steps = 0

  @property
  def is_stalled(self) -> bool:
    """Whether the last step skipped an update. Its checkpoint must then not replace a good one."""
    return self._stalled_steps > 0

  def check_step(self, step: int, arrays: dict[str, Tree], metrics: Mapping[str, Any]) -> None:
    """Raises `Diverged` if a step's metrics show that the run will not recover."""
    self._stalled_steps = self._stalled_steps + 1 if metrics.get("skipped_updates") else 0
    if self.is_stalled or any(isinstance(x, float) and x != x for x in metrics.values()):
      self._check_finite(step, arrays)
    if self._stalled_steps >= _MOST_STALLED_STEPS:
      raise self._diverged(step, f"{self._stalled_steps} steps in a row had no finite gradient")

  def finished(self, step: int, arrays: dict[str, Tree]) -> None:
    """Records that `step` is complete and its metrics are written. The arrays are not copied."""
    self._step, self._arrays = step, dict(arrays)

  def save(self, **more: Any) -> None:
    """Saves the last finished step, with `more` added to its host state."""
    hosts.on_primary(self._workdir.check_held)
    self._check_finite(self._step, self._arrays or {})
    self._checkpoints.save(self._step, self._arrays, self._host_state() | more)
    self._saved_step, self._arrays = self._step, None

  @contextlib.contextmanager
  def saving_on_exit(self, memory_advice: str) -> Iterator[None]:
    """Saves the last finished step if the block raises, and logs which step the run resumes from.

    Running out of memory becomes a `UserError` that ends with `memory_advice`. A `sys.exit` becomes
    one too, and a broken pipe becomes `Stopped`, so that no failure exits with a status of 0.
    """
    try:
      with _reserved_memory():
        yield
    except BaseException as error:
      if is_out_of_memory := _is_out_of_memory(error):
        traceback.clear_frames(error.__traceback__)  # They hold the arrays that did not fit.
        gc.collect()
        release_free_memory()
      self._save_after(error)
      if is_out_of_memory:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise UserError(f"The run ran out of memory ({cause}). {memory_advice}") from error
      if isinstance(error, BrokenPipeError):
        raise Stopped(signal.SIGPIPE) from error
      if isinstance(error, SystemExit):
        raise UserError(f"Something called sys.exit({error.code!r}) during the run.") from error
      raise

  def _check_finite(self, step: int, arrays: dict[str, Tree]) -> None:
    for name in ("weights", "critic", "optimizer"):
      if name in arrays and not is_finite(arrays[name], squared=name != "optimizer"):
        raise self._diverged(step, f"an array of the {name} is no longer finite")

  def _diverged(self, step: int, cause: str) -> Diverged:
    kept = (
      "" if self._saved_step is None else f" The checkpoint of step {self._saved_step} is kept."
    )
    return Diverged(
      f"The run has diverged by step {step}: {cause}.{kept} Lower the learning rate, or the scale "
      "of the rewards, in a fork or a new run."
    )

  def _save_after(self, error: BaseException) -> None:
    if self._arrays is None and self._saved_step is None:  # It failed before it had any state.
      return
    if isinstance(error, Diverged):
      return
    if obstacle := self._obstacle(error):
      _log.warning("Step %d is not saved: %s.", self._step, obstacle)
    else:
      try:
        self.save(user_code_failed=isinstance(error, TaskError))
      except Exception as failure:  # The first error is the one to report.
        _log.warning("Step %d could not be saved: %.300s", self._step, failure)
    if self._saved_step is not None:
      _log.info("Saved step %d. The same command resumes from it.", self._saved_step)

  def _obstacle(self, error: BaseException) -> str | None:
    """Returns the reason why no checkpoint can be saved after `error`, or None if one can."""
    if type(error) is KeyboardInterrupt:
      return "a second Ctrl-C does not wait"
    # Saving is collective, so it would hang unless the other hosts are failing in the same place.
    if hosts.count() > 1 and not (isinstance(error, Stopped | TaskError) or hosts.is_shared(error)):
      return "only this host has failed"
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(self._arrays)):
      return "the next step had begun to overwrite its weights"
    return None


def results_without_checkpoints(workdir: Workdir, described: dict[str, Any]) -> dict[str, Any]:
  """Decides what to do with a workdir that has no checkpoint, since a restart would clear its logs.

  Args:
    workdir: the run's workdir.
    described: the requested config, in the form in which config.json stores it.

  Returns:
    The stored results, if the run has already done all that the config asks for. An empty dict, if
    it stopped before its first checkpoint was due and so may start again.

  Raises:
    UserError: in any other case, since the run's checkpoints must have been deleted.
  """
  stored, steps = workdir.stored_config(), len(read_rows(workdir.metrics))
  if not workdir.results.exists() and steps <= stored.get("checkpoint_every", 0):
    return {}
  same_end = all(stored.get(x) == described.get(x) for x in ("steps", "max_generated_tokens"))
  if same_end and workdir.results.exists() and read_stored(workdir.results)["steps"] == steps:
    _log.warning(
      "%s has finished, and its checkpoints are gone. These are its results.", workdir.path
    )
    return dict(read_stored(workdir.results))
  raise UserError(
    f"{workdir.path} has the metrics of {steps} steps, but no checkpoint to go on from. "
    "Restore its checkpoints, or choose another workdir."
  )


def _reserved_memory() -> contextlib.AbstractContextManager[Any]:
  """Sets aside address space for the threads of a save, in case a `ulimit` is what ends the run.

  It is never touched, so it takes no real memory.
  """
  try:
    return mmap.mmap(-1, _RESERVED_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
  except OSError:
    return contextlib.nullcontext()


def _is_out_of_memory(error: BaseException) -> bool:
  is_from_xla = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
  phrases = ("resource_exhausted", "out of memory", "bad_alloc")
  return isinstance(error, MemoryError) or (
    is_from_xla and any(phrase in str(error).lower() for phrase in phrases)
  )
