"""Draws each method's metrics as training went on: the mean, and a faint line for each seed."""

import dataclasses
import functools
import io
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rl4reason.evaluation.plots import literal
from rl4reason.evaluation.reporting.runs import Rows, Run
from rl4reason.evaluation.reporting.table import headline_columns, is_rate
from rl4reason.evaluation.summary import pass_rates

Experiments = Mapping[str, Sequence[Run]]
Styles = Mapping[str, Mapping[str, Any]]  # Matplotlib's keywords for each method's lines.

_POINTS = 60  # Training metrics are noisy, so they are averaged in at most this many stretches.
_COLUMNS, _MOST_TERMS = 3, 12
_AXES = {
  "step": "steps",
  "tokens": "generated tokens",
  "env_steps": "environment steps",
  "k": "k (dashed: at the start)",
}


@dataclasses.dataclass(frozen=True)
class Panel:
  """One plot: a metric of some of each run's `rows`, against an `axis`."""

  title: str
  rows: str  # See `rows_of`.
  metric: str
  axis: str = "step"
  dashed: "Panel | None" = None  # A second curve, to compare with.


_PANELS_OF_PLAY = [
  Panel(title, rows, metric, axis)
  for title, rows, metric in [
    ("Return in evaluation", "held_out", "return"),
    ("Win rate in evaluation", "held_out", "win_rate"),
    ("Return in training", "training", "return"),
    ("The world model's loss", "training", "loss"),
  ]
  for axis in ("env_steps", "step")
]
_IMAGINED = Panel("", "held_out", "imagined_return", "env_steps")
_HORIZON = "Horizon return (dashed: imagined)"
_PANELS_OF_PLAY.append(Panel(_HORIZON, "held_out", "real_return", "env_steps", _IMAGINED))
_REWARD_PANELS = [
  Panel("Held-out accuracy (greedy)", "held_out", "accuracy"),
  Panel("Held-out accuracy (greedy)", "held_out", "accuracy", "tokens"),
  Panel("Held-out reward", "held_out", "reward"),
  Panel("Held-out pass@1 (sampled)", "held_out", "pass@1"),
  Panel("Held-out pass@k", "last_by_k", "pass@k", "k", Panel("", "first_by_k", "pass@k", "k")),
  Panel("Held-out accuracy, forced", "held_out", "forced_accuracy"),
  Panel("Training reward, unaided", "unaided", "reward_unaided"),
  Panel("Training reward, unaided", "unaided", "reward_unaided", "tokens"),
  Panel("Training reward, guided", "training", "reward_guided"),
]
_OTHER_PANELS = [
  Panel("Share of the trace revealed", "sampled", "revealed"),
  Panel("Response length in tokens", "training", "length"),
  Panel("Share cut off at the limit", "training", "truncated"),
  Panel("Entropy", "training", "entropy"),
  Panel("KL from the reference", "training", "kl"),
  Panel("SFT loss", "supervised", "loss"),
]


def rows_of(run: Run, kind: str) -> Rows:
  """Returns a run's "held_out" evaluations, or its "training" steps, or a selection of those."""
  if kind == "unaided":  # In a stage with no guide, every response is unaided.
    return [x if "revealed" in x else x | {"reward_unaided": x.get("reward")} for x in run.metrics]
  if kind in ("first_by_k", "last_by_k"):
    measured = [rates for row in run.evaluations if (rates := pass_rates(row))] or [{}]
    rates = measured[0 if kind == "first_by_k" else -1]
    return [{"k": int(name.removeprefix("pass@")), "pass@k": x} for name, x in rates.items()]
  if kind in ("sampled", "supervised"):
    return [row for row in run.metrics if ("reward" in row) == (kind == "sampled")]
  return run.evaluations if kind == "held_out" else run.metrics


def panels_for(experiments: Experiments, first_terms: Collection[str] = ()) -> list[Panel]:
  """Returns the panels that apply to some run. Of many reward terms, `first_terms` stay."""
  runs = [run for own in experiments.values() for run in own]
  if any(run.plays for run in runs):
    panels = _PANELS_OF_PLAY
  else:
    names = (name for run in runs for row in run.metrics for name in row)
    terms = dict.fromkeys(x.removeprefix("reward/") for x in names if x.startswith("reward/"))
    shown = sorted(terms, key=lambda term: term not in first_terms)[:_MOST_TERMS]
    term_panels = [Panel(f"Reward term: {x}", "training", f"reward/{x}") for x in shown]
    panels = [*_REWARD_PANELS, *term_panels, *_OTHER_PANELS]
    if k := max((x["k"] for run in runs for x in rows_of(run, "last_by_k")), default=0):
      panels.insert(4, Panel(f"Held-out pass@{k} (sampled)", "held_out", f"pass@{k}"))
    if not any("reward_guided" in row for run in runs for row in run.metrics):
      panels = [dataclasses.replace(x, title=x.title.removesuffix(", unaided")) for x in panels]
  # A panel says nothing if it repeats an earlier one, or if it is zero and measures no success.
  distinct: dict[bytes, Panel] = {}
  for panel in panels if runs else ():
    steps, values = points = np.concatenate([_curve_of(run, panel) for run in runs], 1)
    if steps.any() and (values.any() or panel not in _OTHER_PANELS):
      distinct.setdefault(points.round(9).tobytes(), panel)
  return list(distinct.values())


def every_curve(experiments: Experiments) -> dict[str, list[list[Any]]]:
  """Returns each logged metric's curves, by method: the mean, and then those of several seeds."""
  found = {}
  for kind, prefix in (("training", ""), ("held_out", "held out: ")):
    rows = (row for runs in experiments.values() for run in runs for row in rows_of(run, kind))
    names = {name for row in rows for name, x in row.items() if _is_number(x)} - {"step", "tokens"}
    for name in sorted(names):
      panel, by_method = Panel(name, kind, name), []
      for runs in experiments.values():
        own = [points for run in runs if (points := _curve_of(run, panel)).size]
        by_method.append([x.T.tolist() for x in ([mean_curve(own), *own] if own[1:] else own)])
      found[prefix + name] = by_method
  return found


def _is_number(value: Any) -> bool:
  return isinstance(value, int | float) and math.isfinite(value)


def curve(rows: Rows, axis: str, metric: str) -> np.ndarray:
  """Returns the points [2, N]. Where `axis` stands still, as tokens do in SFT, the last counts."""
  last = {row[axis]: row[metric] for row in rows if _is_number(row.get(metric))}
  points = np.array(list(last.items()), float).reshape(-1, 2)
  if len(points) > _POINTS:
    points = np.array([part.mean(0) for part in np.array_split(points, _POINTS)])
  return points.T


def mean_curve(curves: Sequence[np.ndarray]) -> np.ndarray:
  """Returns the mean [2, N] of the seeds' curves, as far as all of them reach."""
  end = min(xs[-1] for xs, _ in curves)
  places = np.unique(np.minimum(np.concatenate([xs for xs, _ in curves]), end))
  return np.stack([places, np.mean([np.interp(places, xs, ys) for xs, ys in curves], axis=0)])


def line_styles(names: Sequence[str]) -> Styles:
  """Returns a colour and a kind of line for each method."""
  return {
    name: {"color": f"C{i % 10}", "linestyle": ("-", "--", ":", "-.")[i // 10 % 4]}
    for i, name in enumerate(names)
  }


def draw_panel(axes: Any, panel: Panel, experiments: Experiments, styles: Styles) -> None:
  """Draws one panel on Matplotlib `axes`, with a dotted line where a stage or a fork begins."""
  from matplotlib.ticker import EngFormatter

  boundaries: dict[int, str] = {}
  for name, runs in experiments.items():
    boundaries |= runs[0].boundaries() if panel.axis == "step" else {}
    if curves := [points for run in runs if (points := _curve_of(run, panel)).size]:
      axes.plot(*mean_curve(curves), marker="o", markevery=[-1], markersize=4, **styles[name])
      for points in curves if len(curves) > 1 else ():
        axes.plot(*points, alpha=0.3, linewidth=0.8, **styles[name])
    if panel.dashed and (curves := [x for run in runs if (x := _curve_of(run, panel.dashed)).size]):
      axes.plot(*mean_curve(curves), **{**styles[name], "linestyle": "--"}, linewidth=1)
  for step, label in boundaries.items():
    axes.axvline(step, color="0.5", linestyle=":", linewidth=1)
    place = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points"}
    axes.annotate(literal(label), (step, 1), (3, -2), va="top", color="0.4", size=8, **place)
  axes.set_title(literal(panel.title), size=11)
  axes.set_xlabel(_AXES[panel.axis])
  axes.xaxis.set_major_formatter(EngFormatter(sep=""))
  axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1, nbins=6)
  if panel.axis == "k":
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
  axes.spines[["top", "right"]].set_visible(False)


def panel_grid(count: int, styles: Styles) -> tuple[Any, list[Any]]:
  """Returns a figure with the methods' legend, and `count` axes in it."""
  from matplotlib.figure import Figure
  from matplotlib.lines import Line2D

  rows = -(-count // _COLUMNS)
  columns = -(-count // rows)
  width = 3.7 * columns
  per_line = max(1, int(width // (0.7 + 0.085 * max(map(len, styles)))))
  height = 2.6 * rows + 0.25 * -(-len(styles) // per_line)
  figure = Figure(figsize=(width, height), dpi=110, layout="constrained")
  lines = [Line2D([], [], **style) for style in styles.values()]
  figure.legend(
    lines, map(literal, styles), loc="outside upper center", ncols=per_line, frameon=False
  )
  return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def plot_comparison(experiments: Experiments, suspects: Collection[str] = ()) -> bytes | None:
  """Returns all the panels as a PNG, or None if there are none. `suspects` are marked terms."""
  if not (panels := panels_for(experiments, suspects)):
    return None
  styles = line_styles(list(experiments))
  figure, grid = panel_grid(len(panels), styles)
  last_step = max(len(run.metrics) for runs in experiments.values() for run in runs)
  for axes, panel in zip(grid, panels, strict=True):
    draw_panel(axes, panel, experiments, styles)
    if panel.axis == "step":
      axes.set_xlim(-0.03 * last_step, 1.03 * last_step)
    if panel.metric in [f"reward/{term}" for term in suspects]:
      axes.set_facecolor("#fdf0ee")
  figure.savefig(picture := io.BytesIO(), format="png")
  return picture.getvalue()


def _curve_of(run: Run, panel: Panel) -> np.ndarray:
  return curve(rows_of(run, panel.rows), panel.axis, panel.metric)


def draw_figure(table: Rows, experiments: Experiments, file_format: str) -> bytes:
  """Returns the figure as a "pdf", "svg" or "png" file."""
  import matplotlib

  styles = line_styles(list(dict.fromkeys([*experiments, *(x["method"] for x in table)])))
  drawers: list[Callable[[Any], None]] = [
    functools.partial(_draw_curve, panel, experiments, styles)
    for panel in panels_for(experiments)[:1]
  ]
  for benchmark, metric in headline_columns(table):
    own = [row for row in table if row["benchmark"] == benchmark]
    if metric.startswith("pass@") and metric != "pass@1":
      drawers.append(functools.partial(_draw_pass_at_k, own, styles))
    else:
      rows = [row for row in own if row["metric"] == metric]
      drawers.append(functools.partial(_draw_means, rows, styles))
  figure, grid = panel_grid(len(drawers), styles)
  for draw, axes in zip(drawers, grid, strict=True):
    draw(axes)
    axes.spines[["top", "right"]].set_visible(False)
  with matplotlib.rc_context({"pdf.fonttype": 42}):  # Many venues refuse the default, Type 3.
    figure.savefig(file := io.BytesIO(), format=file_format, bbox_inches="tight")
  return file.getvalue()


def _draw_curve(panel: Panel, experiments: Experiments, styles: Styles, axes: Any) -> None:
  draw_panel(axes, panel, experiments, styles)
  _format_rates(axes, panel.metric)


def _draw_means(rows: Rows, styles: Styles, axes: Any) -> None:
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


def _draw_pass_at_k(rows: Rows, styles: Styles, axes: Any) -> None:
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
