"""Many small training runs, one to a core, and their figures over seeds. Finished runs are kept."""

import collections
import copy
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

import rl4reason
from benchmarks.record import RESULTS
from rl4reason.runtime import settings
from rl4reason.runtime.files import read_json
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_rows

Figures = dict[str, float]


def on_every_core(function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> list[Any]:
  """`starmap` in processes that each keep to one core, which is quicker for a small model."""
  found = dict(as_finished(function, jobs))
  return [found[index] for index in range(len(jobs))]


def as_finished(
  function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]
) -> Iterator[tuple[int, Any]]:
  """Runs the jobs one to a core, and yields each one's index and result as it ends."""
  if not jobs:
    return
  cores, context = os.sched_getaffinity(0), multiprocessing.get_context("spawn")
  free = context.SimpleQueue()
  for core in cores:
    free.put(core)
  with context.Pool(min(len(cores), len(jobs)), _take_a_core, (free,)) as pool:
    yield from pool.imap_unordered(_numbered, [(i, function, x) for i, x in enumerate(jobs)])


def _numbered(job: tuple[int, Callable[..., Any], tuple[Any, ...]]) -> tuple[int, Any]:
  return job[0], job[1](*job[2])


def _take_a_core(free: Any) -> None:
  os.sched_setaffinity(0, [free.get()])
  configure_process()


def part_of(name: str, stages: Sequence[str], changes: Mapping[str, Any]) -> "rl4reason.Config":
  """A shipped recipe with only some of its stages, so that runs can share a warm-up."""
  config = rl4reason.load_config(name)
  config.stages = [stage for stage in config.stages if stage.name in stages]
  config.logging.tensorboard = False
  settings.override(config, copy.deepcopy(changes))
  return config


def results_of(config: "rl4reason.Config", workdir: Path) -> dict[str, Any]:
  """Trains, unless that run has finished: to open one again can take minutes."""
  stored = workdir / "results.json"
  return read_json(stored) if stored.exists() else rl4reason.train(config, workdir)


def train_for_flops(config: Any, flops: float) -> tuple["rl4reason.Model", Figures]:
  """Trains until `flops` are spent, as the rate falls to 0, and returns the model and its costs."""
  config = rl4reason.resolve_config(config)
  model = rl4reason.init_model(config.model, config.mesh)
  # With seed 0, the stream would begin with the very examples that the start was trained on.
  stream = rl4reason.ExampleStream(rl4reason.training_examples(config, model), config.seed + 1)
  optimizer, imitation = rl4reason.make_optimizer(config.optimizer), config.guide.imitation()
  learner = rl4reason.make_learner(model, config.objective, optimizer, imitation=imitation)
  spent = collections.defaultdict[str, float](float)
  state, started = learner.init(model), time.perf_counter()
  while spent["flops"] < flops:
    step = int(state.step)
    scored = rl4reason.collect(
      learner.model(state), stream, None if config.method == "sft" else config.reward,
      config.objective, n=config.samples_per_prompt, key=rl4reason.step_key(config.seed, step),
      guide=config.guide, step=step, prompts_per_step=config.prompts_per_step,
      sampling=config.sampling, prompt=config.prompt,
    )  # fmt: skip
    rate = config.optimizer.learning_rate * (1 - spent["flops"] / flops)
    state, metrics = learner.train_step(state, learner.make_batch(scored), learning_rate=rate)
    metrics = collections.defaultdict(float, metrics | scored.metrics)
    for phase in ("sample", "update"):
      spent["flops"] += metrics[f"flops_per_second_{phase}"] * metrics[f"seconds_{phase}"]
    for name in ("generated_tokens", "trace_tokens"):
      spent[name] += metrics[name]
  minutes = round((time.perf_counter() - started) / 60, 1)
  return learner.model(state), {"steps": int(state.step), "minutes": minutes, **spent}


def shared_warm_up(name: str, root: Path, seed: int) -> Path:
  """Trains a shipped config's "warm_up" stage once for a seed, and returns its workdir."""
  config = part_of(name, ["warm_up"], {"seed": seed, "data.eval": None})
  workdir = root / f"warm_up/seed-{seed}"
  workdir.parent.mkdir(parents=True, exist_ok=True)
  with filelock.FileLock(workdir.with_suffix(".lock")):
    results_of(config, workdir)
  return workdir


def costs(workdir: Path, stage: str | None = None) -> Figures:
  """The shares count a trace once, however often it was shown. Seconds leave evaluations out."""
  rows = [x for x in read_rows(workdir / "metrics.jsonl") if stage in (None, x.get("stage"))]
  return {
    "steps": len(rows),
    "generated_tokens": sum(row["generated_tokens"] for row in rows),
    "trace_tokens_shown": sum(row.get("trace_tokens", 0) for row in rows),
    "traces_used": max(row.get("traces_used", 0) for row in rows),
    "trace_tokens_used": max(row.get("trace_tokens_used", 0) for row in rows),
    "seconds": sum(row["seconds"] for row in rows),
    "flops": sum(
      row.get(f"flops_per_second_{phase}", 0) * row.get(f"seconds_{phase}", 0)
      for row in rows
      for phase in ("sample", "update")
    ),
  }


def stage_costs(workdir: Path, stage: str) -> Figures:
  """Returns the steps and the minutes of one stage of a run, without its evaluations."""
  rows = [row for row in read_rows(workdir / "metrics.jsonl") if row["stage"] == stage]
  return {
    "steps": len(rows),
    "steps_with_gradient": sum(row["grad_norm"] > 0 for row in rows),
    "minutes": round(sum(row["seconds"] for row in rows) / 60, 1),
  }


def over_seeds(names: Sequence[str], figures: Sequence[Figures]) -> dict[str, Any]:
  """For each name and figure, the mean and every seed's value."""
  table = {}
  for name in dict.fromkeys(names):
    runs = [found for own, found in zip(names, figures, strict=True) if own == name]
    table[name] = {
      key: {
        "mean": round(statistics.fmean(run[key] for run in runs), 4),
        "seeds": [round(run[key], 4) for run in runs],
      }
      for key in runs[0]
    }
  return table


def median_scores(teams: Sequence[Mapping[str, Any]]) -> Figures:
  scored = [key for key in ("return", "win_rate") if teams[0][key] is not None]
  return {key: statistics.median(team[key] for team in teams) for key in scored}


def draw(name: str, workdirs: Sequence[Path]) -> None:
  """Writes the picture of `rl4reason report` as results/`name`.png."""
  from rl4reason.evaluation.reporting.curves import plot_comparison
  from rl4reason.evaluation.reporting.runs import read_experiments

  (RESULTS / f"{name}.png").write_bytes(plot_comparison(read_experiments(workdirs)) or b"")
