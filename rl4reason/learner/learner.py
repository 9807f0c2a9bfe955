"""The learner: compiled steps that take a `TrainState` and a batch, and return a new state."""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from rl4reason.devices.compiling import Compiled, shared_by_shapes
from rl4reason.devices.mesh import (
  Tree,
  abstract_batch,
  put_batch,
  shapes_of,
  sharding,
  shardings_of,
)
from rl4reason.learner import critic
from rl4reason.learner.apply_step import make_optimizer_step
from rl4reason.learner.batch import TrainBatch, make_batch
from rl4reason.learner.logprobs import check_can_read, sequence_logprobs
from rl4reason.learner.loss import LossSpec, grad_step
from rl4reason.learner.loss_scale import LossScale
from rl4reason.learner.micro_batches import MicroBatch, micro_batches
from rl4reason.learner.objectives import Imitation, Objective
from rl4reason.learner.sizing import UpdateMemory, copies_held
from rl4reason.learner.state import TrainState
from rl4reason.models.decoder import Variables, cast
from rl4reason.models.logprobs import logit_chunks
from rl4reason.models.model import Model
from rl4reason.rewards.scoring import ScoredGroup
from rl4reason.rollouts.groups import Group
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.process import release_free_memory
from rl4reason.workdirs.identity import check_hosts_agree

Metrics = dict[str, float]

_COUNTED = ("trained_tokens", "policy_tokens", "overflows")
_SUMMED = (*_COUNTED, "skipped_updates", "seconds_update")
_MEAN_OVER_UPDATES = ("loss", "grad_norm")


def make_learner(
  model: Model,
  objective: Objective,
  optimizer: optax.GradientTransformation,
  *,
  imitation: Imitation | None = None,
  micro_batch_tokens: int | None = None,
) -> "Learner":
  """Returns the training steps for a model's architecture and mesh. Nothing is compiled yet.

  Args:
    model: gives the decoder, the tokenizer and the shardings. The learner keeps none of its arrays.
    objective: the advantage, the loss and the normalisation.
    optimizer: any optax transformation, or what `make_optimizer` returns.
    imitation: the loss on an expert's tokens, such as `guide.imitation()`. Without one they are
      only context.
    micro_batch_tokens: the most tokens in one backward pass on a data shard. It affects memory
      and speed only. By default it suits the devices.
  """
  if not isinstance(objective, Objective):
    raise UserError("objective must be an rl4reason.Objective, such as Objective.named('grpo').")
  objective.check()
  model.check_trainable()
  if imitation and objective.has_critic:
    raise UserError("An expert's tokens have no value to learn, so imitation excludes a critic.")
  if micro_batch_tokens is None:
    micro_batch_tokens = UpdateMemory(model, copies_held(objective)).pack_tokens()
  if not isinstance(micro_batch_tokens, int) or micro_batch_tokens < 1:
    raise UserError(f"micro_batch_tokens must be at least 1, not {micro_batch_tokens!r}.")
  return Learner(model, dataclasses.replace(objective), optimizer, imitation, micro_batch_tokens)


class Learner:
  """Holds compiled functions and shardings, and no state. `make_learner` builds one."""

  def __init__(
    self,
    model: Model,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    imitation: Imitation | None,
    micro_batch_tokens: int,
  ) -> None:
    self._objective, self._imitation = objective, imitation
    self._micro_batch_tokens = micro_batch_tokens
    self._scales_loss = model.decoder.dtype == "float16"
    # Training all the weights makes the model differ from its source. Adapters leave that as it is.
    source = model.source if model.trained_collection == "lora" else None
    self._model = dataclasses.replace(model, variables={}, source=source)
    shapes = shapes_of(TrainState.of_weights(model).params)
    self._shapes = jax.tree.map(lambda x: x.update(dtype=jnp.float32), shapes)
    if objective.has_critic:
      self._shapes["critic"] = critic.head_shapes(model.decoder.arch.width, model.mesh)
    self._optimizer = make_optimizer_step(optimizer, self._shapes, model.mesh)

    spec = LossSpec(model.decoder, logit_chunks(model.mesh), objective, imitation)
    jit_steps = _shared_gradient_steps if spec.is_built_in else _gradient_steps
    self._grad_step, self._add, self._norm = jit_steps(self._shapes, spec, model.mesh)

  def init(self, model: Model) -> TrainState:
    """Returns the state before any update, with a float32 copy of the model's trained weights.

    `model` stays usable. If its trained weights are only shapes, so are the state's arrays.
    """
    model.check_not_donated()
    state = TrainState.of_weights(model)
    weights, shapes = state.params[state.collection], self._shapes.get(state.collection)
    if jax.tree.map(np.shape, weights) != jax.tree.map(np.shape, shapes):
      raise UserError("This learner was made for a model with other weights. Make one for this.")
    if not isinstance(jax.tree.leaves(weights)[0], jax.Array):
      params, opt_state = self._shapes, self._optimizer.state_shapes
      reference = shapes if self._objective.kl else None
    else:
      params = {state.collection: _copy(weights, shapes)}
      if self._objective.has_critic:
        params["critic"] = _zeros(self._shapes["critic"])
      opt_state = self._optimizer.init(params)
      reference = _copy(weights, shapes) if self._objective.kl else None
    return TrainState(0, params, opt_state, state.frozen, reference)

  def model(self, state: TrainState) -> Model:
    """Returns the policy of `state`. It shares the state's arrays, so the next step ends it."""
    return dataclasses.replace(self._model, variables=state.variables)

  def make_batch(
    self, scored: Sequence[ScoredGroup | Group], advantages: Sequence[Any] | None = None
  ) -> TrainBatch:
    """Chooses the tokens that have a loss, and gives them their advantages.

    Args:
      scored: what `score` or `collect` returned. With `advantages`, unscored groups will do.
      advantages: replaces the objective's. For each group and each of its responses it holds a
        number, or an array with an entry for every sampled token.
    """
    batch = make_batch(scored, self._objective, self._imitation, advantages)
    check_can_read(self._model, [x.group if isinstance(x, ScoredGroup) else x for x in scored])
    check_hosts_agree([(x.rollout.tokens, x.advantages) for x in batch.sequences], "batches")
    return batch

  def prepare(self, state: TrainState, batch: TrainBatch) -> TrainBatch:
    """Returns `batch` with the old and reference log-probabilities, and a critic's advantages.

    Call it before the first of several updates on one rollout. If other weights sampled the batch,
    the sampler's own log-probabilities serve as the old ones. Under `objective.mismatch` those of
    `state` do, and its importance weights correct for the rest. A prepared batch stays as it is.
    """
    if batch.is_prepared:
      return batch
    version = self.model(state).version
    batch = dataclasses.replace(batch, versions=batch.versions or frozenset([version]))
    return self._prepare(state, batch, on_policy=batch.versions == {version}, needs_old=True)

  def grads(self, state: TrainState, batch: TrainBatch) -> Variables:
    """Returns the gradient that `train_step` would apply, in the form of `state.params`."""
    return self._accumulate(state, batch)[0]

  def train_step(
    self, state: TrainState, batch: TrainBatch, *, learning_rate: float | None = None
  ) -> tuple[TrainState, Metrics]:
    """Takes one optimiser step on all of `batch`, or none if the gradient is not finite.

    Args:
      state: it is donated, so use the returned state from then on.
      batch: from `make_batch`. It must be prepared unless the weights of `state` sampled it.
      learning_rate: this step's rate, for an optimiser from `make_optimizer` with a schedule.

    Returns:
      The new state, and metrics such as `loss`, `grad_norm` and `clipped`.
    """
    started = time.perf_counter()
    extra_args = self._optimizer.extra_args(learning_rate)
    grads, sums = self._accumulate(state, batch)
    grad_norm = float(self._norm(grads))
    params, opt_state = state.params, state.opt_state
    if is_finite := math.isfinite(grad_norm):
      updated = self._optimizer.apply_step(params, opt_state, grads, extra_args)
      params, opt_state = jax.block_until_ready(updated)
    seconds, flops = time.perf_counter() - started, sums.pop("flops")
    counts = {name: int(sums.pop(name)) for name in _COUNTED if name in sums}
    metrics = {"loss": sums.pop("loss"), "grad_norm": grad_norm, "skipped_updates": 1 - is_finite}
    metrics |= counts | {name: x / max(counts["policy_tokens"], 1) for name, x in sums.items()}
    metrics |= {"seconds_update": seconds, "flops_per_second_update": flops / seconds}
    state = dataclasses.replace(state, step=state.step + 1, params=params, opt_state=opt_state)
    return state, metrics

  def train_epochs(
    self,
    state: TrainState,
    batch: TrainBatch,
    *,
    mini_batches: int = 1,
    epochs: int = 1,
    learning_rate: float | None = None,
  ) -> tuple[TrainState, Metrics]:
    """Prepares and splits `batch`, and calls `train_step` on each part in each epoch.

    Returns:
      The new state, and the metrics of all the updates, merged as by `merge_metrics`.
    """
    started, updates = time.perf_counter(), []
    if not isinstance(epochs, int) or epochs < 1:
      raise UserError(f"epochs must be a whole number, at least 1, not {epochs!r}.")
    if epochs > 1 or self._objective.has_critic:  # `prepare` would accept a stale batch.
      self._check_on_policy(state, batch)
    if self._objective.has_critic:  # Its advantages are whitened over the whole batch.
      batch = self.prepare(state, batch)
    first, *later = batch.split(mini_batches)
    # The first update is on-policy, so it needs no old log-probabilities unless it is repeated.
    parts = [self.prepare(state, first) if epochs > 1 else first]
    parts += [self.prepare(state, part) for part in later]
    for part in parts * epochs:
      state, metrics = self.train_step(state, part, learning_rate=learning_rate)
      updates.append(metrics)
    return state, merge_metrics(updates) | {"seconds_update": time.perf_counter() - started}

  def compile(self, state: TrainState, batch: TrainBatch) -> dict[str, Any]:
    """Returns the executables of an update on the largest packs that a batch of this size needs.

    The state's arrays may be only shapes.
    """
    mesh, params = self._model.mesh, state.params
    micro_batch, _ = next(self._micro_batches(self._model, batch, worst_case=True))
    inputs = state.frozen, abstract_batch(mesh, micro_batch), np.float32(1), np.True_, np.False_
    scale = np.float32(1) if self._scales_loss else None
    with jax.set_mesh(mesh):
      gradient = self._grad_step.ahead_of_time(params, inputs, scale)
      return {"gradient": gradient, "optimizer": self._optimizer.compile(params, state.opt_state)}

  def _micro_batches(
    self, model: Model, batch: TrainBatch, *, worst_case: bool = False
  ) -> Iterator[tuple[MicroBatch, float]]:
    settings = self._imitation, self._micro_batch_tokens
    return micro_batches(model, batch, *settings, worst_case=worst_case)

  def _prepare(
    self, state: TrainState, batch: TrainBatch, *, on_policy: bool, needs_old: bool
  ) -> TrainBatch:
    sequences, columns = batch.sequences, {}
    # Expert rows have no ratio and no KL term.
    indices = [x.token_index if x.rollout.sampled.any() else x.token_index[:0] for x in sequences]

    def run(variables: Variables, *, is_policy: bool = True) -> tuple[list[Any], list[Any]]:
      return sequence_logprobs(
        dataclasses.replace(self._model, variables=variables),
        [x.rollout for x in sequences],
        indices,
        temperature=batch.temperature,
        micro_batch_tokens=self._micro_batch_tokens,
        max_new_tokens=batch.max_new_tokens,
        replays_routing=is_policy,
      )

    is_stale = not on_policy and self._objective.mismatch == "ignore"
    if self._objective.has_critic or (needs_old and not is_stale):
      columns["old_logprobs"], columns["old_values"] = run(state.frozen | state.params)
    if is_stale:
      columns["old_logprobs"] = [x.sampler_logprobs for x in sequences]
    if self._objective.kl:
      columns["reference_logprobs"], _ = run(
        state.frozen | {state.collection: state.reference}, is_policy=False
      )
    for i in np.flatnonzero(list(map(len, indices))):
      sequences[i] = dataclasses.replace(sequences[i], **{k: x[i] for k, x in columns.items()})
    if self._objective.has_critic:
      sequences = critic.with_advantages(sequences, self._objective)
    return dataclasses.replace(batch.with_sequences(sequences), is_prepared=True, is_stale=is_stale)

  def _accumulate(self, state: TrainState, batch: TrainBatch) -> tuple[Variables, Metrics]:
    """Sums the gradient and the metrics over the micro-batches, which go up one at a time."""
    on_policy = self._check_on_policy(state, batch)
    if not batch.is_prepared:
      batch = self._prepare(state, batch, on_policy=True, needs_old=False)
    mesh = self._model.mesh
    scalars = np.float32(batch.temperature), np.bool_(on_policy), np.bool_(batch.is_stale)
    names = ["loss", "trained_tokens", "policy_tokens", "flops", *self._objective.metric_names()]
    sums, grads = collections.defaultdict(float, dict.fromkeys(names, 0.0)), None
    scale = LossScale() if self._scales_loss else None
    with jax.set_mesh(mesh):
      for micro_batch, flops in self._micro_batches(self.model(state), batch):
        _trim_heap_before_first(micro_batch.packed.tokens.shape)
        inputs = state.frozen, put_batch(mesh, micro_batch), *scalars
        step = functools.partial(self._grad_step, state.params, inputs)
        more, metrics = scale.gradient(step, micro_batch) if scale else step(None)
        grads = more if grads is None else jax.block_until_ready(self._add(grads, more))
        del more
        # Each product has a gradient for its input and, unless that is frozen, for its weight.
        sums["flops"] += flops * (2 if "params" in state.frozen else 3)
        for name, value in jax.device_get(metrics).items():
          sums[name] += float(value)
    overflows = {"overflows": scale.overflows} if scale else {}
    return _zeros(self._shapes) if grads is None else grads, dict(sums) | overflows

  def _check_on_policy(self, state: TrainState, batch: TrainBatch) -> bool:
    """Returns whether the weights of `state` sampled `batch`, and refuses what would be wrong."""
    if not isinstance(batch, TrainBatch) or batch.objective != self._objective:
      raise UserError("Pass a batch from this learner's make_batch.")
    if batch.versions <= {self.model(state).version}:
      return True
    if not batch.is_prepared:
      raise UserError(
        "This batch was sampled by other weights than the state's, and has no old "
        "log-probabilities. Call batch = learner.prepare(state, batch) before the first update on "
        "it, or sample again from learner.model(state)."
      )
    if self._objective.is_on_policy_only:
      raise UserError(
        "objective.loss=reinforce has no importance ratio, so it allows one update on a rollout. "
        "Sample again, or use objective.loss=clipped."
      )
    return False


def merge_metrics(updates: Iterable[Mapping[str, float]]) -> Metrics:
  """Merges the metrics of several calls to `train_step`, as `train` logs them for one step.

  Counts and seconds are summed. `loss` and `grad_norm` are means over the updates, and the others
  are means over the sampled tokens.
  """
  rows, merged = list(updates), {}
  for name in dict.fromkeys(name for row in rows for name in row):
    if name in _SUMMED:
      merged[name] = sum(row[name] for row in rows)
      continue
    weighted_by = "seconds_update" if name == "flops_per_second_update" else "policy_tokens"
    weights = [1 if name in _MEAN_OVER_UPDATES else row[weighted_by] for row in rows]
    total = sum(weight * row.get(name, 0) for weight, row in zip(weights, rows, strict=True))
    merged[name] = total / (sum(weights) or 1)
  return merged


def _gradient_steps(shapes: Variables, spec: LossSpec, mesh: Mesh) -> tuple[Compiled, Any, Any]:
  """Returns the jitted functions that compute a gradient, add two of them, and give one's norm."""
  layout, whole = shardings_of(shapes), sharding(mesh, (), ())
  gradient = functools.partial(grad_step, spec=spec)
  return (
    Compiled(gradient, fused_sums=True, out_shardings=(layout, whole)),
    jax.jit(optax.tree.add, donate_argnums=0, out_shardings=layout),
    jax.jit(optax.tree.norm, out_shardings=whole),
  )


_shared_gradient_steps = shared_by_shapes(_gradient_steps)


@functools.cache
def _trim_heap_before_first(shape: tuple[int, ...]) -> None:
  """Gives free heap memory back to the kernel before the first pass of each shape.

  A new shape's arrays may not fit in the gaps that earlier ones left. Later passes keep the memory,
  since the kernel would have to map it again.
  """
  release_free_memory()


def _zeros(shapes: Tree) -> Tree:
  return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)


def _copy(weights: Tree, shapes: Tree) -> Tree:
  return jax.device_put(cast(weights, "float32"), shardings_of(shapes), may_alias=False)
