"""Evaluates a run's model on its held-out examples: along the way, and for pass@k at the end."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from rl4reason.data.example import Example
from rl4reason.evaluation.final import final_pass_at_k
from rl4reason.evaluation.held_out import decode_greedily, forced_metrics, held_out_metrics
from rl4reason.evaluation.viewer import Shown, write_rollouts
from rl4reason.evaluation.workdirs import TrainWorkdir
from rl4reason.models.model import Model
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.numbers import mentions_answer
from rl4reason.rewards.protocol import AnyReward, hooks_of
from rl4reason.rewards.scoring import score_group
from rl4reason.rollouts.prompt_config import PromptConfig
from rl4reason.rollouts.responses import Response
from rl4reason.rollouts.sampling_config import SamplingConfig
from rl4reason.runtime.files import write_bytes
from rl4reason.runtime.settings import describe, digest
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.environments import Environment
from rl4reason.sampling.local import LocalGenerator
from rl4reason.sampling.prompts import Prompter

LENIENT_TOKENS = 4  # The lenient baseline gets this many times the tokens.
_ROLLOUTS_SHOWN = 8

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HeldOutEvaluator:
  """The held-out examples of a run, with how they are asked and graded. Every host takes part."""

  examples: Sequence[Example]
  reward: AnyReward
  prompt: PromptConfig
  sampling: SamplingConfig
  environment: Environment | None
  workdir: TrainWorkdir

  def greedy(
    self, model: Model, step: int, *, lenient: bool
  ) -> tuple[dict[str, Any], float | None]:
    """Decodes greedily, and writes the pictures and reports that the task has.

    Returns:
      The metrics, and if `lenient` also the accuracy with more tokens and the answer anywhere.
    """
    examples, limit = self.examples, self.sampling.max_new_tokens
    prompter = Prompter(model.tokenizer, self.prompt, self.environment)
    # A greedy response under the usual limit is the start of the longer one, so one pass serves.
    tokens = LENIENT_TOKENS * limit if lenient else limit
    _log.info("Evaluating on %d held-out problems, with %d tokens.", len(examples), tokens)
    sampling = dataclasses.replace(self.sampling, max_new_tokens=tokens)
    rows = decode_greedily(model, examples, prompter, sampling)
    responses = [prompter.response(row.cut(limit) if lenient else row) for row in rows]
    metrics = held_out_metrics(examples, responses, self.reward)
    metrics |= forced_metrics(model, examples, prompter, self.sampling, self.reward)
    metrics |= self._task_report(model, prompter, responses)
    if self.environment or self.prompt.tools or any(example.images for example in examples):
      self.workdir.write(self._write_rollouts, prompter, responses, step)
    if not lenient:
      return metrics, None
    uncut = list(map(prompter.response, rows))
    return metrics, held_out_metrics(examples, uncut, mentions_answer)["accuracy"]

  def pass_at_k(self, model: Model, step: int, k: int, sampling: SamplingConfig) -> dict[str, Any]:
    """Samples `k` responses to each example into the workdir, and returns the metrics of `eval`."""
    # Stored scores belong to the reward that gave them. The verifier grades the text again.
    is_verifier = isinstance(self.reward, CorrectAnswer)
    scored_by = [] if is_verifier else [self.workdir.stored_config()["inputs"]["reward"]]
    mark = digest([k, describe(dataclasses.replace(sampling, max_rows=1)), *scored_by])[:8]
    path = self.workdir.generations / f"step-{step}-{mark}.jsonl"
    generator = LocalGenerator(model, self.prompt, sampling, self.environment)
    return final_pass_at_k(generator, self.examples, self.reward, k, path, self.workdir.check_held)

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

  def _write_rollouts(self, prompter: Prompter, responses: Sequence[Response], step: int) -> None:
    shown = [
      Shown(prompter.message(x), y, x.answer, score_group(self.reward, x, [y]).total[0])
      for x, y in zip(self.examples[:_ROLLOUTS_SHOWN], responses, strict=False)
    ]
    write_rollouts(self.workdir.rollouts, f"Held out, at step {step}", shown)
