"""The training loop. RL and SFT make the same calls that a user's own loop would make."""

from typing import Any

from rl4reason.collecting.collect import collect
from rl4reason.learner.learner import make_learner
from rl4reason.learner.optimizer import make_optimizer
from rl4reason.learner.state import TrainState
from rl4reason.methods.es import es_step
from rl4reason.methods.evolution.population import evaluate_population
from rl4reason.runtime.files import PathLike
from rl4reason.training.config import Config
from rl4reason.training.fork import ForkPoint
from rl4reason.training.resume import open_run
from rl4reason.training.rollout_log import StepSamples
from rl4reason.training.run import Run
from rl4reason.workdirs.kinds import TrainWorkdir


def train(config: Config, workdir: PathLike, fork: ForkPoint | None = None) -> dict[str, Any]:
  """Runs, resumes or forks an experiment, and returns what it writes to results.json."""
  with open_run(config, TrainWorkdir(workdir), fork) as opened:
    if opened.finished_results:
      return opened.finished_results
    run = Run(opened)
    with run.saving_on_exit():
      for stage in run.stages():
        train_stage = _train_by_evolution if stage.method == "es" else _train_by_gradient
        train_stage(run, stage)
      return run.finish()


def _train_by_gradient(run: Run, config: Config) -> None:
  learner = make_learner(
    run.model, config.objective, make_optimizer(config.optimizer),
    imitation=run.guide.imitation(), micro_batch_tokens=config.micro_batch_tokens,
  )  # fmt: skip
  state = run.begin_stage(learner.init(run.model))
  for step, key in run.steps():
    with run.sampling():
      scored = collect(
        learner.model(state), run.examples, config.reward, config.objective,
        n=config.samples_per_prompt, key=key, step=step, **_rollout_settings(run, config),
      )  # fmt: skip
      run.check_samples(scored.metrics, scored.drawn)
      batch = learner.make_batch(scored)
      if config.objective.has_critic:  # Its advantages are logged, and `prepare` computes them.
        batch = learner.prepare(state, batch)
    rate = config.optimizer.rate_at(step)
    state, metrics = learner.train_epochs(
      state, batch, mini_batches=config.mini_batches, epochs=config.epochs,
      learning_rate=rate if config.optimizer.is_scheduled else None,
    )  # fmt: skip
    metrics = scored.metrics | metrics | {"learning_rate": rate}
    run.end_step(state, metrics, StepSamples.of_batch(scored, batch))


def _train_by_evolution(run: Run, config: Config) -> None:
  state = run.begin_stage(TrainState.of_weights(run.model))
  for step, key in run.steps():
    with run.sampling():
      fitness = evaluate_population(
        run.model, run.examples, config.reward, config.es,
        key=key, step=step, **_rollout_settings(run, config),
      )  # fmt: skip
      run.check_samples(fitness.metrics, fitness.samples)
    state, metrics = es_step(state, fitness, config.es)
    run.end_step(state, fitness.metrics | metrics, StepSamples.of_population(fitness))


def _rollout_settings(run: Run, config: Config) -> dict[str, Any]:
  names = ("prompts_per_step", "sampling", "prompt", "environment")
  return {"guide": run.guide} | {name: getattr(config, name) for name in names}
