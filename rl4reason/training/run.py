"""Trains a language model: each stage in turn, by its method's step function."""

import copy
import dataclasses
import functools
import json
import logging
import statistics
from collections.abc import Callable
from typing import Any

import jax

from rl4reason.collecting.stream import ExampleStream
from rl4reason.devices.mesh import bytes_per_device
from rl4reason.devices.properties import check_devices
from rl4reason.evaluation.during_training import HeldOutEvaluator
from rl4reason.evaluation.summary import pass_rates
from rl4reason.learner.state import TrainState, from_checkpoint, to_checkpoint
from rl4reason.methods.memory import MemoryCodec
from rl4reason.methods.step import StageState, StepContext, learner_for, take_step
from rl4reason.runtime import hosts
from rl4reason.runtime.files import PathLike, write_json
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.prompts import Prompter
from rl4reason.training import model_setup
from rl4reason.training.config import Config
from rl4reason.training.fork import ForkPoint
from rl4reason.training.harness import Harness, Step
from rl4reason.training.health import COUNTED, Health
from rl4reason.training.host_state import LOSS_WINDOW, HostState
from rl4reason.training.logs import RunLogger
from rl4reason.training.plan import refuse_if_too_large
from rl4reason.training.resume import OpenedRun, open_run
from rl4reason.training.sizing import needs_remat, with_sizes
from rl4reason.workdirs.kinds import TrainWorkdir

_log = logging.getLogger(__name__)
_SHOWN = ("reward", "revealed", "entropy", "length", "grad_norm", "fitness_std")
_SHOWN_WITHOUT_SAMPLES = ("loss", "grad_norm")
_MEMORY_ADVICE = (
  "Lower sampling.max_rows or micro_batch_tokens, or set model.remat=true, and the run resumes. "
  "In a new run, data.max_prompt_tokens and sampling.max_new_tokens can be lowered too."
)


def train(config: Config, workdir: PathLike, fork: ForkPoint | None = None) -> dict[str, Any]:
  """Runs, resumes or forks an experiment, and returns what it writes to results.json."""
  with open_run(config, TrainWorkdir(workdir), fork) as opened:
    return opened.finished_results or Run(opened).train()


class Run(Harness):
  """A language model's run. Its `model` is the policy after the last finished step."""

  memory_advice = _MEMORY_ADVICE

  def __init__(self, opened: OpenedRun) -> None:
    """Loads the model and checks the examples against it. Only then is the workdir written to."""
    config, workdir, stored = opened.config, opened.workdir, opened.host_state
    self._opened, self._config, self._workdir = opened, config, workdir
    fork = opened.fork
    host = stored or HostState(stage=next(iter(opened.stages)))
    super().__init__(workdir, opened.checkpoints, host, is_saved=bool(stored))
    _log.info("Devices: %s.", check_devices())
    if not stored:
      refuse_if_too_large(config, jax.devices())
    if not opened.problems.held_out:
      _log.warning("data.eval is not set, so this run will not show whether the model improves.")
    holder = fork.parent if fork else workdir  # Of the base model, once the run has begun.
    mesh = model_setup.mesh_of(config, jax.devices(), holder.base_model if stored else None)
    key = jax.random.key(config.seed)
    if stored:
      _log.info("Resuming from step %d.", host.step)
      model = model_setup.stored_base(config.model, mesh, holder)
    else:
      model = model_setup.starting_model(config.model, mesh, key)
    for stage in opened.stages.values():
      stage.algorithm.check_model(model, stage)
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
    protocol = config.held_out_reward, config.prompt, sampling, config.counterpart
    held_out, benchmarks = self._problems.held_out, self._problems.benchmarks
    self._evaluator = HeldOutEvaluator(held_out, *protocol, workdir, benchmarks)

  def train(self) -> dict[str, Any]:
    """Trains the stage that the run is in and the later ones, and returns the results."""
    host, names = self.host, list(self._opened.stages)
    with self.saving_on_exit():
      for name in names[names.index(host.stage) :]:
        if name != host.stage:
          if self._is_over_budget():
            break
          self._evaluate()
          host.stage_ends[host.stage] = host.step
          self.save()
        self._train_stage(name)
      return self._finish()

  def _train_stage(self, name: str) -> None:
    host, (stage, codec) = self.host, self._open_stage(name)
    config, health, state = stage.config, Health(stage.config), stage.init(self.model)
    if name == host.stage:
      state = self._restore(state) if self._opened.host_state else state
      self._saver.finished(host.step, to_checkpoint(state))
    self.model = dataclasses.replace(self.model, variables=state.variables)
    self.evaluate_if_due()
    if host.best_step == host.step == host.graded_since:
      self.save()

    def step(number: int) -> Step | None:
      nonlocal state
      if self._is_over_budget() or (number and host.has_ended(config.steps, config.until_loss)):
        return None
      is_last, key = number + 1 == config.steps, model_setup.step_key(config.seed, host.step)
      check = functools.partial(health.check_samples, is_last=is_last)
      context = StepContext(stage, number, key, self.stop.interruptible, check)
      state, metrics, samples = take_step(context, state)
      self.model = dataclasses.replace(self.model, variables=state.variables)
      with UserCode("guide"):
        guide_state = json.loads(json.dumps(stage.guide.get_state()))
      collector = stage.examples.get_state() | {"guide": guide_state}
      collector["examples"] = len(stage.examples.examples)
      collector |= {"memory": codec.encode(stage.memory)} if stage.memory != {} else {}
      collector |= {"unfinished": codec.encode(stage.backlog.groups)} if stage.backlog else {}

      def commit() -> None:
        host.stage, host.stage_step, host.collector = name, number + 1, collector
        losses = [*(host.losses if number else ()), metrics["loss"]] if config.until_loss else []
        host.losses = losses[-LOSS_WINDOW:]
        host.skipped_updates += int(metrics.get("skipped_updates", 0))
        host.generated_tokens += int(metrics["generated_tokens"])
        for counted in (x for x in COUNTED if x in metrics):
          host.counts[counted] = host.counts.get(counted, 0) + int(metrics[counted])
        health.check_update(metrics, is_last=is_last)

      shown = _SHOWN if "reward" in metrics else _SHOWN_WITHOUT_SAMPLES
      row = ({"stage": name} if name else {}) | metrics
      return Step(to_checkpoint(state), row, shown, lambda x: self._logger.step(x, samples), commit)

    done = host.stage_step if name == host.stage else 0
    self.take_steps(config, done, f"{name}: step" if name else "step", step)
    if config.until_loss and host.losses and statistics.fmean(host.losses) >= config.until_loss:
      _log.warning(
        "The loss is %.3f after %d steps, and has not reached until_loss=%g.",
        *(statistics.fmean(host.losses), host.stage_step, config.until_loss),
      )

  def _open_stage(self, name: str) -> tuple[StageState, MemoryCodec]:
    """Returns a stage's examples, guide, learner and memory, as far as the run has got with it."""
    examples, model = self._problems.train[name], self.model
    config, decoder = with_sizes(self._opened.stages[name], model), model.decoder
    _log.info(
      "Using %s, sampling.max_rows=%d, micro_batch_tokens=%d and model.remat=%s.",
      *(decoder.dtype, config.sampling.max_rows, config.micro_batch_tokens, decoder.remat),
    )
    prompter = Prompter(model.tokenizer, config.prompt, config.environment).for_example(examples[0])
    first = (
      examples[0].question
      if config.agent
      else hosts.on_primary(lambda: prompter.render(examples[0]))
    )
    _log.info("%d training problems. A prompt: %r", len(examples), first)
    # The guide is copied, since its state belongs to the run.
    stream, guide = ExampleStream(examples, config.seed), copy.deepcopy(config.guide)
    saved = self.host.collector if name == self.host.stage else None
    if saved:
      stream.set_state(saved)
      if "guide" in saved:  # A fork with another guide has dropped it.
        guide.set_state(copy.deepcopy(saved["guide"]))
    learner = learner_for(model, config, guide)
    bare = dataclasses.replace(model, variables={}, source=None)
    codec = MemoryCodec(stage := StageState(config, bare, learner, stream, guide, {}))
    if saved and "memory" in saved:
      stage.memory = codec.decode(saved["memory"])
    if saved and stage.backlog and "unfinished" in saved:
      stage.backlog.groups = codec.decode(saved["unfinished"])
    return stage, codec

  def _finish(self) -> dict[str, Any]:
    """Evaluates and saves the last step, and writes and returns the results."""
    self._evaluate(with_k=bool(self._config.evaluation.k_every))
    self.save()
    results = self.host.results()
    if self._config.evaluation.k:
      results["pass_at_k"] = self._pass_at_k()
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
    checkpoints, host, wanted = self._opened.checkpoints, self.host, to_checkpoint(like)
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

  def _is_over_budget(self) -> bool:
    budget = self._config.max_generated_tokens
    return budget is not None and self.host.generated_tokens >= budget

  def evaluate_if_due(self) -> None:
    step, evaluation = self.host.step, self._config.evaluation
    is_first = step == self.host.graded_since
    name, last = [*self._opened.stages.items()][-1]
    is_last = name == self.host.stage and self.host.has_ended(last.steps, last.until_loss)
    with_k = bool(evaluation.k_every) and (is_first or is_last or step % evaluation.k_every == 0)
    if is_first or with_k or (evaluation.every and step % evaluation.every == 0):
      self._evaluate(with_k=with_k)

  def _pass_at_k(self) -> dict[str, Any]:
    evaluation = self._config.evaluation
    with self.stop.interruptible():
      inputs = self.model, self.host.step, evaluation.k, evaluation.sampling
      return self._evaluator.pass_at_k(*inputs)

  def _evaluate(self, *, with_k: bool = False) -> None:
    host = self.host
    if not self._problems.held_out or any(x["step"] == host.step for x in host.evaluations[-1:]):
      return
    lenient = host.step == 0 and self._config.evaluation.lenient_baseline
    with self.stop.interruptible():
      metrics, lenient_accuracy = self._evaluator.greedy(self.model, host.step, lenient=lenient)
    if with_k:
      metrics |= pass_rates(self._pass_at_k())
    if lenient:
      host.lenient = lenient_accuracy
    host.add_evaluation(metrics)
    self._workdir.write(lambda: self._logger.evaluations(host.evaluations))

  def host_json(self) -> dict[str, Any]:
    return dataclasses.asdict(self.host)

  def open_logs(self) -> Callable[[], None]:
    host = self.host
    self._logger = RunLogger(self._workdir, self._config.logging, host.step, host.evaluations)
    return self._logger.close

  def publish(self) -> None:
    self._logger.plot(self.host.evaluations, self.host.lenient)
