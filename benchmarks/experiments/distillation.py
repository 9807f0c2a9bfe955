"""Runs examples/distillation.py as it is, and records the held-out KL."""

import time

from benchmarks.record import record
from rl4reason.runtime.process import configure_process


def main() -> None:
  configure_process()
  from examples import distillation  # JAX must be imported after the process is configured.

  started = time.monotonic()
  kl = distillation.main()
  figures = dict(zip(("teacher", "student"), distillation.MODELS, strict=True))
  minutes = round((time.monotonic() - started) / 60, 1)
  record(
    "distillation",
    "make bench-distillation",
    figures | {"minutes": minutes, "kl_and_standard_error": kl},
  )


if __name__ == "__main__":
  main()
