"""The area under perception accuracy against reasoning accuracy, and its interval."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl4reason.data.fields import look_up
from rl4reason.data.files import read_rows
from rl4reason.data.values import as_text
from rl4reason.runtime.errors import UserError, abridge

HALVES = ("reasoning", "perception")
_RESAMPLES = 2000

_log = logging.getLogger(__name__)


def rh_auc(reasoning: Sequence[float], perception: Sequence[float]) -> dict[str, Any]:
  """Computes RH-AUC from a pair of accuracies for each setting. An undefined metric is None."""
  if len(reasoning) != len(perception) or not np.isfinite([*reasoning, *perception]).all():
    raise UserError("RH-AUC needs a finite reasoning and perception accuracy for each setting.")
  if not len(reasoning):
    raise UserError("RH-AUC needs at least one point.")
  if len(set(reasoning)) == 2:
    _log.warning("Two distinct points always give an RH-AUC of 0.5. Use more settings.")
  area, raw = _areas(np.asarray(reasoning, float), np.asarray(perception, float))
  reason = "reasoning accuracy" if raw is None else "perception accuracy"
  return {
    "rh_auc": area,
    **({"undefined": f"{reason} is the same all along the curve"} if area is None else {}),
    "raw": raw,
    "reasoning_range": [float(min(reasoning)), float(max(reasoning))],
    "perception_range": [float(min(perception)), float(max(perception))],
  }


def curve(reasoning: np.ndarray, perception: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
  """Sorts the points by reasoning accuracy, and averages perception over those that tie."""
  levels, tied = np.unique(reasoning, return_inverse=True)
  return levels, np.bincount(tied, perception) / np.bincount(tied)


def intervals(reasoning: np.ndarray, perception: np.ndarray) -> dict[str, Any]:
  """Returns 95% intervals from verdicts [questions, settings], by resampling whole questions."""
  rng = np.random.default_rng(0)
  drawn = [
    rng.multinomial(len(x), np.full(len(x), 1 / len(x)), _RESAMPLES) @ x / len(x)
    for x in (reasoning, perception)
  ]
  areas, raws = zip(*map(_areas, *drawn), strict=True)

  def bounds(values: Sequence[Any]) -> Any:
    defined = [x for x in values if x is not None]
    return np.percentile(defined, [2.5, 97.5], axis=0).T.tolist() if defined else None

  named = zip(("rh_auc", "raw", *HALVES), (areas, raws, *drawn), strict=True)
  return {name: bounds(x) for name, x in named} | {
    "undefined_share": areas.count(None) / len(areas)
  }


def read_points(path: Path) -> tuple[list[float], list[float]]:
  """Reads a table's `reasoning` and `perception` columns, given as fractions or percentages."""
  columns: tuple[list[float], list[float]] = [], []
  for origin, row in read_rows(path, columns=HALVES):
    for name, column in zip(HALVES, columns, strict=True):
      if (value := look_up(row, name)) is None:
        raise UserError(f"{origin} has no '{name}'. Its fields are {abridge(row, 12)}.")
      try:
        column.append(float(as_text(value).removesuffix("%").replace(",", ".")))
      except ValueError:
        column.append(math.nan)
      if not 0 <= column[-1] <= 100:
        raise UserError(f"{origin}: {name} must be a number from 0 to 100, not {value!r:.40}.")
  if not columns[0]:
    raise UserError(f"{path} holds no points.")
  return columns


def _areas(reasoning: np.ndarray, perception: np.ndarray) -> tuple[float | None, float | None]:
  """Returns the normalised and the raw area under the curve, each None if it is undefined."""
  x, y = curve(reasoning, perception)
  if len(x) < 2:
    return None, None
  raw = float(np.trapezoid(y, x) / np.ptp(x))
  is_flat = np.ptp(y) <= 1e-12 * y.max()  # Means of equal numbers can differ by their rounding.
  return None if is_flat else float((raw - y.min()) / np.ptp(y)), raw
