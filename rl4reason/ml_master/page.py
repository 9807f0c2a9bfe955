"""One self-contained page of a search. All text in it is escaped."""

import base64
import difflib
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl4reason.ml_master.coder import clipped
from rl4reason.ml_master.tree import Node, Tree
from rl4reason.runtime.html import write_html

_LONGEST, _DEEPEST = 20_000, 30
_PAGE = """<title>rl4reason search</title>
<style>
  body { font: 15px/1.4 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
  details { border-left: 2px solid #ccc; padding-left: .5em } summary { cursor: pointer }
  pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f6f6; padding: .5em }
  .buggy > summary { color: #b22 } .best > summary { font-weight: 700 } img { max-width: 100% }
  ins { background: #dfd; text-decoration: none } del { background: #fdd; text-decoration: none }
</style>
<h1>The search</h1>
{% if picture %}<img alt="Each node's score, and the best so far"
  src="data:image/png;base64,{{ picture }}">{% endif %}
{% for node, depth, diff in nodes %}{% set result = node.result %}
<details style="margin-left: {{ 1.2 * depth }}em"
  class="{{ 'buggy' if node.is_buggy else 'best' if node is sameas best }}">
<summary>{{ node.number }}. {{ node.parent.next_action }}:
{{ result.fault or "%.6g" % result.metric }}
&middot; {{ result.plan.partition(". ")[0][:90] }}</summary>
<p>{{ result.plan[:4000] }}</p>
<pre>{% for line in diff %}{% if line[0] == "+" %}<ins>{{ line }}</ins>{% elif line[0] == "-" %}\
<del>{{ line }}</del>{% else %}{{ line }}{% endif %}
{% endfor %}</pre>
{% if result.output %}<p>Its output:</p><pre>{{ result.output }}</pre>{% endif %}
</details>{% endfor %}
"""


def write_page(path: Path, tree: Tree, rows: Sequence[dict[str, Any]]) -> None:
  """Writes a search's tree, with each node's diff, as one HTML file."""
  write_html(path, _PAGE, nodes=_depth_first(tree), best=tree.best, picture=_picture(tree, rows))


def _depth_first(tree: Tree) -> Iterator[tuple[Node, int, list[str]]]:
  stack = [(node, 0) for node in reversed(tree.nodes[0].children)]
  while stack:
    node, depth = stack.pop()
    new, old = (clipped(x.result.code, _LONGEST).splitlines() for x in [*node.path()][:2])
    yield node, min(depth, _DEEPEST), [*difflib.unified_diff(old, new, lineterm="", n=2)][2:]
    stack += [(child, depth + 1) for child in reversed(node.children)]


def _picture(tree: Tree, rows: Sequence[dict[str, Any]]) -> str:
  from matplotlib.figure import Figure

  if not (
    scored := [(row["seconds"], row["metric"]) for row in rows if row.get("metric") is not None]
  ):
    return ""
  times, scores = zip(*scored, strict=True)
  figure = Figure(figsize=(7, 3), dpi=110, layout="constrained")
  panel = figure.add_subplot(xlabel="Seconds", ylabel="Validation score")
  panel.plot(times, scores, "o", color="C7", ms=4, label="a working node")
  best = list(itertools.accumulate(scores, min if tree.lower_is_better else max))
  panel.step(times, best, where="post", label="the best so far")
  panel.legend(frameon=False)
  panel.spines[["top", "right"]].set_visible(False)
  figure.savefig(file := io.BytesIO(), format="png")
  return base64.b64encode(file.getvalue()).decode()
