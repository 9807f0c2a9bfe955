"""Shows progress on stderr: as a bar in a terminal or notebook, and as lines in a log file."""

import contextlib
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping

from tqdm.auto import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from rl4reason.runtime import hosts
from rl4reason.runtime.signals import Stopped

_SECONDS_BETWEEN_LINES = 5
_FORMAT = "{desc}{n_fmt}/{total_fmt} |{bar:12}| {elapsed} spent, {remaining} left{postfix}"


@contextlib.contextmanager
def progress_bar(
  done: int, total: int, label: str
) -> Iterator[Callable[[Mapping[str, float]], None]]:
  """Yields a function to call after each step, with the metrics to show.

  A log file gets the first step, the last, and at most a line every few seconds between them.
  Only the primary host shows anything.
  """
  if hosts.index():
    yield lambda metrics: None
    return
  live = sys.stderr.isatty() or "ipykernel" in sys.modules
  file, due = sys.stderr if live else _Discard(), 0.0
  with (
    tqdm(initial=done, total=total, desc=f"{label} ", bar_format=_FORMAT, file=file) as bar,
    logging_redirect_tqdm([logging.getLogger("rl4reason")])
    if sys.stderr.isatty()
    else contextlib.nullcontext(),
  ):

    def advance(metrics: Mapping[str, float]) -> None:
      nonlocal due
      bar.set_postfix_str(
        ", ".join(f"{name} {x:.3g}" for name, x in metrics.items()), refresh=False
      )
      bar.update()
      if not live and (time.monotonic() >= due or bar.n == total):
        due = time.monotonic() + _SECONDS_BETWEEN_LINES
        try:
          print(bar, file=sys.stderr, flush=True)
        except BrokenPipeError:  # The pipe's reader has exited, so stop as SIGPIPE would.
          raise Stopped(signal.SIGPIPE) from None

    yield advance


class _Discard:
  def write(self, text: str) -> None:
    pass
