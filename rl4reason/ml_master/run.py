"""A search from its task to its best script and submission."""

import dataclasses
import functools
import importlib.util
import logging
import os
import tempfile
from dataclasses import field
from pathlib import Path
from typing import Any, Literal

from rl4reason.evaluation.run import EvalConfig
from rl4reason.ml_master import config_task
from rl4reason.ml_master.coder import Coder, ModelCoder
from rl4reason.ml_master.execution import execute
from rl4reason.ml_master.final_submission import write_final_submission
from rl4reason.ml_master.grammar import Proposer
from rl4reason.ml_master.inputs import write_task
from rl4reason.ml_master.page import write_page
from rl4reason.ml_master.search import Budget, Search
from rl4reason.ml_master.task import VALIDATION_ROWS, FolderTask, Task
from rl4reason.ml_master.tree import Tree, TreeConfig
from rl4reason.rollouts.config import PromptConfig, SamplingConfig
from rl4reason.runtime import settings
from rl4reason.runtime.defaults import auto, is_auto
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, in_bucket, write_bytes, write_json
from rl4reason.runtime.settings import Count, Seed
from rl4reason.sampling.connection import ServerConfig
from rl4reason.sandbox.scripts import ScriptLimits
from rl4reason.workdirs.identity import check_inputs
from rl4reason.workdirs.kinds import SearchWorkdir

_MAY_CHANGE: tuple[str, ...] = (
  "task",
  "model",
  "registry",
  "ensemble",
  "workers",
  "memory",
  "budget.*",
  "limits.*",
  "prompt.*",
  "sampling.*",
  "server.*",
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class MlMasterConfig:
  """The settings of an ML-Master search. docs/methods/ml-master.md explains each."""

  task: PathLike  # A folder, a table with `target`, or "grpo_tiny".
  _: dataclasses.KW_ONLY
  target: str | None = None
  metric: str | None = None  # None takes it from the task's files.
  lower_is_better: bool | None = None  # For a metric that we do not know.
  registry: PathLike | None = (
    None  # A checkout of MLE-bench, for the task's grader and leaderboard.
  )
  validation_rows: Count = auto(VALIDATION_ROWS)  # Folds are added until as many rows are scored.
  ensemble: bool = True  # Whether to hand in an average of scripts, if that validates better.
  model: PathLike | None = None  # None draws scripts from a grammar.
  memory: Literal["prompt", "thought"] = "prompt"  # Where the parent's code and output go.
  workers: Count = 3
  seed: Seed = 0
  budget: Budget = field(default_factory=Budget)
  tree: TreeConfig = field(default_factory=TreeConfig)
  limits: ScriptLimits = field(default_factory=ScriptLimits)
  prompt: PromptConfig = field(default_factory=PromptConfig)
  sampling: SamplingConfig = field(default_factory=lambda: SamplingConfig(8192, 0.5))
  server: ServerConfig = field(default_factory=ServerConfig)


def run_ml_master(config: MlMasterConfig, workdir: PathLike) -> dict[str, Any]:
  """Runs a search, or resumes it, and returns what it writes to results.json."""
  settings.check(config)
  config.limits.check()
  if in_bucket((folder := SearchWorkdir(workdir)).path):
    raise UserError("A search needs a local workdir.")
  stored, may_change = folder.stored_config(), _MAY_CHANGE
  if stored and is_auto(config.validation_rows):  # Scores compare only on the same folds.
    config = dataclasses.replace(config, validation_rows=stored.get("validation_rows", 500))
  if (
    stored and "validation_rows" not in stored
  ):  # Version 1 stored neither it nor a guessed metric.
    may_change += ("validation_rows",) + ("metric",) * (stored.get("metric") is None)
  with tempfile.TemporaryDirectory() as scratch:
    task = _task(config, Path(scratch))
    coder = _coder(config, task)
    described = settings.describe(config) | {"kind": "ml-master"}
    described |= {"data": task.mark} if "data" in stored else {}
    with folder.claim(described, may_change):
      folder.write_config(described | check_inputs(folder, {"data": task.data_digest}))
      tree = Tree(config.tree, config.budget.nodes, lower_is_better=task.lower_is_better)
      search = Search(tree, config.budget, folder, config.seed)
      try:
        search.run(
          coder,
          functools.partial(execute, task, config.limits, is_ours=config.model is None),
          config.workers,
        )
      finally:
        write_page(folder.tree_page, tree, search.rows)
        if best := tree.best:
          write_bytes(folder.solution, best.result.code.encode(errors="replace"))
          write_bytes(folder.submission, (folder.submissions / f"{best.number}.csv").read_bytes())
      return _results(config, task, search, folder)


def _task(config: MlMasterConfig, scratch: Path) -> Task:
  path, metric = Path(config.task).expanduser(), config.metric
  if path.is_file():
    if not config.target:
      raise UserError(f"{path} is a file. Name the column to predict with --target.")
    metric = write_task(path, config.target, scratch / "task", metric)
    path = scratch / "task"
  elif os.fspath(config.task) == config_task.NAME:
    return config_task.TuningTask()
  elif not path.is_dir():
    raise UserError(
      f"There is no task {path}. Give a folder, a table with --target, or {config_task.NAME}."
    )
  elif config.target:
    raise UserError(
      "--target is for a single table. A folder's sample submission names its targets."
    )
  (scratch / "held_out").mkdir()
  return FolderTask(
    path,
    scratch / "held_out",
    metric,
    config.lower_is_better,
    registry=config.registry,
    validation_rows=config.validation_rows,
  )


def _coder(config: MlMasterConfig, task: Task) -> Coder:
  if config.model is not None:
    source = EvalConfig(
      config.model, [], prompt=config.prompt, sampling=config.sampling, server=config.server
    )
    return ModelCoder(source, task.description, task.preview, config.memory == "thought")
  if config.server.url:
    raise UserError("Name the server's model with --model-path.")
  if not task.grammar:
    raise UserError(
      "Without a model, a task must be a train.csv and a test.csv whose metric we know. "
      "Give --model-path, or --metric."
    )
  if isinstance(task, FolderTask) and not all(map(importlib.util.find_spec, ("sklearn", "pandas"))):
    raise UserError("The scripts need scikit-learn and pandas: pip install 'rl4reason[search]'.")
  _log.info("No model was given, so scripts are drawn from a fixed grammar.")
  return Proposer(task.grammar)


def _results(
  config: MlMasterConfig, task: Task, search: Search, folder: SearchWorkdir
) -> dict[str, Any]:
  nodes, best = search.tree.nodes[1:], search.tree.best
  if not best:
    raise UserError(
      f"None of {len(search.rows)} attempts gave a working script. {folder.tree_page} shows why; "
      "with a larger budget, the same command goes on."
    )
  handed_in = write_final_submission(
    task, search.tree, folder, config.limits, may_ensemble=config.ensemble
  )
  results = {
    "coder": os.fspath(config.model) if config.model else "grammar",
    "nodes": len(nodes),
    "buggy_nodes": sum(node.is_buggy for node in nodes),
    "tokens": search.tokens,
    "best_node": best.number,
    "lower_is_better": task.lower_is_better,
    **handed_in,
    **task.report(folder.submission.read_bytes()),
  }
  write_json(folder.results, results)
  return results
