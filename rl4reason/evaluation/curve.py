"""The picture of a run: training reward (or SFT's loss), and held-out accuracy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl4reason.runtime.files import replacing

_BLUE, _ORANGE, _GREY = "#2563a8", "#d9730d", "#666666"


def plot_curve(
  path: Path,
  metrics: Sequence[Mapping[str, Any]],
  accuracies: Mapping[int, float],
  lenient: float | None,
) -> None:
  """Writes a PNG. `accuracies` are held-out metrics by step; `lenient` is the untrained model's."""
  from matplotlib.figure import Figure  # Not pyplot, which would touch a notebook's own figures.
  from matplotlib.ticker import MaxNLocator, PercentFormatter

  figure = Figure(figsize=(9 if accuracies else 5, 3.4), dpi=120, layout="constrained")
  panels = figure.subplots(1, 2 if accuracies else 1, squeeze=False, sharex=True)[0]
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
  for panel in panels:
    panel.set_xlabel("step")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.spines[["top", "right"]].set_visible(False)
  with replacing(path) as scratch:
    figure.savefig(scratch, format="png")
