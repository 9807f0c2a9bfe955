"""Plots a run's learning curve, and the pass@k curves of several runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl4reason.evaluation.summary import pass_rates
from rl4reason.runtime.files import make_folder, replacing

_BLUE, _ORANGE, _GREY = "#2563a8", "#d9730d", "#666666"

_COLUMNS = 3


def plot_curve(
  path: Path,
  metrics: Sequence[Mapping[str, Any]],
  evaluations: Sequence[Mapping[str, Any]],
  lenient: float | None,
) -> None:
  """Writes a PNG. `lenient` is the untrained model's accuracy under lenient grading."""
  from matplotlib.figure import Figure  # Not pyplot, which would touch a notebook's own figures.
  from matplotlib.ticker import MaxNLocator, PercentFormatter

  accuracies = {x["step"]: x["accuracy"] for x in evaluations if x["accuracy"] is not None}
  rates = {x["step"]: found for x in evaluations if (found := pass_rates(x))}
  count = 1 + bool(accuracies) + bool(rates)
  figure = Figure(figsize=(1 + 4 * count, 3.4), dpi=120, layout="constrained")
  panels = figure.subplots(1, count, squeeze=False, sharex=True)[0]
  shown = "reward" if any("reward" in row for row in metrics) else "loss"
  metrics = [row for row in metrics if row.get(shown) is not None]
  steps, rewards = ([row[name] for row in metrics] for name in ("step", shown))
  window = max(1, len(steps) // 8)
  means = [np.mean(rewards[max(0, i + 1 - window) : i + 1]) for i in range(len(steps))]
  panels[0].plot(steps, rewards, ".", color=_BLUE, alpha=0.4, label="each step")
  panels[0].plot(steps, means, color=_BLUE, label=f"mean of the last {window}")
  panels[0].set_title(f"Training {shown}")
  if window > 1:
    panels[0].legend(frameon=False)
  if accuracies:
    panels[1].plot(*zip(*sorted(accuracies.items()), strict=True), "o-", color=_ORANGE)
    panels[1].set(title="Held-out accuracy (greedy)", ylim=(-0.02, 1.02))
    panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    if lenient is not None:
      panels[1].axhline(
        lenient, ls="--", color=_GREY, label="untrained: 4x tokens, lenient grading"
      )
      panels[1].legend(frameon=False, loc="upper left")
  for name in dict.fromkeys(name for found in rates.values() for name in found):
    points = [(step, found[name]) for step, found in rates.items() if name in found]
    panels[-1].plot(*zip(*points, strict=True), "o-", label=name)
  if rates:
    panels[-1].set(title="Held-out pass@k (sampled)", ylim=(-0.02, 1.02))
    panels[-1].yaxis.set_major_formatter(PercentFormatter(1))
    panels[-1].legend(frameon=False)
  for panel in panels:
    panel.set_xlabel("step")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.spines[["top", "right"]].set_visible(False)
  with replacing(path) as scratch:
    figure.savefig(scratch, format="png")


def plot_pass_at_k(path: Path, runs: Mapping[str, Mapping[str, Any]]) -> None:
  """Writes a picture in the format of `path`'s suffix. `runs` are summaries by name."""
  from matplotlib.figure import Figure
  from matplotlib.ticker import NullLocator, PercentFormatter

  curves: dict[str, dict[str, Any]] = {}
  for run, summary in runs.items():
    for benchmark, metrics in summary.get("benchmarks", {"": summary}).items():
      curves.setdefault(benchmark, {})[run] = metrics["curve"]
  rows, columns = -(-len(curves) // _COLUMNS), min(len(curves), _COLUMNS)
  figure = Figure(figsize=(4.6 * columns, 3.5 * rows), dpi=120, layout="constrained")
  for place, (benchmark, by_run) in enumerate(curves.items(), 1):
    panel, lines = figure.add_subplot(rows, columns, place), []
    for run, curve in by_run.items():
      ks, colour = range(1, len(curve["low"]) + 1), f"C{list(runs).index(run)}"
      lines += panel.plot(ks, curve["pass_at_k"], "o-", color=colour, markevery=[0, -1], ms=4)
      panel.fill_between(ks, curve["low"], curve["high"], color=colour, alpha=0.15, linewidth=0)
    ticks = [2**i for i in range(max(len(curve["low"]) for curve in by_run.values()).bit_length())]
    panel.set(xscale="log", xlabel="k", ylabel="pass@k, with 95% interval", ylim=(-0.02, 1.02))
    panel.set_title(literal(benchmark))
    panel.set_xticks(ticks, map(str, ticks))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(lines, list(map(literal, by_run)), frameon=False)
  make_folder(path.parent)
  with replacing(path) as scratch:
    figure.savefig(scratch, format=path.suffix[1:])


def literal(name: str) -> str:
  """Escapes a name so that Matplotlib shows it as plain text."""
  return name.replace("$", r"\$")  # Matplotlib would read what lies between two as maths.
