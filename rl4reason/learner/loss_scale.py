"""Dynamic loss scaling, which keeps a float16 backward pass within that dtype's narrow range."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from rl4reason.learner.loss import MetricSums
from rl4reason.learner.micro_batches import MicroBatch
from rl4reason.models.decoder import Variables

# The scale brings the largest gradient of any token's log-probability to about `_FIRST_PEAK`. Sums
# over many tokens then stay below float16's maximum, and small gradients above its minimum.
_FIRST_PEAK, _LEAST_PEAK = 2.0**4, 2.0**-16
_BACKOFF = 16


@dataclasses.dataclass
class LossScale:
  """Scales the loss of each micro-batch of one update.

  A micro-batch that overflows is repeated at a lower scale, which then holds for the rest of the
  update. So no update is lost, and a checkpoint has no scale to keep.

  Attributes:
    overflows: how many passes have been repeated.
  """

  overflows: int = 0

  def gradient(
    self, step: Callable[[np.float32], tuple[Variables, MetricSums]], batch: MicroBatch
  ) -> tuple[Variables, MetricSums]:
    """Returns a micro-batch's gradient and metrics, lowering the scale until it is finite.

    Args:
      step: computes the gradient and the metrics, given the number to multiply the loss by.
      batch: the micro-batch, whose weights and advantages say how large the gradient will be.
    """
    weights = np.abs(batch.weights)
    largest = float((weights * np.abs(batch.advantages)).max() or weights.max() or 1)
    while True:
      peak = _FIRST_PEAK / _BACKOFF**self.overflows
      grads, metrics = step(np.float32(2.0 ** -math.frexp(largest / peak)[1]))
      # No scale helps if the forward pass has overflowed.
      if metrics.pop("is_finite") or peak <= _LEAST_PEAK or not np.isfinite(metrics["loss"]):
        return grads, metrics
      del grads
      self.overflows += 1
