"""Gathers each method's scores, by benchmark, metric, seed and problem, from its workdirs."""

import collections
import dataclasses
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4reason.evaluation.comparable import Protocol, protocol_of, trained_by
from rl4reason.evaluation.regrade import graded_as_stored
from rl4reason.evaluation.reporting.runs import Run, folder_names, grouped, without_seed
from rl4reason.evaluation.stored import benchmark_name, have_failed, read_generations
from rl4reason.evaluation.summary import pass_rates, shown_ks
from rl4reason.evaluation.tally import tally
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.runtime.files import as_path
from rl4reason.workdirs.jsonl import read_lines
from rl4reason.workdirs.kinds import EvalWorkdir

Column = tuple[str, str]  # A benchmark and a metric.
# A score by problem. Where only their mean is stored, that is the one entry, under `ONLY_MEAN`.
ProblemScores = dict[str, float]
ONLY_MEAN = ""

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Method:
  """A row of the results table."""

  name: str
  workdirs: list[Path]
  # Repeats of one seed, such as evaluations of one model, are listed together.
  scores: dict[Column, dict[Any, list[ProblemScores]]] = dataclasses.field(default_factory=dict)
  is_unfinished: bool = False  # Whether the scores are those of runs that have not finished.
  protocols: dict[Column, Protocol] = dataclasses.field(default_factory=dict)

  def add(self, seed: Any, found: Mapping[Column, ProblemScores], protocol: Protocol) -> None:
    """Adds what one workdir has found, and how it measured that."""
    for column, scores in found.items():
      self.protocols[column] = protocol | self.protocols.get(column, {})
      self.scores.setdefault(column, {}).setdefault(seed, []).append(scores)


@dataclasses.dataclass(frozen=True)
class _Evaluation:
  path: Path
  config: dict[str, Any]
  training: dict[str, Any] | None  # What `trained_by` says of its model.

  @property
  def model(self) -> str:
    """Tells the evaluated weights from others."""
    inputs = self.config.get("inputs", {})
    known = [inputs[name] for name in ("weights", "server", "served_model") if name in inputs]
    return str(known or self.config.get("weights") or self.config["model"])

  def method(self) -> list[Any]:
    """Returns JSON data that is equal for evaluations that belong in one row."""
    protocol = {key: x for key, x in protocol_of(self.config).items() if x}
    settings = [self.config.get("checkpoint", "latest"), protocol]
    if self.training:
      is_latest = self.config.get("checkpoint", "latest") == "latest"
      return [self.training["method"], settings, is_latest and self.training["unfinished_at"]]
    for path in (as_path(self.config["model"]), self.path):
      if without_seed(path) != path:
        return [os.fspath(without_seed(path)), settings]
    return [self.model, settings]


def read_methods(
  experiments: Mapping[str, Sequence[Run]], evaluations: Sequence[Path]
) -> list[Method]:
  """Returns the rows of the table.

  An evaluation of a training run's last weights joins that run's row, if the run is among the
  `experiments`, and all such evaluations of the method were made in one way.
  """
  methods = [_trained_method(name, runs) for name, runs in experiments.items()]
  groups = grouped(filter(None, map(_read_evaluation, evaluations)), _Evaluation.method)
  owners = [_owner(group, methods) for group in groups]
  for group, name, owner in zip(groups, _evaluation_names(groups), owners, strict=True):
    method = _evaluated_method(name, group)
    is_alone = sum(other is owner for other in owners) == 1
    if owner and is_alone and not owner.scores.keys() & method.scores.keys():
      owner.scores |= method.scores
      owner.protocols |= method.protocols
      owner.workdirs += method.workdirs
      continue
    taken = {other.name for other in methods}
    method.name = next(
      x for x in (name, f"{name} (eval)", os.fspath(group[0].path)) if x not in taken
    )
    methods.append(method)
  return methods


def _trained_method(name: str, runs: Sequence[Run]) -> Method:
  """Takes each run's last evaluation. Unfinished runs count only if no run has finished."""
  finished = [run for run in runs if run.results]
  method = Method(name, [run.workdir.path for run in runs], is_unfinished=not finished)
  for run in finished or runs:
    if run.evaluations:
      for scores, is_greedy in ((_held_out_scores(run), True), (_sampled_scores(run), False)):
        protocol = {} if run.plays else protocol_of(run.config, is_greedy=is_greedy)
        protocol["the steps of stages that ended early"] = run.short_stages
        method.add(run.config.get("seed"), scores, protocol)
  return method


def _held_out_scores(run: Run) -> dict[Column, ProblemScores]:
  last = run.evaluations[-1]
  if run.plays:
    names = [name for name in ("return", "win_rate") if last.get(name) is not None]
    return {("episodes", name): {ONLY_MEAN: last[name]} for name in names}
  metric, key = ("reward", "rewards") if last["accuracy"] is None else ("accuracy", "correct")
  if not (rows := run.held_out(last["step"])):
    return {(_benchmark_of(run), metric): {ONLY_MEAN: last[metric]}}
  return _by_column(
    (row["benchmark"], metric, row["fingerprint"], float(row["scores"][key][0]))
    for row in rows
    if not have_failed(row["scores"])[0]
  )


def _sampled_scores(run: Run) -> dict[Column, ProblemScores]:
  """Returns the pass@k that `evaluation.k` measured at the end of a run."""
  summary = run.results.get("pass_at_k", {})
  if "responses" in summary and (path := run.workdir.path / summary["responses"]).exists():
    return _graded(path)
  return {(_benchmark_of(run), name): {ONLY_MEAN: x} for name, x in pass_rates(summary).items()}


def _benchmark_of(run: Run) -> str:
  source = run.config.get("data", {}).get("eval")
  path = source.get("path") if isinstance(source, dict) else source
  return benchmark_name(path) if isinstance(path, str) else "held_out"


def _graded(source: Path) -> dict[Column, ProblemScores]:
  """Grades stored responses as their own run did, and returns each problem's pass@k."""
  problems = tally(read_generations(source), graded_as_stored(CorrectAnswer(), source)).problems
  if not all(problem.has_verdicts for problem in problems):
    return _by_column(
      (x.benchmark, "sampled_reward", x.key, x.rewards["reward"]) for x in problems if x.rewards
    )
  ks = shown_ks(min(len(problem.all_votes) for problem in problems))
  return _by_column(
    (x.benchmark, f"pass@{k}", x.key, float(x.pass_curve()[k - 1])) for x in problems for k in ks
  )


def _by_column(entries: Iterable[tuple[str, str, str, float]]) -> dict[Column, ProblemScores]:
  """Sorts (benchmark, metric, problem, score) into columns. A repeated question counts again."""
  columns = collections.defaultdict[Column, ProblemScores](dict)
  repeats = collections.Counter[tuple[str, str, str]]()
  for benchmark, metric, problem, score in entries:
    repeats[benchmark, metric, problem] += 1
    columns[benchmark, metric][f"{problem} {repeats[benchmark, metric, problem]}"] = score
  return dict(columns)


def _read_evaluation(path: Path) -> _Evaluation | None:
  workdir = EvalWorkdir(path)
  config = workdir.read_config("eval")
  if sum(1 for _ in read_lines(workdir.responses)) < config["problems"]:
    _log.warning("%s has not finished, and is left out.", path)
    return None
  is_served = config.get("server", {}).get("url")
  training = None if is_served else config.get("trained_by") or trained_by(config["model"])
  return _Evaluation(path, config, training)


def _evaluated_method(name: str, evaluations: Sequence[_Evaluation]) -> Method:
  """Takes each model as a seed. If there is only one, its sampling seeds serve instead."""
  method = Method(name, [evaluation.path for evaluation in evaluations])
  has_one_model = len({evaluation.model for evaluation in evaluations}) == 1
  for evaluation in evaluations:
    if has_one_model:
      seed = f"sampling {evaluation.config['seed']}"
    else:
      seed = evaluation.training["seed"] if evaluation.training else evaluation.model
    method.add(seed, _graded(evaluation.path), protocol_of(evaluation.config))
  return method


def _owner(group: Sequence[_Evaluation], methods: Sequence[Method]) -> Method | None:
  """Returns the training method whose present last weights the evaluations are of, if any."""
  for evaluation in group:
    training, checkpoint = evaluation.training, evaluation.config.get("checkpoint", "latest")
    if not training or checkpoint != "latest" or training != trained_by(training["path"]):
      return None
  paths = {x.training["path"] for x in group if x.training}
  return next((x for x in methods if paths <= set(map(os.fspath, x.workdirs))), None)


def _evaluation_names(groups: Sequence[Sequence[_Evaluation]]) -> list[str]:
  """Names a group by its folder, or by its model where it has several or one of a default name."""
  homes = []
  for group in groups:
    folders = list({without_seed(evaluation.path) for evaluation in group})
    is_named = len(folders) == 1 and not re.fullmatch("eval-[0-9a-f]{8}", folders[0].name)
    homes.append(folders[0] if is_named else None)
  by_folder = iter(folder_names([[home] for home in homes if home]))
  return [
    next(by_folder) if home else _model_name(group[0].config)
    for home, group in zip(homes, groups, strict=True)
  ]


def _model_name(config: Mapping[str, Any]) -> str:
  name, checkpoint = without_seed(as_path(config["model"])).name, config.get("checkpoint", "latest")
  return name if checkpoint == "latest" else f"{name}:{checkpoint}"
