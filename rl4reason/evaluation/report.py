"""One self-contained page that compares training runs. Everything in it is escaped."""

import base64
import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rl4reason.evaluation.comparison_plot import plot_comparison
from rl4reason.evaluation.experiments import Rows, Run, essentials, read_experiments
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, absolute
from rl4reason.runtime.pages import write_html

_PAGE = """<title>rl4reason report</title>
<style>
  body { font: 15px/1.4 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
  table { border-collapse: collapse; width: 100% }
  th, td { text-align: left; vertical-align: top; padding: .3em .6em; border-top: 1px solid #ddd }
  td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 4em }
  summary { cursor: pointer; font-weight: 600; padding: .3em 0 }
  img { max-width: 100% }
</style>
{% macro table(rows) %}<table>
<tr>{% for name in rows[0] %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row.values() %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>{% endmacro %}
<h1>Runs compared</h1>
<p>Each metric is the mean over seeds; brackets and bands give the lowest and the highest.</p>
{{ table(summary) }}
{% if picture %}<h2>Curves</h2>
<img alt="Each metric as training went on" src="data:image/png;base64,{{ picture }}">
{% endif %}
{% if differences %}<h2>Settings that differ</h2>
{{ table(differences) }}{% endif %}
{% if samples %}<h2>Sample completions</h2>
<p>Of the first seed. A training response starts with any hint that it was given.</p>{% endif %}
{% for name, parts in samples.items() %}<details open><summary>{{ name }}</summary>
{% for title, rows in parts.items() if rows %}<p>{{ title }}</p>{{ table(rows) }}{% endfor %}
</details>
{% endfor %}
"""
_SAMPLES_SHOWN, _LONGEST_CELL = 4, 4000
_NOTHING = "\u2013"


def report(workdirs: Sequence[PathLike], output: PathLike) -> None:
  """Writes the page for the runs in or under `workdirs`. They may still be running."""
  path = absolute(output)
  if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
    raise UserError(f"The report is one HTML file, so it cannot be {output}.")
  experiments = read_experiments(workdirs)
  write_html(
    path,
    _PAGE,
    summary=[_summary(name, runs) for name, runs in experiments.items()],
    picture=base64.b64encode(plot_comparison(experiments) or b"").decode(),
    differences=_differences(experiments),
    samples={name: _samples(runs[0]) for name, runs in experiments.items() if not runs[0].plays},
  )


def _summary(name: str, runs: Sequence[Run]) -> dict[str, Any]:
  def over_seeds(metric: Callable[[Run], float | None], form: str) -> str:
    if not (values := [x for x in map(metric, runs) if x is not None]):
      return _NOTHING
    low, mean, high = (format(f(values), form) for f in (min, statistics.fmean, max))
    return mean if low == high else f"{mean}\n({low} to {high})"

  unfinished = sum(not run.finished for run in runs)
  steps = over_seeds(lambda x: _last(x.metrics, "step"), ",.0f")
  if runs[0].plays:
    metrics = {
      "Return": over_seeds(lambda x: _last(x.evaluations, "return"), ".2f"),
      "Win rate": over_seeds(lambda x: _last(x.evaluations, "win_rate"), ".1%"),
      "Steps": steps,
      "Environment steps": over_seeds(lambda x: _last(x.metrics, "env_steps"), ",.0f"),
    }
  else:
    metrics = {
      "Held-out accuracy before": over_seeds(lambda x: _last(x.evaluations[:1], "accuracy"), ".1%"),
      "After": over_seeds(lambda x: _last(x.evaluations[1:], "accuracy"), ".1%"),
      "Steps": steps,
      "Generated tokens": over_seeds(lambda x: _last(x.metrics, "tokens"), ",.0f"),
      "Trace tokens used": over_seeds(lambda x: _last(x.metrics, "trace_tokens_used"), ".0%"),
    }
  return {
    "Runs": name,
    "Seeds": f"{len(runs)}, {unfinished} unfinished" if unfinished else len(runs),
    **metrics,
    "Seconds in steps": over_seeds(lambda x: sum(row["seconds"] for row in x.metrics), ",.0f"),
  }


def _last(rows: Rows, name: str) -> float | None:
  return next((row[name] for row in reversed(rows) if name in row), None)


def _differences(experiments: Mapping[str, Sequence[Run]]) -> Rows:
  configs = {name: essentials(runs[0].config) for name, runs in experiments.items()}
  keys = sorted({key for config in configs.values() for key in config})
  varied = [key for key in keys if len({json.dumps(x.get(key)) for x in configs.values()}) > 1]

  def listed(config: dict[str, Any]) -> str:
    return ", ".join(f"{key}={json.dumps(config[key]):.200}" for key in varied if key in config)

  return [{"Runs": name, "Settings": listed(x)} for name, x in configs.items() if varied]


def _samples(run: Run) -> dict[str, Rows]:
  def shown(rows: Rows, *names: str) -> Rows:
    columns = ("question", "answer", *names, "response", "reward")
    return [{x.capitalize(): _cell(row.get(x)) for x in columns} for row in rows[:_SAMPLES_SHOWN]]

  return {
    "Held out, unaided and greedy, at the last evaluation": shown(
      run.evaluations[-1].get("samples", []) if run.evaluations else []
    ),
    "From training, with the number of trace tokens revealed": shown(run.samples, "revealed"),
  }


def _cell(value: Any) -> str:
  text = _NOTHING if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
  return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + " [cut]"
