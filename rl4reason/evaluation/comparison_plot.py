"""Curves of several experiments by steps and by generated tokens, with their spread over seeds."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.evaluation.experiments import Rows, Run
from rl4reason.evaluation.pass_plot import literal

_POINTS = 60  # Training metrics are noisy, so they are averaged in at most this many stretches.
_AXES = {"step": "steps", "tokens": "generated tokens"}
_AXES_OF_PLAY = {"step": "steps", "env_steps": "environment steps"}


def panels_of(run: Run) -> dict[str, tuple[Rows, str]]:
  """By title, the rows that a panel draws and the name of its metric in them."""
  if run.plays:
    return {
      "Return in evaluation": (run.evaluations, "return"),
      "Win rate in evaluation": (run.evaluations, "win_rate"),
      "Return in training": (run.metrics, "return"),
      "The world model's loss": (run.metrics, "loss"),
    }
  # In a stage with no guide, every row is unaided.
  unaided = [x if "revealed" in x else x | {"reward_unaided": x.get("reward")} for x in run.metrics]
  return {
    "Held-out accuracy (greedy)": (run.evaluations, "accuracy"),
    "Held-out accuracy, forced": (run.evaluations, "forced_accuracy"),
    "Training reward, unaided": (unaided, "reward_unaided"),
    "Training reward, guided": (run.metrics, "reward_guided"),
    "Share of the trace revealed": (run.metrics, "revealed"),
    "Entropy": (run.metrics, "entropy"),
  }


def curve(rows: Rows, axis: str, metric: str) -> np.ndarray:
  """[2, points]. Where `axis` stands still, as tokens do in SFT, the last value counts."""
  last = {row[axis]: row[metric] for row in rows if row.get(metric) is not None}
  points = np.array(list(last.items()), float).reshape(-1, 2)
  if len(points) > _POINTS:
    points = np.array([part.mean(0) for part in np.array_split(points, _POINTS)])
  return points.T


def spread(curves: Sequence[np.ndarray]) -> np.ndarray:
  """[4, points]: the places that every seed reached, and there the mean, lowest and highest."""
  end = min(xs[-1] for xs, _ in curves)
  places = np.unique(np.minimum(np.concatenate([xs for xs, _ in curves]), end))
  values = np.array([np.interp(places, xs, ys) for xs, ys in curves])
  return np.stack([places, values.mean(0), values.min(0), values.max(0)])


def plot_comparison(experiments: Mapping[str, Sequence[Run]]) -> bytes | None:
  """A PNG, unless no run has a metric yet."""
  from matplotlib.figure import Figure
  from matplotlib.lines import Line2D
  from matplotlib.ticker import EngFormatter

  found: dict[str, dict[str, list[tuple[Rows, str]]]] = {}
  for name, runs in experiments.items():
    for run in runs:
      for title, (rows, key) in panels_of(run).items():
        seeds = found.setdefault(title, {}).setdefault(name, [])
        seeds += [(rows, key)] if any(row.get(key) is not None for row in rows) else []
  if not (titles := [title for title, by_name in found.items() if any(by_name.values())]):
    return None
  styles: dict[str, Any] = {
    name: {"color": f"C{i}", "linestyle": ("-", "--", ":", "-.")[i // 10 % 4]}
    for i, name in enumerate(experiments)
  }
  axes = _AXES_OF_PLAY if next(iter(experiments.values()))[0].plays else _AXES
  height = 2.6 * len(titles) + 0.25 * -(-len(styles) // 2)
  figure = Figure(figsize=(10, height), dpi=110, layout="constrained")
  grid = figure.subplots(len(titles), 2, squeeze=False, sharey="row", sharex="col")
  for title, panels in zip(titles, grid, strict=True):
    for panel, (axis, label) in zip(panels, axes.items(), strict=True):
      for name, seeds in found[title].items():
        if seeds:
          xs, mean, low, high = spread([curve(rows, axis, key) for rows, key in seeds])
          panel.plot(xs, mean, marker="o", markevery=[-1], markersize=4, **styles[name])
          panel.fill_between(xs, low, high, color=styles[name]["color"], alpha=0.15, linewidth=0)
      panel.set(title=title, xlabel=label)
      panel.tick_params(labelbottom=True, labelleft=True)
      panel.xaxis.set_major_formatter(EngFormatter(sep=""))
      panel.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
      panel.spines[["top", "right"]].set_visible(False)
  lines = [Line2D([], [], **style) for style in styles.values()]
  figure.legend(lines, map(literal, styles), loc="outside upper center", ncols=2, frameon=False)
  figure.savefig(picture := io.BytesIO(), format="png")
  return picture.getvalue()
