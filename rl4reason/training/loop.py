"""The loop of RL, SFT and ES: collect, update, record, evaluate, save, whatever the method."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

import jax

from rl4reason.data.example import Example
from rl4reason.evaluation.final import final_pass_at_k
from rl4reason.evaluation.held_out import decode_greedily, forced_metrics, held_out_metrics
from rl4reason.evaluation.viewer import Shown, write_rollouts
from rl4reason.evaluation.workdirs import TrainWorkdir
from rl4reason.models.model import Model
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.numbers import mentions_answer
from rl4reason.rewards.scoring import score
from rl4reason.rollouts.responses import Response
from rl4reason.runtime import hosts
from rl4reason.runtime.exits import Saver
from rl4reason.runtime.files import PathLike, write_bytes, write_json
from rl4reason.runtime.mesh import bytes_per_device, make_mesh
from rl4reason.runtime.progress import progress_bar
from rl4reason.runtime.settings import describe, digest
from rl4reason.runtime.stopping import StopRequest
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.local import LocalGenerator
from rl4reason.sampling.prompts import Prompter
from rl4reason.training import model_setup
from rl4reason.training.collector import Collector
from rl4reason.training.config import LENIENT_TOKENS, Config
from rl4reason.training.evolution.evolver import Evolver
from rl4reason.training.evolution.population import Population
from rl4reason.training.host_state import HostState
from rl4reason.training.learner import Learner
from rl4reason.training.opening import OpenedRun, open_run
from rl4reason.training.run_logger import RunLogger

_log = logging.getLogger(__name__)
_SHOWN = ("reward", "revealed", "entropy", "length", "grad_norm", "fitness_std")
_SHOWN_WITHOUT_SAMPLES = ("loss", "grad_norm")
_ROLLOUTS_SHOWN = 8
_MEMORY_ADVICE = (
  "Lower sampling.max_rows or micro_batch_tokens, or set model.remat=true, and the run resumes. "
  "In a new run, data.max_prompt_tokens and sampling.max_new_tokens can be lowered too."
)
# What does each half of a method's step.
_COLLECTORS = {"rl": Collector, "sft": Collector, "es": Population}
_LEARNERS: dict[str, Any] = {"rl": Learner, "sft": Learner, "es": Evolver}


def train(config: Config, workdir: PathLike) -> dict[str, Any]:
  """Runs or resumes an experiment, and returns what it writes to results.json."""
  with open_run(config, TrainWorkdir(workdir)) as opened:
    return opened.finished_results or _Run(opened).finish()


class _Run:
  """Between steps, `_history` and the learner's state describe the same step and can be saved."""

  def __init__(self, opened: OpenedRun) -> None:
    config, stages, workdir = opened.config, opened.stages, opened.workdir
    self._config, self._stages, self._workdir = config, stages, workdir
    self._edits, self._stop = opened.described.get("edits"), StopRequest()
    mesh, saved = make_mesh(config.mesh), opened.history.step if opened.history else None
    init_key, lora_key, self._key = jax.random.split(jax.random.key(config.seed), 3)

    self._history = history = opened.history or HostState(stage=next(iter(stages)))
    if saved is None:
      model = model_setup.starting_model(config.model, mesh, init_key)
    else:
      _log.info("Resuming from step %d.", saved)
      model = model_setup.stored_base(config.model, mesh, workdir)
    # Dropping examples from a run that began with them would change its data order.
    keeps_overlap = history.data_digest is not None
    self._problems = opened.problems.usable(config, stages, model, keeps_overlap=keeps_overlap)
    trained_on = self._problems.train_fingerprints()
    self._overlap = sum(x.fingerprint() in trained_on for x in self._problems.held_out)

    # Only input that has passed every check may bind the workdir to a config.
    self._workdir.write(workdir.write_config, opened.described)
    if saved is None:
      model_setup.store_base(model, config.model, workdir)
      self._workdir.write(workdir.train_questions.write_text, "\n".join(sorted(trained_on)))
    restore = None if saved is None else functools.partial(opened.checkpoints.load, saved)
    model = model_setup.trainable(model, config.model, lora_key)
    stage = stages[history.stage]
    self._learner = _LEARNERS[stage.method](model, stage, restore)
    self._saver = Saver(workdir, opened.checkpoints, lambda: dataclasses.asdict(history), saved)
    self._saver.finished(history.step, self._learner.state)
    self._workdir.write(self._open_records)

  def finish(self) -> dict[str, Any]:
    names = list(self._stages)
    with contextlib.ExitStack() as opened, self._stop.listening():
      if hosts.index() == 0:
        opened.callback(self._close_records)
      with self._saver.saving_on_exit(_MEMORY_ADVICE):
        for name in names[names.index(self._history.stage) :]:
          if not self._is_spent():
            self._run_stage(name)
        self._evaluate()
        self._save()
        results = self._history.results() | self._pass_at_k() | self._about_the_run()
      self._workdir.write(write_json, self._workdir.results, results)
    return results

  def _about_the_run(self) -> dict[str, Any]:
    return {
      "eval_problems": len(self._problems.held_out),
      "eval_problems_trained_on": self._overlap,
      "left_out": dict(self._problems.left_out),
      **({"edits": self._edits} if self._edits else {}),
      "param_bytes_per_device": bytes_per_device(self._learner.model.variables),
    }

  def _run_stage(self, name: str) -> None:
    config, history = self._stages[name], self._history
    begun = name == history.stage
    if not begun:
      # A stage starts from the weights of the one before, with a new optimiser and reference.
      self._evaluate()
      history.stage_ends[history.stage] = history.step
      self._save()
      self._learner.state.pop("optimizer", None)
      self._learner = _LEARNERS[config.method](self._learner.model, config)
    prompter = Prompter(self._model.tokenizer, config.prompt, config.environment)
    examples = self._problems.train[name]
    _log.info("%d training problems. A prompt: %r", len(examples), prompter.render(examples[0]))
    collector = _COLLECTORS[config.method](config, examples, self._model)
    if begun and history.collector is not None:
      collector.state = history.collector

    self._evaluate_if_due()
    if history.best_step == history.step == 0:
      self._save()
    done = history.stage_step if begun else 0
    with progress_bar(
      done, max(done, config.steps), f"{name}: step" if name else "step"
    ) as advance:
      for stage_step in range(done, config.steps):
        if self._is_spent():
          break
        row = self._step(name, stage_step, collector)
        shown = _SHOWN if "reward" in row else _SHOWN_WITHOUT_SAMPLES
        self._workdir.write(advance, {name: row[name] for name in shown if name in row})
        self._evaluate_if_due()
        if history.step % config.checkpoint_every == 0 or history.best_step == history.step:
          self._save()

  def _is_spent(self) -> bool:
    budget = self._config.max_generated_tokens
    return budget is not None and self._history.generated_tokens >= budget

  def _step(self, stage: str, stage_step: int, collector: Collector) -> dict[str, Any]:
    history, started = self._history, time.perf_counter()
    with self._stop.interruptible():
      key = jax.random.fold_in(self._key, history.step)
      collected = collector.collect(self._model, stage_step, key)
      position = collector.state
    metrics = collected.metrics | self._learner.learn(collected, stage_step)

    row = {"step": history.step + 1, **({"stage": stage} if stage else {}), **metrics}
    row["seconds"] = time.perf_counter() - started
    self._workdir.write(lambda: self._records.step(row, collected))

    # A checkpoint must never be ahead of its metrics, so the step counts only from here on.
    history.step += 1
    history.stage, history.stage_step, history.collector = stage, stage_step + 1, position
    history.skipped_updates += int(metrics.get("skipped_updates", 0))
    history.generated_tokens += int(metrics["generated_tokens"])
    self._saver.finished(history.step, self._learner.state)
    return row

  def _evaluate_if_due(self) -> None:
    step, every = self._history.step, self._config.evaluation.every
    if step == 0 or (every and step % every == 0):
      self._evaluate()

  def _evaluate(self) -> None:
    """Every stage is evaluated under the base config's prompt, reward and length limit."""
    config, history, examples = self._config, self._history, self._problems.held_out
    if not examples or (history.evaluations and history.evaluations[-1]["step"] == history.step):
      return
    prompter = Prompter(self._model.tokenizer, config.prompt, config.environment)
    limit = config.sampling.max_new_tokens
    # A greedy response under the usual limit is the start of the longer one, so one pass serves.
    lenient = history.step == 0 and config.evaluation.lenient_baseline
    tokens = LENIENT_TOKENS * limit if lenient else limit
    _log.info("Evaluating on %d held-out problems, with %d tokens.", len(examples), tokens)
    with self._stop.interruptible():
      sampling = dataclasses.replace(config.sampling, max_new_tokens=tokens)
      rows = decode_greedily(self._model, examples, prompter, sampling)
      responses = [prompter.response(row.cut(limit) if lenient else row) for row in rows]
      figures = held_out_metrics(examples, responses, config.reward)
      figures |= forced_metrics(self._model, examples, prompter, config.sampling, config.reward)
      figures |= self._report(prompter, responses)
    if config.environment or any(example.images for example in examples):
      self._workdir.write(self._show_rollouts, prompter, responses)
    if lenient:
      responses = list(map(prompter.response, rows))
      history.lenient = held_out_metrics(examples, responses, mentions_answer)["accuracy"]
    history.add_evaluation(figures)
    self._workdir.write(lambda: self._records.evaluations(history.evaluations))

  def _report(self, prompter: Prompter, responses: Sequence[Response]) -> dict[str, Any]:
    """What the task itself makes of the held-out responses."""
    if not (report := getattr(self._config.reward, "report", None)):
      return {}

    def respond(examples: Sequence[Example]) -> list[Response]:
      rows = decode_greedily(self._model, examples, prompter, self._config.sampling)
      return list(map(prompter.response, rows))

    with UserCode("reward"):
      figures, files = report(self._problems.held_out, responses, respond)
    for name, content in files.items():
      self._workdir.write(write_bytes, self._workdir.path / name, content)
    return {"report": figures}

  def _show_rollouts(self, prompter: Prompter, responses: Sequence[Response]) -> None:
    shown = [
      Shown(prompter.message(x), y, x.answer, score(self._config.reward, x, [y]).total[0])
      for x, y in zip(self._problems.held_out[:_ROLLOUTS_SHOWN], responses, strict=False)
    ]
    write_rollouts(self._workdir.rollouts, f"Held out, at step {self._history.step}", shown)

  def _pass_at_k(self) -> dict[str, Any]:
    config, k, workdir = self._config, self._config.evaluation.k, self._workdir
    if not k:
      return {}
    assert isinstance(config.reward, CorrectAnswer)
    sampling = config.evaluation.sampling
    mark = digest([k, describe(dataclasses.replace(sampling, max_rows=1))])[:8]
    path = workdir.generations / f"step-{self._history.step}-{mark}.jsonl"
    generator = LocalGenerator(self._model, config.prompt, sampling, config.environment)
    inputs = generator, self._problems.held_out
    with self._stop.interruptible():
      return {"pass_at_k": final_pass_at_k(*inputs, config.reward, k, path, workdir.check_held)}

  def _save(self) -> None:
    history = self._history
    self._saver.save()
    self._workdir.write(lambda: self._records.plot(history.evaluations, history.lenient))

  def _open_records(self) -> None:
    """Opens the metric writers on the primary host."""
    history = self._history
    self._records = RunLogger(
      self._workdir, self._config.logging, history.step, history.evaluations
    )

  def _close_records(self) -> None:
    self._workdir.check_held()
    self._records.close()

  @property
  def _model(self) -> Model:
    return self._learner.model
