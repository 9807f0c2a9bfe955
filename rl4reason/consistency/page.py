"""One self-contained page with each solution's graph, suspect steps marked. All text is escaped."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl4reason.consistency.analysis import Analysis, Reading
from rl4reason.consistency.steps import REFUTED
from rl4reason.runtime.html import write_html

MOST_QUESTIONS = 50
_MOST_SOLUTIONS, _LONGEST_TEXT, _ROW = 16, 600, 48

_PAGE = """<title>rl4reason consistency</title>
<style>
  body { font: 15px/20px system-ui, sans-serif; max-width: 990px; margin: 2em auto; padding: 0 1em }
  summary { cursor: pointer; font-weight: 600; padding: .4em 0 }
  h2 { font-size: 1.05em; border-top: 1px solid #ccc; padding-top: 1em; overflow-wrap: anywhere }
  svg { float: left } ol { margin: 0 0 0 104px; padding: 0; list-style: none }
  li { height: {{ row - 4 }}px; margin-bottom: 4px; overflow: auto; padding: 0 .5em }
  .refuted { background: #fdd } .suspect { background: #fec } small { color: #555 }
</style>
<h1>Solutions and their suspect steps</h1>
<p>An arc joins a step to one that uses it. Red steps are refuted, and amber ones are suspect.</p>
{% for question, solutions in questions %}<h2>{{ question }}</h2>
{% for s in solutions %}<details {{ "open" if s.is_best }}>
<summary>Response {{ s.number }}{{ ", the best" if s.is_best }}: answer {{ s.answer }}, \
confidence {{ "%.2f" % s.confidence }}{{ ", no step could be read" if not s.steps }}</summary>
<svg width="100" height="{{ row * s.steps|length }}">
{% for step in s.steps %}{% for y, reach in step.arcs %}<path fill="none" stroke="#777"
  d="M 74 {{ y }} C {{ 74 - reach }} {{ y }} {{ 74 - reach }} {{ step.y }} 74 {{ step.y }}"/>
{% endfor %}<circle cx="86" cy="{{ step.y }}" r="12" stroke="#333"
  fill="{{ {'refuted': '#f88', 'suspect': '#fc6', '': '#fff'}[step.mark] }}"/>
<text x="86" y="{{ step.y + 4 }}" font-size="12" text-anchor="middle">{{ loop.index0 }}</text>
{% endfor %}</svg>
<ol>{% for step in s.steps %}<li class="{{ step.mark }}">{{ step.text }}
<small>{{ step.note }}</small></li>{% endfor %}</ol>
</details>
{% endfor %}{% endfor %}
"""


def write_page(path: Path, analyses: Sequence[tuple[str, Analysis]]) -> None:
  """Writes the page for some questions, each given with its analysis."""
  questions = [(question[: 4 * _LONGEST_TEXT], _solutions(found)) for question, found in analyses]
  write_html(path, _PAGE, questions=questions, row=_ROW)


def _solutions(found: Analysis) -> list[dict[str, Any]]:
  best = found.best
  return [
    {"number": n, "is_best": n == best, "answer": str(x.answer)[:80], "confidence": x.confidence}
    | {"steps": [_step(x, number) for number in range(len(x.steps))]}
    for n, x in enumerate(found.readings)
    if n < _MOST_SOLUTIONS or n == best
  ]


def _step(reading: Reading, number: int) -> dict[str, Any]:
  step, reasons = reading.steps[number], reading.reasons(number)
  support = f"stated by {reading.support[number]:.0%} of the others"
  return {
    "text": step.text[:_LONGEST_TEXT],
    "y": _ROW * number + _ROW // 2 - 2,
    "arcs": [(_ROW * n + _ROW // 2 - 2, min(90, 22 * (number - n))) for n in step.parents],
    "mark": "refuted" if set(reasons) & set(REFUTED) else "suspect" if reasons else "",
    "note": "; ".join([*(fault.replace("_", " ") for fault in step.faults), support]),
  }
