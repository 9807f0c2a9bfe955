"""What surrounds the steps of any training run: signals, logs, evaluations and checkpoints."""

import abc
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from rl4reason.devices.mesh import Tree
from rl4reason.runtime.progress import progress_bar
from rl4reason.runtime.signals import StopRequest
from rl4reason.training.host_state import HostState
from rl4reason.workdirs.checkpoints import Checkpoints
from rl4reason.workdirs.exits import Saver
from rl4reason.workdirs.workdir import Workdir

Row = dict[str, Any]  # A line of metrics.jsonl.


class Schedule(Protocol):
  """The keys of a config that say how long to train, and when to save."""

  steps: int
  checkpoint_every: int
  keep_every: int


@dataclasses.dataclass(frozen=True)
class Step:
  """The result of one training step, which the harness logs and then marks as finished."""

  arrays: dict[str, Tree]  # What its checkpoint would hold.
  metrics: Row
  shown: Sequence[str]  # The metrics for the progress bar.
  log: Callable[[Row], None]  # Writes its row, on the primary host.
  commit: Callable[[], None]  # Updates the host state. It may then raise, to stop the run.


class Harness(abc.ABC):
  """Drives a run's steps. Between two of them, all that the run holds can be saved."""

  memory_advice: str  # What to change if the run is out of memory.

  def __init__(
    self, workdir: Workdir, checkpoints: Checkpoints, host: HostState, *, is_saved: bool
  ) -> None:
    """Starts at the step of `host`. `is_saved` says whether `checkpoints` has that step."""
    self.host, self.stop, self._folder = host, StopRequest(), workdir
    self._saver = Saver(workdir, checkpoints, self.host_json, host.step if is_saved else None)

  @abc.abstractmethod
  def host_json(self) -> dict[str, Any]:
    """Returns the part of a checkpoint that is not arrays."""

  @abc.abstractmethod
  def open_logs(self) -> Callable[[], None]:
    """Opens the metric writers on the primary host, and returns the function that closes them."""

  @abc.abstractmethod
  def publish(self) -> None:
    """Flushes the logs and draws the pictures, on the primary host."""

  @abc.abstractmethod
  def evaluate_if_due(self) -> None:
    """Evaluates the last finished step, if the config asks for that."""

  @contextlib.contextmanager
  def saving_on_exit(self) -> Iterator[None]:
    """Keeps the logs open for the block. Whatever ends it, the last whole step is saved."""
    with contextlib.ExitStack() as stack, self.stop.listening():

      def open_logs() -> None:
        close = self.open_logs()

        @stack.callback
        def close_if_ours() -> None:
          self._folder.check_held()
          close()

      self._folder.write(open_logs)
      with self._saver.saving_on_exit(self.memory_advice):
        yield

  def take_steps(
    self, config: Schedule, done: int, label: str, step: Callable[[int], Step | None]
  ) -> None:
    """Calls `step` with each number from `done` on, until `config.steps` or a result of None."""
    host, saver = self.host, self._saver
    with progress_bar(done, max(done, config.steps), label) as advance:
      for number in range(done, config.steps):
        with self.stop.interruptible():
          started = time.perf_counter()
        if (taken := step(number)) is None:
          return
        row = {"step": host.step + 1, **taken.metrics, "seconds": time.perf_counter() - started}
        self._folder.write(taken.log, row)
        saver.check_step(host.step + 1, taken.arrays, row)

        # A checkpoint must never be ahead of its metrics, so the step counts only from here on.
        host.step += 1
        if config.keep_every and host.step % config.keep_every == 0:
          host.kept_steps.append(host.step)
        saver.finished(host.step, taken.arrays)
        taken.commit()
        self._folder.write(advance, {name: row[name] for name in taken.shown if name in row})
        del taken  # The next step may need the memory of its samples.
        self.evaluate_if_due()
        is_kept = host.step in (host.best_step, *host.kept_steps[-1:])
        if is_kept or (host.step % config.checkpoint_every == 0 and not saver.is_stalled):
          self.save()

  def save(self) -> None:
    """Saves the last finished step."""
    self._saver.save()
    self._folder.write(self.publish)
