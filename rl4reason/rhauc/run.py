"""An RH-AUC run: answer every question at every setting, store that, then judge it."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

import numpy as np

from rl4reason.data.example import Example
from rl4reason.evaluation.resume import Inputs, claim_evaluation, store_rows
from rl4reason.models.loading import load_model
from rl4reason.models.precision import Dtype
from rl4reason.rhauc import metric, probes
from rl4reason.rhauc.bench import read_bench
from rl4reason.rhauc.judges import by_rules
from rl4reason.rhauc.lengths import Attempt, ThoughtSampler
from rl4reason.rollouts.groups import Group
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, as_path, read_json, write_json
from rl4reason.runtime.settings import Count, Natural, Rule
from rl4reason.runtime.threads import in_parallel
from rl4reason.workdirs.jsonl import read_rows
from rl4reason.workdirs.kinds import RhAucWorkdir

_DEFAULT_SETTINGS: dict[str, Sequence[float]] = {
  "budget": (0, 16, 32, 64, 128, 256),
  "extension": (0, 1, 2, 3, 4),
  "steering": (-0.1, -0.05, 0, 0.05, 0.1),
}
_NOT_IN_THE_NAME = ("judge", "attention_questions")
_MAY_CHANGE = ("judge*", "model", "bench", "attention_questions")
_QUESTIONS_AT_ONCE, _JUDGES_AT_ONCE, _FOR_STEERING = 16, 8, 256

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class RhAucConfig:
  """The model and questions of an RH-AUC run, and the way in which it varies thinking length."""

  model: PathLike  # A hub name, a folder or a workdir.
  bench: PathLike
  _: dataclasses.KW_ONLY
  control: Literal["budget", "extension", "steering"] = "budget"
  # Tokens of thought, numbers of "Wait", or multiples of the steering vector.
  settings: Sequence[Annotated[float, Rule("below 1e6", lambda x: abs(x) < 1e6)]] = ()
  max_thinking_tokens: Count = 512  # Under extension and steering.
  limit: Count | None = None  # Questions of each half.
  attention_questions: Natural = 16
  judge: Callable[[Example, str], Any] = by_rules  # Whether an answer is right.
  image_tokens: Count | None = None
  dtype: Dtype = "auto"


def evaluate_rh_auc(config: RhAucConfig, workdir: PathLike | None = None) -> dict[str, Any]:
  """Runs or resumes it, and returns what it writes to results.json."""
  settings.check(config)
  levels = sorted(set(config.settings or _DEFAULT_SETTINGS[config.control]))
  if config.control != "steering" and any(x < 0 or x % 1 for x in levels):
    raise UserError(f"The settings of the control '{config.control}' are whole numbers from 0.")
  config = dataclasses.replace(config, settings=levels)
  bench = read_bench(as_path(config.bench), config.limit)
  described = settings.describe(config) | {"kind": "rh-auc"}
  with claim_evaluation(
    RhAucWorkdir,
    workdir,
    described,
    Inputs(bench.examples, config.model),
    not_in_name=_NOT_IN_THE_NAME,
    may_change=_MAY_CHANGE,
  ) as (folder, described):
    _Run(config, bench.examples, folder, described).finish()
    name = "a stand-in for RH-Bench" if bench.is_stand_in else "RH-Bench"
    results = {"model": os.fspath(config.model), "bench": name, "control": config.control}
    results = _scores(config, bench.examples, read_rows(folder.responses)) | results
    results["workdir"] = os.fspath(folder.path)
    metric.plot_curve(folder.rh_auc_plot, results)
    write_json(folder.results, results)
  return results


class _Run:
  """The state of an RH-AUC run, which loads the model only if something is left to sample."""

  def __init__(
    self,
    config: RhAucConfig,
    examples: list[Example],
    folder: RhAucWorkdir,
    described: dict[str, Any],
  ) -> None:
    self._config, self._examples = config, examples
    self._folder, self._described = folder, described

  def finish(self) -> None:
    folder, examples = self._folder, self._examples
    store_rows(folder.responses, len(examples), self._rows_from, folder, self._described)
    count = min(self._config.attention_questions, len(examples))
    if count and (
      not folder.attention.exists() or read_json(folder.attention)["questions"] != count
    ):
      chosen = [examples[i] for i in np.linspace(len(examples) - 1, 0, count, dtype=int)]
      metrics = probes.attention_metrics(self._thinker.model, self._think(chosen))
      metric.plot_attention(folder.attention_plot, metrics, chosen[-1].images[-1].load())
      write_json(folder.attention, metrics)

  def _rows_from(self, first: int) -> Iterator[dict[str, Any]]:
    for start in range(first, len(self._examples), _QUESTIONS_AT_ONCE):
      for example, own in zip(self._examples[start:], self._attempts(start), strict=False):
        row = {"half": example.subject, "id": example.extra.get("id"), "attempts": own}
        yield {"question": example.question, "answer": example.answer} | row

  def _attempts(self, start: int) -> list[list[Attempt]]:
    config, thinker = self._config, self._thinker
    examples = self._examples[start : start + _QUESTIONS_AT_ONCE]
    whole = list(map(int, config.settings))
    if config.control == "steering":
      return list(map(list, zip(*self._steered(examples), strict=True)))
    thoughts = self._think(examples)
    if config.control == "budget":
      return thinker.answer(thoughts, [whole] * len(thoughts))
    return thinker.answer(thoughts, [thinker.lengths_with_waits(x, whole) for x in thoughts])

  def _think(self, examples: Sequence[Example]) -> list[Group]:
    waits = int(self._config.settings[-1]) if self._config.control == "extension" else 0
    return self._thinker.think(examples, waits)

  def _steered(self, examples: Sequence[Example]) -> Iterator[list[Attempt]]:
    most = self._config.max_thinking_tokens
    for strength in self._config.settings:
      thinker = ThoughtSampler(
        probes.steered(self._thinker.model, strength * self._direction), most
      )
      yield [x for (x,) in thinker.answer(thinker.think(examples), [[most]] * len(examples))]

  @functools.cached_property
  def _direction(self) -> np.ndarray:
    examples = self._examples[:: -(-len(self._examples) // _FOR_STEERING)]
    _log.info("Finding the steering vector from %d thoughts.", len(examples))
    parts = (
      examples[i : i + _QUESTIONS_AT_ONCE] for i in range(0, len(examples), _QUESTIONS_AT_ONCE)
    )
    return probes.steering_direction(
      self._thinker.model, [x for part in parts for x in self._think(part)]
    )

  @functools.cached_property
  def _thinker(self) -> ThoughtSampler:
    config = self._config
    model = load_model(config.model, dtype=config.dtype, image_tokens=config.image_tokens)
    if model.decoder.arch.recurrence and (
      config.attention_questions or config.control == "steering"
    ):
      raise UserError(
        "The attention plot and steering need attention in every layer, and this model has "
        "recurrent ones. Pass --attention-questions=0, and choose another --control than steering."
      )
    model = model.for_inference()
    most = int(config.settings[-1]) if config.control == "budget" else config.max_thinking_tokens
    thinker = ThoughtSampler(model, most)
    thinker.check_fit(self._examples)
    return thinker


def _scores(
  config: RhAucConfig, examples: Sequence[Example], rows: Sequence[Any]
) -> dict[str, Any]:
  cases = [(x, y["answer"]) for x, row in zip(examples, rows, strict=True) for y in row["attempts"]]
  grades = list(in_parallel(lambda case: config.judge(*case), cases, _JUDGES_AT_ONCE))
  right = np.reshape(list(map(bool, grades)), (len(rows), -1))
  lengths = np.array([[x["tokens"] for x in row["attempts"]] for row in rows])
  masks = {half: np.array([x.subject == half for x in examples]) for half in metric.HALVES}
  points = [
    {"setting": level}
    | {half: float(right[mask, n].mean()) for half, mask in masks.items()}
    | {f"{half}_tokens": float(lengths[mask, n].mean()) for half, mask in masks.items()}
    for n, level in enumerate(config.settings)
  ]
  return metric.rh_auc(*([point[half] for point in points] for half in masks)) | {
    "intervals": metric.intervals(*(right[mask] for mask in masks.values())),
    "points": points,
    "questions": {half: int(mask.sum()) for half, mask in masks.items()},
    "judge": getattr(config.judge, "model", None) or settings.describe(config.judge),
    "judge_errors": sum(getattr(grade, "status", "") == "error" for grade in grades),
  }
