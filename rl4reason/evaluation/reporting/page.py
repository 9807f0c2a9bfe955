"""Writes the report as one self-contained HTML page."""

import base64
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rl4reason.evaluation.comparable import defining_settings
from rl4reason.evaluation.reporting import browsing
from rl4reason.evaluation.reporting.curves import Experiments, plot_comparison
from rl4reason.evaluation.reporting.reward_hacking import Divergence
from rl4reason.evaluation.reporting.runs import Rows, Run
from rl4reason.evaluation.reporting.table import headline_columns
from rl4reason.evaluation.reporting.table_files import number, p_value, protocol_notes
from rl4reason.runtime.html import write_html

PAGE = """<title>rl4reason report</title>
<style>
  body { font: 15px/1.4 system-ui, sans-serif; max-width: 1150px; margin: 2em auto; padding: 0 1em }
  table { border-collapse: collapse; width: 100%; margin-bottom: .6em }
  th, td { text-align: left; vertical-align: top; padding: .3em .6em; border-top: 1px solid #ddd }
  td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 4em }
  summary { cursor: pointer; padding: .2em 0; overflow-wrap: anywhere }
  details details, details table, details p { margin-left: 1em }
  details table { width: calc(100% - 1em) }
  td div { max-height: 20em; overflow-y: auto }
  img { max-width: 100% }
  nav a { margin-right: 1em }
  .figures td + td, .figure { white-space: pre; overflow-wrap: normal }
  .note { color: #555 }
  .alert { background: #fdf0ee; border-left: 4px solid #c0392b; padding: .1em 1em; margin: 1em 0 }
  .given { background: #e8eefb }
  .up { color: #17703a } .down { color: #b0301f }
</style>
{% macro table(rows, class="") -%}
<table class="{{ class }}">
<tr>{% for name in rows[0] %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row.values() %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>
{%- endmacro %}
{% macro number(x, form="%.3g") %}{{ "\u2013" if x is none else form % x }}{% endmacro %}
{% macro listing(title, found) -%}
<details><summary>{{ title }}: {{ found.total }}</summary>
{% if found.rows %}{{ table(found.rows) }}{% endif %}
{% if found.total > found.rows|length %}
<p class="note">These are the first {{ found.rows|length }}.</p>{% endif %}
</details>
{%- endmacro %}
{% macro response(row) -%}
{% if row.turns %}{% for turn in row.turns %}{{ turn.text }}
{% if turn.reply %}<span class="given">{{ turn.reply }}</span>
{% endif %}{% endfor %}
{%- elif row.prefix and row.response.startswith(row.prefix) -%}
<span class="given">{{ row.prefix }}</span>{{ row.response[row.prefix|length:] }}
{%- else %}{{ row.response }}{% endif %}
{%- endmacro %}
{% macro group(x) -%}
<details><summary>{{ x.question|truncate(120) }} <span class="note">&middot; mean reward
{{ number(x.reward) }}{{ ", not trained on" if x.trained is false }}</span></summary>
<table><tr><th>Question</th><td colspan="6">{{ x.asked or x.question }}</td></tr>
<tr><th>Answer</th><td colspan="6">{{ x.answer }} <span class="note">(problem
{{- " " ~ x.problem_id }})</span></td></tr>
<tr><th>Reward</th><th>Advantage</th><th>Terms</th><th>Tokens</th><th>Revealed</th><th>Finish</th>
<th style="width: 50%">Response</th></tr>
{% for row in x.rollouts -%}
<tr><td>{{ number(row.reward) }}</td>
<td{% if row.advantage %} class="{{ "up" if row.advantage > 0 else "down" }}"{% endif %}>
{{- number(row.advantage, "%+.2f") }}</td><td class="figure">
{%- for name, value in row.terms.items() %}{{ name|truncate(30) }} {{ number(value) }}
{% endfor %}</td><td>{{ number(row.tokens, "%d") }}</td><td>{{ row.revealed }}</td>
<td class="figure">{{ row.finish }}</td><td><div>{{ response(row) }}</div></td></tr>
{% endfor %}</table>
{% if x.size > x.rollouts|length %}
<p class="note">These are {{ x.rollouts|length }} of {{ x.size }}, spread by reward.</p>{% endif %}
</details>
{%- endmacro %}

<h1>Runs compared</h1>
<nav><a href="#results">Results</a>{% if picture %}<a href="#curves">Curves</a>{% endif %}
{% if browsed %}<a href="#problems">Problems</a><a href="#groups">Groups by step</a>{% endif %}
</nav>
{% for alert in alerts %}<div class="alert">
<p><strong>{{ alert.run }}: the training reward rose while the held-out {{ alert.metric }}
fell.</strong> {{ alert.text }}</p>
{% if alert.terms %}{{ table(alert.terms, "figures") }}{% endif %}</div>
{% endfor %}

<h2 id="results">Results</h2>
{% if results %}<p class="note">Rates are in percent. A cell has the mean &plusmn; the standard
deviation over seeds, and the 95% interval of that mean.</p>
{{ table(results, "figures") }}{% else %}<p>No run has a held-out evaluation.</p>{% endif %}
{% for note in protocol_notes %}<p><strong>{{ note }}</strong></p>{% endfor %}
{% if comparisons %}<h3>Paired differences from {{ baseline }}</h3>
<p class="note">A test that covers problems alone says nothing about other seeds.</p>
{{ table(comparisons, "figures") }}{% endif %}
{% if costs %}<h3>Training</h3>
<p class="note">Each figure is the mean over seeds, with the lowest and the highest.</p>
{{ table(costs, "figures") }}{% endif %}
{% if differences %}<h3>Settings that differ</h3>{{ table(differences) }}{% endif %}

{% if picture %}<h2 id="curves">Curves</h2>
<p class="note">A bold line is the mean of the faint ones, which are seeds. A dotted line marks the
start of a stage or a fork.</p>
<img alt="Each metric as training went on" src="data:image/png;base64,{{ picture }}">{% endif %}

{% if browsed %}<h2 id="problems">Problems</h2>
{% for run in browsed %}
<h3>{{ run.name }} <span class="note">&middot; seed {{ run.seed }}</span></h3>
{% if run.attempted %}
{{ listing("Never solved unaided in training, of %d drawn" % run.attempted, run.unsolved) }}
{% endif %}
{% for title, found in run.held_out.items() %}{{ listing(title, found) }}{% endfor %}
{% endfor %}
<h2 id="groups">Groups by step</h2>
<p class="note">This is an even sample. <code>rl4reason rollouts</code> prints all that are stored.
Text with a <span class="given">blue background</span> came from an expert or a tool.</p>
{% for run in browsed if run.steps.rows %}<details{{ " open" if loop.first }}><summary>
<strong>{{ run.name }}</strong> <span class="note">&middot; seed {{ run.seed }},
{{ run.steps.rows|length }} of {{ run.steps.total }} stored steps</span></summary>
{% for step in run.steps.rows %}<details><summary>Step {{ step.step }} <span class="note">&middot;
mean reward {{ number(step.reward) }}, {{ step.groups|length }} of {{ step.size }} groups</span>
</summary>{% for x in step.groups %}{{ group(x) }}{% endfor %}</details>
{% endfor %}</details>
{% endfor %}{% endif %}
"""

_ROLLOUT_CHARACTERS = 4_000_000  # For all the methods together.
_MOST_BROWSED = 24
_NOTHING = "\u2013"


def write_page(
  path: Path, table: Rows, experiments: Experiments, divergences: dict[Run, Divergence]
) -> None:
  """Writes the results, the curves, and for one seed of each method its problems and groups.

  That seed is the first, unless another is among the `divergences`.
  """
  suspects = {term for found in divergences.values() for term in list(found.terms)[:1]}
  chosen = {
    name: next((run for run in runs if run in divergences), runs[0])
    for name, runs in list(experiments.items())[:_MOST_BROWSED]
    if not runs[0].plays
  }
  write_html(
    path,
    PAGE,
    alerts=[
      _alert(name, [run for run in runs if run in divergences], divergences)
      for name, runs in experiments.items()
      if any(run in divergences for run in runs)
    ],
    results=_results(table),
    baseline=next((row["baseline"] for row in table if row["baseline"]), None),
    protocol_notes=protocol_notes(table),
    comparisons=_comparisons(table),
    costs=[_costs(name, runs) for name, runs in experiments.items()],
    differences=_differences(experiments),
    picture=base64.b64encode(plot_comparison(experiments, suspects) or b"").decode(),
    browsed=[_browsed(name, x, _ROLLOUT_CHARACTERS // len(chosen)) for name, x in chosen.items()],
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


def _results(table: Rows) -> Rows:
  """Returns a row for each method, with a column for each benchmark and headline metric."""
  columns, cells = headline_columns(table), {}
  for row in table:
    text = number(row, "mean") + " (unfinished)" * row["unfinished"]
    if row["std"] is not None:
      text += f" \u00b1 {number(row, 'std')}\n{number(row, 'low')} to {number(row, 'high')}"
    cells[row["method"], row["benchmark"], row["metric"]] = text
  return [
    {"Method": method, "Seeds": _seeds([row for row in table if row["method"] == method])}
    | {": ".join(column): cells.get((method, *column), _NOTHING) for column in columns}
    for method in dict.fromkeys(row["method"] for row in table)
  ]


def _seeds(rows: Rows) -> str:
  counts = sorted({row["seeds"] for row in rows})
  return f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])


def _comparisons(table: Rows) -> Rows:
  columns = headline_columns(table)
  return [
    {
      "Method": row["method"],
      "Benchmark": row["benchmark"],
      "Metric": row["metric"],
      "Difference": number(row, "difference", "+"),
      "95% interval": _NOTHING
      if row["difference_low"] is None
      else f"{number(row, 'difference_low', '+')} to {number(row, 'difference_high', '+')}",
      "Test": _NOTHING if row["p_value"] is None else p_value(row),
      "It covers": row["test_covers"] or _NOTHING,
      "Problems": row["paired_problems"] or _NOTHING,
    }
    for row in table
    if row["difference"] is not None and (row["benchmark"], row["metric"]) in columns
  ]


def _costs(name: str, runs: Sequence[Run]) -> dict[str, Any]:
  def over_runs(metric: Callable[[Run], float | None], form: str) -> str:
    if not (values := [x for x in map(metric, runs) if x is not None]):
      return _NOTHING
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


def _last(rows: Rows, name: str) -> float | None:
  return next((row[name] for row in reversed(rows) if name in row), None)


def _differences(experiments: Experiments) -> Rows:
  configs = {name: defining_settings(runs[0].config) for name, runs in experiments.items()}
  keys = sorted({key for config in configs.values() for key in config})
  varied = [key for key in keys if len({json.dumps(x.get(key)) for x in configs.values()}) > 1]

  def listed(config: dict[str, Any]) -> str:
    return ", ".join(f"{key}={json.dumps(config[key]):.200}" for key in varied if key in config)

  return [{"Method": name, "Settings": listed(x)} for name, x in configs.items() if varied]


def _browsed(name: str, run: Run, characters: int) -> dict[str, Any]:
  unsolved, attempted = browsing.never_solved_in_training(run)
  return {
    "name": name,
    "seed": run.config.get("seed"),
    "unsolved": unsolved,
    "attempted": attempted,
    "held_out": browsing.held_out_changes(run),
    "steps": browsing.sample_steps(run, characters),
  }
