"""The quick start's reward and evaluation in TRL's terms. Both use the quick start's own grader."""

from typing import Any

import transformers

from rl4reason.data.example import Example
from rl4reason.rollouts.responses import Response
from rl4reason.tasks.expressions import ExpressionAnswer


class ExpressionTask:
  """Grades the completions of `model`, which ends them at the workload's stop tokens."""

  def __init__(self, model: Any, workload: dict[str, Any]) -> None:
    self._model, self._workload = model, workload
    self._tokenizer = transformers.AutoTokenizer.from_pretrained(
      workload["model"], padding_side="left"
    )
    self._stops = [self._tokenizer.eos_token_id, *workload["stop_ids"]]
    model.generation_config.eos_token_id = self._stops

  def reward(
    self, completion_ids: list[list[int]], answer: list[str], solution: list[str], **_: Any
  ) -> list[float]:
    """Returns each completion's reward."""
    return [sum(x.values()) for x in map(self._grade, completion_ids, answer, solution)]

  def accuracy(self) -> float:
    """Returns the greedy accuracy on the held-out problems."""
    rows, limit = self._workload["held_out"], self._workload["new_tokens"]
    inputs = self._tokenizer([x["prompt"] for x in rows], return_tensors="pt", padding=True)
    outputs = self._model.generate(**inputs, do_sample=False, max_new_tokens=limit)
    completions = outputs[:, inputs["input_ids"].shape[1] :].tolist()
    pairs = zip(completions, rows, strict=True)
    right = sum(self._grade(ids, x["answer"], x["solution"])["correct"] for ids, x in pairs)
    return right / len(rows)

  def _grade(self, ids: list[int], answer: str, solution: str) -> dict[str, float]:
    text = self._tokenizer.decode(ids, skip_special_tokens=True)
    response = Response(str(text), finish="stop_token" if ids[-1] in self._stops else "length")
    return ExpressionAnswer()(Example("?", answer, solution), response)
