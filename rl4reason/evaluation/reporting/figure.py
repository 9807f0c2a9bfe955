"""The figure for a paper: the learning curve, each benchmark's results, and pass@k."""

import functools
import io
from collections.abc import Callable
from typing import Any

from rl4reason.evaluation.pass_plot import literal
from rl4reason.evaluation.reporting import curves
from rl4reason.evaluation.reporting.runs import Rows
from rl4reason.evaluation.reporting.table import headline_columns, is_rate


def draw_figure(table: Rows, experiments: curves.Experiments, file_format: str) -> bytes:
  """Returns the figure as a "pdf", "svg" or "png" file."""
  import matplotlib

  styles = curves.line_styles(list(dict.fromkeys([*experiments, *(x["method"] for x in table)])))
  drawers: list[Callable[[Any], None]] = [
    functools.partial(_draw_curve, panel, experiments, styles)
    for panel in curves.panels_for(experiments)[:1]
  ]
  for benchmark, metric in headline_columns(table):
    own = [row for row in table if row["benchmark"] == benchmark]
    if metric.startswith("pass@") and metric != "pass@1":
      drawers.append(functools.partial(_draw_pass_at_k, own, styles))
    else:
      rows = [row for row in own if row["metric"] == metric]
      drawers.append(functools.partial(_draw_means, rows, styles))
  figure, grid = curves.panel_grid(len(drawers), styles)
  for draw, axes in zip(drawers, grid, strict=True):
    draw(axes)
    axes.spines[["top", "right"]].set_visible(False)
  with matplotlib.rc_context({"pdf.fonttype": 42}):  # Many venues refuse the default, Type 3.
    figure.savefig(file := io.BytesIO(), format=file_format, bbox_inches="tight")
  return file.getvalue()


def _draw_curve(
  panel: curves.Panel, experiments: curves.Experiments, styles: curves.Styles, axes: Any
) -> None:
  curves.draw_panel(axes, panel, experiments, styles)
  _format_rates(axes, panel.metric)


def _draw_means(rows: Rows, styles: curves.Styles, axes: Any) -> None:
  """Draws each method's mean with its interval, beside its seeds."""
  for place, row in enumerate(rows):
    colour = styles[row["method"]]["color"]
    axes.plot(place, row["mean"], "o", color=colour)
    if row["low"] is not None:
      axes.vlines(place, row["low"], row["high"], color=colour)
      axes.plot([place + 0.15] * row["seeds"], row["values"], ".", color=colour, alpha=0.4)
  label = "mean, 95% interval and seeds" if any(row["seeds"] > 1 for row in rows) else "one seed"
  axes.set(xticks=[], xlim=(-0.6, len(rows) - 0.4), xlabel=label)
  axes.set_title(literal(f"{rows[0]['benchmark']}: {rows[0]['metric']}"), size=11)
  _format_rates(axes, rows[0]["metric"])


def _draw_pass_at_k(rows: Rows, styles: curves.Styles, axes: Any) -> None:
  """Draws each method's mean over seeds against k."""
  ticks: set[int] = set()
  for method, style in styles.items():
    own = [row for row in rows if row["method"] == method and row["metric"].startswith("pass@")]
    means = dict(sorted((int(row["metric"].removeprefix("pass@")), row["mean"]) for row in own))
    axes.plot(list(means), list(means.values()), marker="o", markersize=4, **style)
    ticks |= means.keys()
  axes.set(xscale="log", xlabel="k")
  axes.set_xticks(sorted(ticks), map(str, sorted(ticks)))
  axes.minorticks_off()
  axes.set_title(literal(f"{rows[0]['benchmark']}: pass@k"), size=11)
  _format_rates(axes, "pass@k")


def _format_rates(axes: Any, metric: str) -> None:
  from matplotlib.ticker import PercentFormatter

  if is_rate(metric):
    axes.yaxis.set_major_formatter(PercentFormatter(1))
