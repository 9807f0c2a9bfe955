"""One self-contained page of rollouts, turn by turn with their images. Everything is escaped."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rl4reason.data.images import Message, Picture, data_url
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.html import write_html

_PAGE = """<title>rl4reason rollouts</title>
<style>
  body { font: 15px/1.4 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em }
  summary { cursor: pointer; font-weight: 600; padding: .5em 0; border-top: 1px solid #ddd }
  div { white-space: pre-wrap; overflow-wrap: anywhere; padding: .5em .8em; margin: .4em 0 }
  .model { background: #eef4ff; font-family: ui-monospace, monospace; margin-left: 3em }
  .user { background: #f4f4f4; margin-right: 3em }
  img { display: block; min-width: 192px; max-width: 100%; image-rendering: pixelated }
</style>
{% macro user(message) %}<div class="user">{% for part in message %}{% if part is string %}\
{{ part }}{% else %}<img alt="An image that the model saw" src="{{ source(part) }}">{% endif %}\
{% endfor %}</div>{% endmacro %}
<h1>{{ title }}</h1>
{% for shown in rollouts %}<details {{ "open" if loop.first }}>
<summary>Rollout {{ loop.index }}: reward {{ "%.3g" % shown.reward }}, for the answer \
{{ shown.answer }}. Ended by: {{ shown.response.environment.ending or shown.response.finish }}.\
</summary>
{{ user(shown.opening) }}
{% for turn in shown.response.turns %}<div class="model">{{ turn.text }}</div>
{% if turn.reply %}{{ user(turn.reply) }}{% endif %}{% endfor %}
</details>
{% endfor %}
"""
_LARGEST = (448, 448)


class ShownRollout(NamedTuple):
  """One rollout as the page shows it, with its prompt, its gold answer and its reward."""

  opening: Message
  response: Response
  answer: str
  reward: float


def write_rollouts(path: Path, title: str, rollouts: Sequence[ShownRollout]) -> None:
  """Writes the rollouts as one HTML page with embedded images."""
  write_html(path, _PAGE, title=title, rollouts=rollouts, source=_source)


def _source(picture: Picture) -> str:
  (image := picture.load()).thumbnail(_LARGEST)
  return data_url(image)
