"""What surrounds the training steps: resuming, stages, logs, evaluations and checkpoints."""

import contextlib
import copy
import dataclasses
import json
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from rl4reason.collecting.guide import Guide, Outcome
from rl4reason.collecting.stream import ExampleStream
from rl4reason.devices.mesh import bytes_per_device, make_mesh
from rl4reason.devices.properties import check_devices
from rl4reason.evaluation.during_training import HeldOutEvaluator
from rl4reason.learner.state import TrainState, from_checkpoint, to_checkpoint
from rl4reason.runtime.files import write_json
from rl4reason.runtime.progress import progress_bar
from rl4reason.runtime.signals import StopRequest
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.prompts import Prompter
from rl4reason.training import model_setup
from rl4reason.training.config import Config
from rl4reason.training.health import COUNTED, Health
from rl4reason.training.host_state import HostState
from rl4reason.training.logs import RunLogger
from rl4reason.training.resume import OpenedRun
from rl4reason.training.rollout_log import StepSamples
from rl4reason.training.sizing import needs_remat, with_sizes
from rl4reason.workdirs.exits import Saver

_log = logging.getLogger(__name__)
_SHOWN = ("reward", "revealed", "entropy", "length", "grad_norm", "fitness_std")
_SHOWN_WITHOUT_SAMPLES = ("loss", "grad_norm")
_MEMORY_ADVICE = (
  "Lower sampling.max_rows or micro_batch_tokens, or set model.remat=true, and the run resumes. "
  "In a new run, data.max_prompt_tokens and sampling.max_new_tokens can be lowered too."
)


class Run:
  """The harness that `loop.train` drives. Between two steps, all that it holds can be saved.

  Attributes:
    model: the policy after the last finished step.
    examples: the current stage's training examples.
    guide: the current stage's guide. It is a copy, since its state belongs to the run.
  """

  examples: ExampleStream
  guide: Guide

  def __init__(self, opened: OpenedRun) -> None:
    """Loads the model and checks the examples against it. Only then is the workdir written to."""
    config, workdir, stored = opened.config, opened.workdir, opened.host_state
    self._opened, self._config, self._workdir, self._stop = opened, config, workdir, StopRequest()
    fork = opened.fork
    self._host = host = stored or HostState(stage=next(iter(opened.stages)))
    _log.info("Devices: %s.", check_devices())
    mesh, key = make_mesh(config.mesh), jax.random.key(config.seed)
    if stored:
      _log.info("Resuming from step %d.", host.step)
      model = model_setup.stored_base(config.model, mesh, fork.parent if fork else workdir)
    else:
      model = model_setup.starting_model(config.model, mesh, key)
    # Dropping examples from a run that began with them would change its data order.
    overlaps = host.data_digest is not None
    self._problems = opened.problems.usable(config, opened.stages, model, keeps_overlap=overlaps)
    self._trained_on = self._problems.train_fingerprints()
    count = len(self._problems.train[host.stage])
    if fork:
      fork.check_examples(count)
      self._trained_on |= set(fork.parent.train_questions.read_text().split())
    elif "fork" in opened.described:
      self._trained_on |= set(workdir.train_questions.read_text().split())
    if host.collector and (before := host.collector.get("examples", count)) != count:
      _log.warning(
        "%d of the examples can be used, where the run had %d. Their order and the guide's state "
        "start anew.",
        *(count, before),
      )
      host.collector = None

    workdir.write(workdir.write_config, opened.described)
    if not stored:
      model_setup.store_base(model, config.model, workdir)
    if fork or not stored:
      workdir.write(workdir.train_questions.write_text, "\n".join(sorted(self._trained_on)))
    if fork:
      workdir.write(fork.copy_to, workdir, opened.checkpoints)
    model = model_setup.trainable(model, config.model, key)
    self.model = model.with_decoder(remat=needs_remat(model, opened.stages.values()))
    # Every stage is evaluated under the base config's prompt, reward and length limit.
    sampling = with_sizes(config, self.model).sampling
    settings = config.held_out_reward, config.prompt, sampling, config.environment
    held_out, benchmarks = self._problems.held_out, self._problems.benchmarks
    self._evaluator = HeldOutEvaluator(held_out, *settings, workdir, benchmarks)
    saved_step = host.step if stored else None
    self._saver = Saver(workdir, opened.checkpoints, lambda: dataclasses.asdict(host), saved_step)

  @contextlib.contextmanager
  def saving_on_exit(self) -> Iterator[None]:
    """Keeps the logs open for the block. Whatever ends it, the last whole step is saved."""
    with contextlib.ExitStack() as stack, self._stop.listening():
      self._workdir.write(self._open_logger, stack)
      with self._saver.saving_on_exit(_MEMORY_ADVICE):
        yield

  def stages(self) -> Iterator[Config]:
    """Yields the config of the stage that the run is in, and then those of the later stages."""
    host, stages = self._host, self._opened.stages
    for name in list(stages)[list(stages).index(host.stage) :]:
      if name != host.stage:
        if self._is_over_budget():
          return
        self._evaluate()
        host.stage_ends[host.stage] = host.step
        self._save()
      self._stage, examples = name, self._problems.train[name]
      config, decoder = with_sizes(stages[name], self.model), self.model.decoder
      _log.info(
        "Using %s, sampling.max_rows=%d, micro_batch_tokens=%d and model.remat=%s.",
        *(decoder.dtype, config.sampling.max_rows, config.micro_batch_tokens, decoder.remat),
      )
      prompter = Prompter(self.model.tokenizer, config.prompt, config.environment)
      _log.info("%d training problems. A prompt: %r", len(examples), prompter.render(examples[0]))
      self._health = Health(config)
      self.examples, self.guide = ExampleStream(examples, config.seed), copy.deepcopy(config.guide)
      if name == host.stage and host.collector is not None:
        self.examples.set_state(host.collector)
        if "guide" in host.collector:  # A fork with another guide has dropped it.
          self.guide.set_state(copy.deepcopy(host.collector["guide"]))
      yield config

  def begin_stage(self, state: TrainState) -> TrainState:
    """Returns the state to train from: the checkpoint's if the run resumes here, else `state`."""
    host = self._host
    if self._stage == host.stage:
      if self._opened.host_state:
        state = self._restore(state)
      self._saver.finished(host.step, to_checkpoint(state))
    self.model = dataclasses.replace(self.model, variables=state.variables)
    self._evaluate_if_due()
    if host.best_step == host.step == host.graded_since:
      self._save()
    return state

  def steps(self) -> Iterator[tuple[int, jax.Array]]:
    """Yields the stage's remaining steps, each with its random key. Each needs an `end_step`."""
    host, config = self._host, self._opened.stages[self._stage]
    done = host.stage_step if self._stage == host.stage else 0
    label = f"{self._stage}: step" if self._stage else "step"
    with progress_bar(done, max(done, config.steps), label) as advance:
      for step in range(done, config.steps):
        if self._is_over_budget():
          return
        self._stage_step, self._started = step, time.perf_counter()
        yield step, model_setup.step_key(config.seed, host.step)
        shown = _SHOWN if "reward" in self._row else _SHOWN_WITHOUT_SAMPLES
        self._workdir.write(advance, {name: self._row[name] for name in shown if name in self._row})
        self._evaluate_if_due()
        is_kept = host.step in (host.best_step, *host.kept_steps[-1:])
        if is_kept or (host.step % config.checkpoint_every == 0 and not self._saver.is_stalled):
          self._save()

  @contextlib.contextmanager
  def sampling(self) -> Iterator[None]:
    """Marks the half of a step that changes no weights, so that a signal may cut it short."""
    with self._stop.interruptible():
      yield
      # A guide's state is read before the update, so that a fault in it loses no finished step.
      with UserCode("guide"):
        guide_state = json.loads(json.dumps(self.guide.get_state()))
    self._collector_state = self.examples.get_state() | {"guide": guide_state}
    self._collector_state["examples"] = len(self.examples.examples)

  def check_samples(self, metrics: dict[str, Any], outcomes: Sequence[Outcome]) -> None:
    """Stops the run before its update, if the grader or a tool fails too often."""
    self._health.check_samples(metrics, outcomes, is_last=self._is_last_step())

  def end_step(self, state: TrainState, metrics: dict[str, Any], samples: StepSamples) -> None:
    """Logs a step's metrics and samples, and makes it the one that would be saved."""
    host, stage = self._host, self._stage
    self.model = dataclasses.replace(self.model, variables=state.variables)
    self._row = {"step": host.step + 1, **({"stage": stage} if stage else {}), **metrics}
    self._row["seconds"] = time.perf_counter() - self._started
    self._workdir.write(lambda: self._logger.step(self._row, samples))
    self._saver.check_step(host.step + 1, to_checkpoint(state), metrics)

    # A checkpoint must never be ahead of its metrics, so the step counts only from here on.
    host.step += 1
    host.stage, host.stage_step, host.collector = stage, self._stage_step + 1, self._collector_state
    if (every := self._opened.stages[stage].keep_every) and host.step % every == 0:
      host.kept_steps.append(host.step)
    host.skipped_updates += int(metrics.get("skipped_updates", 0))
    host.generated_tokens += int(metrics["generated_tokens"])
    for name in (x for x in COUNTED if x in metrics):
      host.counts[name] = host.counts.get(name, 0) + int(metrics[name])
    self._saver.finished(host.step, to_checkpoint(state))
    self._health.check_update(metrics, is_last=self._is_last_step())

  def finish(self) -> dict[str, Any]:
    """Evaluates and saves the last step, and writes and returns the results."""
    self._evaluate()
    self._save()
    results, evaluation = self._host.results(), self._config.evaluation
    if evaluation.k:
      with self._stop.interruptible():
        inputs = self.model, self._host.step, evaluation.k, evaluation.sampling
        results["pass_at_k"] = self._evaluator.pass_at_k(*inputs)
    held_out, edits = self._problems.held_out, self._opened.described.get("edits")
    results |= {
      "eval_problems": len(held_out),
      "eval_problems_trained_on": sum(x.fingerprint() in self._trained_on for x in held_out),
      "left_out": dict(self._problems.left_out),
      **({"edits": edits} if edits else {}),
      **({"fork": self._opened.described["fork"]} if "fork" in self._opened.described else {}),
      "param_bytes_per_device": bytes_per_device(self.model.variables),
    }
    self._workdir.write(write_json, self._workdir.results, results)
    return results

  def _restore(self, like: TrainState) -> TrainState:
    """Loads the checkpoint that the run resumes from.

    A fork may add a KL term that its parent lacked. The reference is then what it would have been:
    the weights with which the stage began.
    """
    checkpoints, host, wanted = self._opened.checkpoints, self._host, to_checkpoint(like)
    if "reference" not in wanted or "reference" in checkpoints.tree_names(host.step):
      return from_checkpoint(like, checkpoints.load(host.step, wanted))
    shapes = wanted.pop("reference")
    if (start := host.step - host.stage_step) or checkpoints.has(0):
      reference = checkpoints.load(start, {"weights": shapes})["weights"]
    else:
      reference = model_setup.starting_weights(
        self._config, self.model.mesh, self._opened.described
      )
    return from_checkpoint(like, checkpoints.load(host.step, wanted) | {"reference": reference})

  def _is_last_step(self) -> bool:
    return self._stage_step + 1 == self._opened.stages[self._stage].steps

  def _is_over_budget(self) -> bool:
    budget = self._config.max_generated_tokens
    return budget is not None and self._host.generated_tokens >= budget

  def _evaluate_if_due(self) -> None:
    step, every = self._host.step, self._config.evaluation.every
    if step == self._host.graded_since or (every and step % every == 0):
      self._evaluate()

  def _evaluate(self) -> None:
    host = self._host
    if not self._problems.held_out or any(x["step"] == host.step for x in host.evaluations[-1:]):
      return
    lenient = host.step == 0 and self._config.evaluation.lenient_baseline
    with self._stop.interruptible():
      metrics, lenient_accuracy = self._evaluator.greedy(self.model, host.step, lenient=lenient)
    if lenient:
      host.lenient = lenient_accuracy
    host.add_evaluation(metrics)
    self._workdir.write(lambda: self._logger.evaluations(host.evaluations))

  def _save(self) -> None:
    self._saver.save()
    self._workdir.write(lambda: self._logger.plot(self._host.evaluations, self._host.lenient))

  def _open_logger(self, stack: contextlib.ExitStack) -> None:
    """Opens the metric writers on the primary host, until `stack` is closed."""

    def close() -> None:
      self._workdir.check_held()
      self._logger.close()

    host = self._host
    self._logger = RunLogger(self._workdir, self._config.logging, host.step, host.evaluations)
    stack.callback(close)
