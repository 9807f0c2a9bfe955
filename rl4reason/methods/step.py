"""What a method is: a function that takes one training step, given a `StepContext`."""

import contextlib
import dataclasses
import json
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from rl4reason.collecting.collect import RolloutBatch, collect
from rl4reason.collecting.guide import Guide, Outcome
from rl4reason.collecting.partial import Backlog
from rl4reason.collecting.rollout import sampler_for
from rl4reason.collecting.step_metrics import StepSamples, merge_collected
from rl4reason.collecting.stream import ExampleStream, Keep
from rl4reason.learner.batch import TrainBatch, TrainSequence
from rl4reason.learner.learner import Learner, Metrics, make_learner, merge_metrics
from rl4reason.learner.optimizer import make_optimizer
from rl4reason.learner.state import TrainState
from rl4reason.models.model import Model
from rl4reason.runtime.errors import TaskError, where_raised
from rl4reason.runtime.user_code import UserCode

if TYPE_CHECKING:
  from rl4reason.training.config import Config

StepFn = Callable[..., tuple[TrainState, Mapping[str, Any]]]  # Takes a context and a state.
# Is given the metrics of some samples, some of their groups, and the number of responses.
CheckSamples = Callable[[Mapping[str, Any], Sequence[Outcome], int], None]


@dataclasses.dataclass(frozen=True)
class Method:
  """A step function, with what the harness must know to prepare a run for it.

  Attributes:
    step: takes one training step.
    settle: returns a stage's config as the method runs it, or refuses one that it cannot run.
    check_model: refuses a model that the method cannot train with a config.
    has_gradient: whether it needs an optimiser's state, and memory for a backward pass.
    is_supervised: whether it trains on the examples' traces, and samples nothing.
  """

  step: StepFn
  settle: Callable[["Config"], "Config"] = lambda config: config
  check_model: Callable[[Model, "Config"], None] = lambda model, config: None
  has_gradient: bool = True
  is_supervised: bool = False


@dataclasses.dataclass
class StageState:
  """What lasts from one step of a stage to the next, besides the `TrainState`."""

  config: "Config"
  model: Model  # It has no variables, since those are the state's.
  learner: Learner | None
  examples: ExampleStream
  guide: Guide
  memory: dict[Any, Any]

  def __post_init__(self) -> None:
    self.sampler = sampler_for(self.config.sampling)
    self.backlog = Backlog(self.config.max_staleness) if self.config.max_staleness else None

  def init(self, model: Model) -> TrainState:
    """Returns the state that the stage begins with."""
    return self.learner.init(model) if self.learner else TrainState.of_weights(model)


def learner_for(model: Model, config: "Config", guide: Guide) -> Learner | None:
  """Returns the learner that a config describes, or None if its method takes no gradient."""
  if not config.algorithm.has_gradient:
    return None
  return make_learner(
    model, config.objective, make_optimizer(config.optimizer),
    imitation=guide.imitation(), micro_batch_tokens=config.micro_batch_tokens,
  )  # fmt: skip


class StepContext:
  """The first argument of a step function. `train` makes one for each step.

  Attributes:
    config: the stage's config, with every default filled in.
    step: the step's number within its stage, from 0.
    key: a JAX random key of this step's own.
    memory: a dict that lasts for the stage, and is saved with each checkpoint. It may hold JSON
      values, tuples, arrays and scored groups.
  """

  def __init__(
    self,
    stage: StageState,
    step: int,
    key: jax.Array,
    interruptible: Callable[[], contextlib.AbstractContextManager[None]],
    check_samples: CheckSamples,
  ) -> None:
    self.config, self.step, self.key, self.memory = stage.config, step, key, stage.memory
    self._stage, self._interruptible, self._check_samples = stage, interruptible, check_samples
    self._learner = _StepLearner(stage.learner, stage.config, step) if stage.learner else None
    self._sampled: list[tuple[StepSamples, Metrics]] = []

  @property
  def learner(self) -> Learner:
    """The config's objective and optimiser. Its updates take this step's learning rate."""
    assert self._learner
    return self._learner

  def model(self, state: TrainState) -> Model:
    """Returns the policy of `state`. It shares its arrays, so it is invalid after an update."""
    if self._learner:
      return self._learner.model(state)
    return dataclasses.replace(self._stage.model, variables=state.variables)

  def collect(self, state: TrainState, keep: Keep | None = None) -> RolloutBatch:
    """Samples and scores the next examples, with the config's guide, reward and environment.

    Args:
      state: holds the policy.
      keep: a function of an `Example`. Those for which it is false are skipped, and others are
        drawn in their place.

    Returns:
      The scored groups, for `learner.make_batch`. They are logged and stored with the step.
    """
    config = self.config
    with self.sampling() as settings:
      scored = collect(
        self.model(state), reward=config.reward, objective=config.objective,
        n=config.samples_per_prompt, keep=keep, backlog=self._stage.backlog, **settings,
      )  # fmt: skip
    responses = sum(len(x.rewards) for x in scored.drawn)
    self.record(StepSamples.of_groups(scored.drawn, scored.tried), scored.metrics, responses)
    return scored

  def update(self, state: TrainState, batch: TrainBatch) -> tuple[TrainState, Metrics]:
    """Takes the config's `mini_batches` updates on `batch`, in each of its `epochs`."""
    config = self.config
    if config.max_staleness and not batch.versions <= {self.model(state).version}:
      batch = self.learner.prepare(state, batch)  # Ratios are to the weights that drew each token.
    return self.learner.train_epochs(
      state, batch, mini_batches=config.mini_batches, epochs=config.epochs
    )

  @contextlib.contextmanager
  def sampling(self) -> Iterator[dict[str, Any]]:
    """Yields the keywords for `collect`. A signal may interrupt the block before any update."""
    calls, stage = len(self._sampled), self._stage
    key = jax.random.fold_in(self.key, 2**31 - calls) if calls else self.key
    names = ("prompts_per_step", "sampling", "prompt", "environment", "agent")
    settings = {name: getattr(self.config, name) for name in names}
    has_updated = self._learner and self._learner.updates
    with contextlib.nullcontext() if has_updated else self._interruptible():
      yield settings | {
        "examples": stage.examples,
        "guide": stage.guide,
        "sampler": stage.sampler,
        "key": key,
        "step": self.step,
      }
      with UserCode("guide"):  # A state that cannot be saved must fail before the update.
        json.dumps(stage.guide.get_state())

  def record(self, samples: StepSamples, metrics: Metrics, responses: int) -> None:
    """Adds samples to the step's logs, and raises if their graders or tools failed too often."""
    self._check_samples(metrics, samples.drawn, responses)
    self._sampled.append((samples, metrics))


def take_step(run: StepContext, state: TrainState) -> tuple[TrainState, Metrics, StepSamples]:
  """Calls the config's step function, and returns the new state, the metrics and the samples."""
  try:
    state, own = _checked(run.config.algorithm.step(run, state), state)
  except (TaskError, MemoryError, BrokenPipeError, jax.errors.JaxRuntimeError):
    raise
  except Exception as error:
    if isinstance(run.config.method, str):
      raise
    raise TaskError(
      f"The step function raised {where_raised(error)}. Fix it and run the same command again."
    ) from error
  run._stage.memory = run.memory
  samples, metrics = merge_collected(run._sampled)
  if learner := run._learner:
    metrics |= merge_metrics(learner.updates) | {"learning_rate": learner.rate}
    samples = dataclasses.replace(samples, trained=learner.trained)
  return state, metrics | own, samples


def _checked(result: Any, before: TrainState) -> tuple[TrainState, Metrics]:
  """Returns a step function's result with its metrics as plain numbers, or says what is wrong."""
  parts = result if isinstance(result, tuple) else (result,)
  if len(parts) != 2 or not (isinstance(parts[0], TrainState) and isinstance(parts[1], Mapping)):
    raise TaskError(
      "A step function must return a TrainState and a dict of metrics, as learner.train_step does. "
      f"This one returned {', '.join(type(x).__name__ for x in parts)}."
    )
  state, metrics = parts[0], {}
  if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state)):
    raise TaskError("The step function returned the state from before its update. Return the new.")
  if jax.tree.map(np.shape, state) != jax.tree.map(np.shape, before):
    raise TaskError("The step function returned a state whose arrays have other names or shapes.")
  for name, value in parts[1].items():
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(name, str) or name in ("step", "stage", "seconds"):
      raise TaskError(f"A step function cannot name a metric {name!r}.")
    if not isinstance(number, numbers.Real):
      raise TaskError(f"The metric {name} must be one number, not {value!r:.80}.")
    metrics[name] = number
  return state, metrics  # type: ignore[return-value]


class _StepLearner(Learner):
  """A stage's learner within one step. It supplies the learning rate, and notes what it trains."""

  def __init__(self, learner: Learner, config: "Config", step: int) -> None:
    vars(self).update(vars(learner))
    self.rate, self._is_scheduled = config.optimizer.rate_at(step), config.optimizer.is_scheduled
    self.updates: list[Metrics] = []
    self.trained: dict[Any, Sequence[TrainSequence]] = {}  # By scored group.
    self._sources: dict[Any, Any] = {}  # The scored groups, by their sequences' first rollouts.

  def make_batch(self, scored: Sequence[Any], advantages: Any = None) -> TrainBatch:
    batch = super().make_batch(scored, advantages)
    self._sources |= {x[0].rollout: group for x, group in zip(batch.groups, scored, strict=True)}
    return batch

  def train_step(
    self, state: TrainState, batch: TrainBatch, *, learning_rate: float | None = None
  ) -> tuple[TrainState, Metrics]:
    if learning_rate is None and self._is_scheduled:
      learning_rate = self.rate
    state, metrics = super().train_step(state, batch, learning_rate=learning_rate)
    self.rate = self.rate if learning_rate is None else learning_rate
    self.updates.append(metrics)
    self.trained |= {self._sources.get(x[0].rollout): x for x in batch.groups if x}
    return state, metrics
