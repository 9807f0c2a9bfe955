"""The area under perception accuracy against reasoning accuracy, and its interval."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rl4reason.data.fields import look_up
from rl4reason.data.files import read_rows
from rl4reason.data.values import as_text
from rl4reason.evaluation.plots import literal
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import make_folder, replacing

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


def plot_curve(path: Path, results: Mapping[str, Any]) -> None:
  """Plots perception against reasoning accuracy and, if known, both against thinking length."""
  points, bounds = results["points"], results.get("intervals")
  figure = Figure(figsize=(9.2 if bounds else 5, 3.8), dpi=120, layout="constrained")
  panel = figure.add_subplot(1, 2 if bounds else 1, 1)
  x, y = (np.array([point[half] for point in points]) for half in HALVES)
  panel.plot(*curve(x, y), color="C0", alpha=0.5)
  panel.plot(x, y, "o", color="C0")
  for at in dict.fromkeys(zip(x, y, strict=True)) if bounds else ():
    names = [f"{p['setting']:g}" for p in points if (p[HALVES[0]], p[HALVES[1]]) == at]
    panel.annotate(", ".join(names), at, xytext=(4, 4), textcoords="offset points")
  area = "undefined" if results["rh_auc"] is None else f"{results['rh_auc']:.2f}"
  area += " ({:.2f} to {:.2f})".format(*bounds["rh_auc"]) if bounds and bounds["rh_auc"] else ""
  panel.set(xlabel="Reasoning accuracy", ylabel="Perception accuracy", title=f"RH-AUC {area}")
  panel.margins(0.12)
  if bounds:
    panel = figure.add_subplot(
      1, 2, 2, xlabel="Tokens of thought", ylabel="Accuracy, with 95% interval"
    )
    for half, accuracy in zip(HALVES, (x, y), strict=True):
      lengths = [point[f"{half}_tokens"] for point in points]
      panel.plot(lengths, accuracy, "o-", label=half)
      panel.fill_between(lengths, *np.transpose(bounds[half]), alpha=0.15)
    panel.legend(frameon=False)
    figure.suptitle(literal(f"{results['model']} on {results['bench']}, by {results['control']}"))
  _save(figure, path)


def plot_attention(path: Path, metrics: Mapping[str, Any], image: Any) -> None:
  """Plots attention to the image by layer, by position in the thought, and as a heat map."""
  figure = Figure(figsize=(12.5, 3.6), dpi=120, layout="constrained")
  layers, positions, heat = figure.subplots(1, 3)
  shares = metrics["by_layer_while_thinking"]
  layers.stackplot(range(1, len(shares["image"]) + 1), *shares.values(), labels=shares, alpha=0.8)
  layers.set(xlabel="Layer", ylabel="Share of attention while thinking", ylim=(0, 1), xmargin=0)
  layers.legend(loc="lower center", ncols=2)
  # Later positions would be those of a few long thoughts alone.
  shown = sum(4 * n >= metrics["questions"] for n in metrics["questions_by_position"])
  positions.plot(metrics["image_by_position"][:shown], "C1", label="measured")
  positions.plot(metrics["uniform_by_position"][:shown], "k--", label="if uniform")
  positions.set(xlabel="Tokens of thought", ylabel="Share on the image", ylim=0)
  positions.legend(frameon=False)
  heat.imshow(image.convert("L"), cmap="gray")
  heat.imshow(metrics["last_image"], cmap="inferno", alpha=0.55, extent=heat.images[0].get_extent())
  heat.set(title="Attention on one question's image", xticks=[], yticks=[])
  _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
  for panel in figure.axes:
    panel.spines[["top", "right"]].set_visible(False)
  make_folder(path.parent)
  with replacing(path) as scratch:
    figure.savefig(scratch, format=path.suffix[1:])
