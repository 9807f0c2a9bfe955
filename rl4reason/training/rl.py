"""The loop of RL, SFT and ES: collect, update, record, evaluate, save, whatever the method."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

import jax

from rl4reason.data.example import Example, warn_of_overlap
from rl4reason.evaluation.final import final_pass_at_k
from rl4reason.evaluation.held_out import decode_greedily, forced_figures, held_out_figures
from rl4reason.evaluation.viewer import Shown, write_rollouts
from rl4reason.models.model import Model
from rl4reason.rewards.answers import CorrectAnswer
from rl4reason.rewards.numbers import mentions_answer
from rl4reason.rewards.scoring import score
from rl4reason.runtime import hosts
from rl4reason.runtime.checkpoints import Checkpoints
from rl4reason.runtime.errors import TaskError, UserError
from rl4reason.runtime.files import PathLike, write_bytes, write_json
from rl4reason.runtime.mesh import bytes_per_device, make_mesh
from rl4reason.runtime.progress import progress_bar
from rl4reason.runtime.settings import describe, digest
from rl4reason.runtime.stopping import Stopped, StopRequest
from rl4reason.runtime.workdir import Workdir
from rl4reason.sampling.local import LocalGenerator
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.responses import Response
from rl4reason.training import policy
from rl4reason.training.collector import Collector
from rl4reason.training.config import LENIENT_TOKENS, RESUMABLE_KEYS, Config, stage_configs
from rl4reason.training.evolution.evolver import Evolver
from rl4reason.training.evolution.population import Population
from rl4reason.training.history import History
from rl4reason.training.learner import Learner
from rl4reason.training.problems import Problems
from rl4reason.training.records import Records

_log = logging.getLogger(__name__)
_SHOWN = ("reward", "revealed", "entropy", "length", "grad_norm", "fitness_std")
_SHOWN_WITHOUT_SAMPLES = ("loss", "grad_norm")
_ROLLOUTS_SHOWN = 8
# What does each half of a method's step.
_COLLECTORS = {"rl": Collector, "sft": Collector, "es": Population}
_LEARNERS: dict[str, Any] = {"rl": Learner, "sft": Learner, "es": Evolver}


def train(config: Config, workdir: PathLike) -> dict[str, Any]:
  stages, folder = stage_configs(config), Workdir(workdir)
  problems = Problems.read(config, stages)
  if config.data.use_system_message:
    prompt = dataclasses.replace(config.prompt, system=problems.system_message())
    config = dataclasses.replace(config, prompt=prompt)
    stages = stage_configs(config)
  described = describe(config)
  if len(set(hosts.gather((digest(described), problems.digest())))) > 1:
    raise UserError("The hosts differ in their configs or data. Give each the same.")
  with contextlib.ExitStack() as held:
    hosts.on_writer(lambda: held.enter_context(folder.claim(described, RESUMABLE_KEYS)))
    return _Run(config, stages, problems, folder).finish()


class _Run:
  """Between steps, `_history` and the learner's state describe the same step and can be saved."""

  def __init__(
    self, config: Config, stages: dict[str, Config], problems: Problems, workdir: Workdir
  ) -> None:
    self._config, self._stages, self._workdir = config, stages, workdir
    self._checkpoints, self._stop = Checkpoints(workdir.checkpoints), StopRequest()
    mesh, saved = make_mesh(config.mesh), hosts.on_writer(self._checkpoints.resumable)
    init_key, lora_key, self._key = jax.random.split(jax.random.key(config.seed), 3)

    if saved is None:
      self._history = History(stage=next(iter(stages)), data_digest=problems.digest())
      model = policy.starting_model(config.model, mesh, init_key)
    else:
      _log.info("Resuming from step %d.", saved)
      self._history = History(**self._checkpoints.load_host(saved))
      problems.check_unchanged(self._history.data_digest)
      model = policy.stored_base(config.model, mesh, workdir)
    self._problems = problems.usable(config, stages, model)
    trained_on = self._problems.train_fingerprints()
    warn_of_overlap(self._problems.held_out, trained_on)

    # Only input that has passed every check may bind the workdir to a config.
    self._workdir.write(workdir.write_config, describe(config))
    if saved is None:
      policy.store_base(model, config.model, workdir)
      self._workdir.write(workdir.train_questions.write_text, "\n".join(sorted(trained_on)))
    restore = None if saved is None else functools.partial(self._checkpoints.load, saved)
    model = policy.trainable(model, config.model, lora_key)
    stage = stages[self._history.stage]
    self._learner = _LEARNERS[stage.method](model, stage, restore)
    self._workdir.write(self._open_records)

  def finish(self) -> dict[str, Any]:
    names = list(self._stages)
    with contextlib.ExitStack() as opened, self._stop.listening():
      if hosts.index() == 0:
        opened.callback(self._close_records)
      try:
        for name in names[names.index(self._history.stage) :]:
          if not self._is_spent():
            self._run_stage(name)
        self._evaluate()
        self._save()
        sampled = self._pass_at_k()
      except (Stopped, TaskError):
        self._save()
        _log.info("Saved step %d. The same command resumes from it.", self._history.step)
        raise
      results = (
        self._history.results()
        | sampled
        | {
          "eval_problems": len(self._problems.held_out),
          "param_bytes_per_device": bytes_per_device(self._learner.model.variables),
        }
      )
      self._workdir.write(write_json, self._workdir.results, results)
    return results

  def _run_stage(self, name: str) -> None:
    config, history = self._stages[name], self._history
    begun = name == history.stage
    if not begun:
      # A stage starts from the weights of the one before, with a new optimiser and reference.
      self._evaluate()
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
    done = history.stage_step if begun else 0
    with progress_bar(
      done, max(done, config.steps), f"{name}: step" if name else "step"
    ) as advance:
      for stage_step in range(done, config.steps):
        if self._is_spent():
          break
        row = self._step(name, stage_step, collector)
        shown = _SHOWN if "reward" in row else _SHOWN_WITHOUT_SAMPLES
        advance({figure: row[figure] for figure in shown if figure in row})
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
    metrics = collected.metrics | self._learner.learn(collected, stage_step)

    history.step += 1
    history.stage, history.stage_step, history.collector = stage, stage_step + 1, collector.state
    history.skipped_updates += int(metrics.get("skipped_updates", 0))
    history.generated_tokens += int(metrics["generated_tokens"])
    row = {"step": history.step, **({"stage": stage} if stage else {}), **metrics}
    row["seconds"] = time.perf_counter() - started
    self._workdir.write(lambda: self._records.step(row, collected))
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
      figures = held_out_figures(examples, responses, config.reward)
      figures |= forced_figures(self._model, examples, prompter, config.sampling, config.reward)
      figures |= self._report(prompter, responses)
    if config.environment or any(example.images for example in examples):
      self._workdir.write(self._show_rollouts, prompter, responses)
    if lenient:
      responses = list(map(prompter.response, rows))
      history.lenient = held_out_figures(examples, responses, mentions_answer)["accuracy"]
    history.add_evaluation(figures)
    self._workdir.write(lambda: self._records.evaluations(history.evaluations))

  def _report(self, prompter: Prompter, responses: Sequence[Response]) -> dict[str, Any]:
    """What the task itself makes of the held-out responses."""
    if not (report := getattr(self._config.reward, "report", None)):
      return {}

    def respond(examples: Sequence[Example]) -> list[Response]:
      rows = decode_greedily(self._model, examples, prompter, self._config.sampling)
      return list(map(prompter.response, rows))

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
    hosts.on_writer(self._workdir.check_held)
    self._checkpoints.save(history.step, self._learner.state, dataclasses.asdict(history))
    self._workdir.write(lambda: self._records.plot(history.evaluations, history.lenient))

  def _open_records(self) -> None:
    """Only host 0 has them."""
    history = self._history
    self._records = Records(self._workdir, self._config.logging, history.step, history.evaluations)

  def _close_records(self) -> None:
    self._workdir.check_held()
    self._records.close()

  @property
  def _model(self) -> Model:
    return self._learner.model
