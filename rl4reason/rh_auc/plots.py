"""The pictures of an RH-AUC run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rl4reason.evaluation.pass_plot import literal
from rl4reason.rh_auc.metric import HALVES, curve
from rl4reason.runtime.files import make_folder, replacing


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
