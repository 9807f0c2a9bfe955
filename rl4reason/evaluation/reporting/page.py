"""Writes the report as one self-contained HTML page."""

import base64
import gzip
import importlib.resources
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rl4reason.evaluation.comparable import defining_settings
from rl4reason.evaluation.reporting import browsing
from rl4reason.evaluation.reporting.curves import Experiments, every_curve, plot_comparison
from rl4reason.evaluation.reporting.reward_hacking import Divergence
from rl4reason.evaluation.reporting.runs import Rows, Run
from rl4reason.evaluation.reporting.table_files import NOTHING, protocol_notes, readable_tables
from rl4reason.runtime.html import write_html

_ROLLOUT_CHARACTERS = 80_000_000  # For all the runs together, before they are compressed.
_MOST_BROWSED = 24


def write_page(
  path: Path,
  table: Rows,
  experiments: Experiments,
  divergences: dict[Run, Divergence],
  *,
  is_live: bool,
) -> None:
  """Writes the results, the curves, and for one seed of each method its problems and rollouts.

  That seed is the first, unless another is among the `divergences`. With `is_live`, the page
  reloads itself.
  """
  suspects = {term for found in divergences.values() for term in list(found.terms)[:1]}
  chosen = {
    name: next((run for run in runs if run in divergences), runs[0])
    for name, runs in list(experiments.items())[:_MOST_BROWSED]
    if not runs[0].plays
  }
  samples = {
    f"{name}, seed {x.config.get('seed')}": browsing.stored_groups(
      x, _ROLLOUT_CHARACTERS // len(chosen)
    )
    for name, x in chosen.items()
  }
  groups = [x | {"run": name} for name, found in samples.items() for x in found.groups]
  data = {"methods": list(experiments), "metrics": every_curve(experiments), "groups": groups}
  files = importlib.resources.files(__package__)
  write_html(
    path,
    (files / "page.html").read_text("utf-8"),
    script=(files / "page.js").read_text("utf-8"),
    data=base64.b64encode(gzip.compress(json.dumps(data).encode(), 3, mtime=0)).decode(),
    has_rollouts=bool(groups),
    is_thinned=any(found.is_thinned for found in samples.values()),
    written=is_live and time.strftime("%H:%M:%S"),
    alerts=[
      _alert(name, [run for run in runs if run in divergences], divergences)
      for name, runs in experiments.items()
      if any(run in divergences for run in runs)
    ],
    tables=readable_tables(table),
    protocol_notes=protocol_notes(table),
    costs=_without_empty_columns([_costs(name, runs) for name, runs in experiments.items()]),
    differences=_differences(experiments),
    picture=base64.b64encode(plot_comparison(experiments, suspects) or b"").decode(),
    browsed=[_browsed(name, x) for name, x in chosen.items()],
  )


def describe_divergence(found: Divergence) -> str:
  """Returns the figures of a divergence, and the term that caused it, as sentences."""
  text = (
    f"From step {found.steps[0]} to {found.steps[1]}, the training reward went from "
    f"{found.reward[0]:.3g} to {found.reward[1]:.3g}, and the held-out {found.metric} from "
    f"{found.held_out[0]:.3g} to {found.held_out[1]:.3g}."
  )
  return text + "".join(f" The term that rose most is '{x}'." for x in list(found.terms)[:1])


def _alert(name: str, runs: Sequence[Run], divergences: dict[Run, Divergence]) -> dict[str, Any]:
  """Describes the first of a method's `runs` that diverged, and names the seeds of the others."""
  found, seeds = divergences[runs[0]], [str(run.config.get("seed")) for run in runs]
  text = describe_divergence(found)
  text += f" Other seeds with this alert: {', '.join(seeds[1:])}." if seeds[1:] else ""
  terms = [
    {"Reward term": term, "Early": f"{a:.3g}", "Late": f"{b:.3g}", "Change": f"{b - a:+.3g}"}
    for term, (a, b) in found.terms.items()
  ]
  return {"run": f"{name}, seed {seeds[0]}", "metric": found.metric, "text": text, "terms": terms}


def _costs(name: str, runs: Sequence[Run]) -> dict[str, Any]:
  def over_runs(metric: Callable[[Run], float | None], form: str) -> str:
    if not (values := [x for x in map(metric, runs) if x is not None]):
      return NOTHING
    low, mean, high = (format(f(values), form) for f in (min, statistics.fmean, max))
    return mean if low == high else f"{mean}\n({low} to {high})"

  unfinished = sum(not run.results for run in runs)
  row = {
    "Method": name,
    "Runs": f"{len(runs)}, {unfinished} unfinished" if unfinished else len(runs),
    "Steps": over_runs(lambda x: _last(x.metrics, "step"), ",.0f"),
    "Seconds in steps": over_runs(lambda x: sum(row["seconds"] for row in x.metrics), ",.0f"),
  }
  if runs[0].plays:
    return row | {"Environment steps": over_runs(lambda x: _last(x.metrics, "env_steps"), ",.0f")}
  return row | {
    "Generated tokens": over_runs(lambda x: _last(x.metrics, "tokens"), ",.0f"),
    "Trace tokens used": over_runs(lambda x: _last(x.metrics, "trace_tokens_used"), ".0%"),
    "Held-out accuracy before": over_runs(lambda x: _last(x.evaluations[:1], "accuracy"), ".1%"),
  }


def _without_empty_columns(rows: Rows) -> Rows:
  names = {name for row in rows for name, x in row.items() if x != NOTHING}
  return [{name: x for name, x in row.items() if name in names} for row in rows]


def _last(rows: Rows, name: str) -> float | None:
  return next((row[name] for row in reversed(rows) if name in row), None)


def _differences(experiments: Experiments) -> Rows:
  configs = {name: defining_settings(runs[0].config) for name, runs in experiments.items()}
  keys = sorted({key for config in configs.values() for key in config})
  varied = [key for key in keys if len({json.dumps(x.get(key)) for x in configs.values()}) > 1]

  def listed(config: dict[str, Any]) -> str:
    return ", ".join(f"{key}={json.dumps(config[key]):.200}" for key in varied if key in config)

  return [{"Method": name, "Settings": listed(x)} for name, x in configs.items() if varied]


def _browsed(name: str, run: Run) -> dict[str, Any]:
  unsolved, attempted = browsing.never_solved_in_training(run)
  return {
    "name": name,
    "seed": run.config.get("seed"),
    "unsolved": unsolved,
    "attempted": attempted,
    "held_out": browsing.held_out_changes(run),
  }
