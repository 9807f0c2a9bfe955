"""Evaluates a run's model on its held-out examples: along the way, and for pass@k at the end."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rl4reason.data.example import Example
from rl4reason.data.images import Message, Picture, data_url
from rl4reason.evaluation.held_out import (
  decode_greedily,
  final_pass_at_k,
  forced_metrics,
  held_out_metrics,
  score_each,
)
from rl4reason.evaluation.scoring import scores_as_json
from rl4reason.evaluation.stored import Generations
from rl4reason.evaluation.stored_rollouts import problem_id
from rl4reason.models.model import Model
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.numbers import mentions_answer
from rl4reason.rewards.protocol import AnyReward, hooks_of
from rl4reason.rewards.scoring import Scores
from rl4reason.rollouts.config import SPEED_KEYS, PromptConfig, SamplingConfig
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.files import make_folder, write_bytes
from rl4reason.runtime.html import write_html
from rl4reason.runtime.settings import describe, digest
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.agents import Counterpart
from rl4reason.sampling.local import LocalGenerator
from rl4reason.sampling.prompts import Prompter
from rl4reason.workdirs.jsonl import write_rows
from rl4reason.workdirs.kinds import TrainWorkdir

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

LENIENT_TOKENS = 4  # The lenient baseline gets this many times the tokens.
_ROLLOUTS_SHOWN = 8

_log = logging.getLogger(__name__)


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


@dataclasses.dataclass(frozen=True)
class HeldOutEvaluator:
  """The held-out examples of a run, with how they are asked and graded. Every host takes part."""

  examples: Sequence[Example]
  reward: AnyReward
  prompt: PromptConfig
  sampling: SamplingConfig
  counterpart: Counterpart | None
  workdir: TrainWorkdir
  benchmarks: Mapping[str, str]  # By the fingerprint of each question.

  def greedy(
    self, model: Model, step: int, *, lenient: bool
  ) -> tuple[dict[str, Any], float | None]:
    """Decodes greedily, and stores the responses with any pictures and reports of the task.

    Returns:
      The metrics, and if `lenient` also the accuracy when an answer anywhere in a longer
      response counts too.
    """
    examples, limit = self.examples, self.sampling.max_new_tokens
    prompter = Prompter(model.tokenizer, self.prompt, self.counterpart)
    # A greedy response under the usual limit is the start of the longer one, so one pass serves.
    tokens = LENIENT_TOKENS * limit if lenient else limit
    _log.info("Evaluating on %d held-out problems, with %d tokens.", len(examples), tokens)
    sampling = dataclasses.replace(self.sampling, max_new_tokens=tokens)
    rows = decode_greedily(model, examples, prompter, sampling)
    responses = [prompter.response(row.cut(limit) if lenient else row) for row in rows]
    scored = score_each(examples, responses, self.reward)
    self.workdir.write(self._store, responses, scored, step)
    metrics = held_out_metrics(examples, responses, scored)
    metrics |= forced_metrics(model, examples, prompter, self.sampling, self.reward)
    metrics |= self._task_report(model, prompter, responses)
    if self.counterpart or self.prompt.tools or any(example.images for example in examples):
      self.workdir.write(self._write_rollouts, responses, scored, step)
    if not lenient:
      return metrics, None
    is_right = [
      mentions_answer(example, prompter.response(row)) or (scores.has_verdicts and scores.right[0])
      for example, row, scores in zip(examples, rows, scored, strict=True)
    ]
    return metrics, sum(map(bool, is_right)) / len(examples)

  def pass_at_k(self, model: Model, step: int, k: int, sampling: SamplingConfig) -> dict[str, Any]:
    """Samples `k` responses to each example into the workdir, and returns the metrics of `eval`."""
    # Stored scores belong to the reward that gave them. The verifier grades the text again.
    is_verifier = isinstance(self.reward, CorrectAnswer)
    inputs = self.workdir.stored_config()["inputs"]
    scored_by = [] if is_verifier else [inputs.get("evaluation.reward", inputs["reward"])]
    drawn_by = {key: x for key, x in describe(sampling).items() if key not in SPEED_KEYS}
    mark = digest([k, drawn_by | {"max_rows": 1}, *scored_by])[:8]  # As stored names have it.
    path = self.workdir.generations / f"step-{step}-{mark}.jsonl"
    generator = LocalGenerator(model, self.prompt, sampling, self.counterpart)
    results = final_pass_at_k(generator, self._problems(), self.reward, k, path, self.workdir)
    return results | {"responses": f"{path.parent.name}/{path.name}"}

  def _problems(self) -> list[Generations]:
    return [
      Generations(example, (), self.benchmarks.get(example.fingerprint(), "held_out"))
      for example in self.examples
    ]

  def _store(self, responses: Sequence[Response], scored: Sequence[Scores], step: int) -> None:
    rows = [
      dataclasses.replace(problem, responses=[response], scores=scores_as_json(scores)).as_row()
      | {"problem_id": problem_id(problem.example), "fingerprint": problem.example.fingerprint()}
      for problem, response, scores in zip(self._problems(), responses, scored, strict=True)
    ]
    make_folder(self.workdir.held_out)
    write_rows(self.workdir.held_out_at(step), rows)

  def _task_report(
    self, model: Model, prompter: Prompter, responses: Sequence[Response]
  ) -> dict[str, Any]:
    if not (report := hooks_of(self.reward).report):
      return {}

    def respond(examples: Sequence[Example]) -> list[Response]:
      return list(map(prompter.response, decode_greedily(model, examples, prompter, self.sampling)))

    with UserCode("reward"):
      metrics, files = report(self.examples, responses, respond)
    for name, content in files.items():
      self.workdir.write(write_bytes, self.workdir.path / name, content)
    return {"report": metrics}

  def _write_rollouts(
    self, responses: Sequence[Response], scored: Sequence[Scores], step: int
  ) -> None:
    shown = [
      ShownRollout(y.ending.opening or x.message(), y, x.answer, scores.total[0])
      for x, y, scores in zip(self.examples[:_ROLLOUTS_SHOWN], responses, scored, strict=False)
    ]
    write_rollouts(self.workdir.rollouts_page, f"Held out, at step {step}", shown)
