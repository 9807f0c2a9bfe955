"""pass@k curves of several runs, a panel for each benchmark."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl4reason.runtime.files import make_folder, replacing

_COLUMNS = 3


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
