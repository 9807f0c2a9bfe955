"""The learner's host code: from rewarded groups to micro-batches, and from those to updates."""

import collections
import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rl4reason.models.decoder import Variables
from rl4reason.models.model import Model
from rl4reason.rollouts.groups import Group
from rl4reason.runtime.compiling import Compiled
from rl4reason.runtime.mesh import Tree, abstract_batch, put_batch, sharding, shardings_of
from rl4reason.runtime.process import release_free_memory
from rl4reason.training import critic
from rl4reason.training.collector import Collected
from rl4reason.training.config import Config
from rl4reason.training.gradients import Passes
from rl4reason.training.micro_batches import MicroBatch, micro_batches
from rl4reason.training.optimizer import Optimizer, learning_rate
from rl4reason.training.rows import rows_of

# The tokens and the words whose logits exist at one time. On a CPU, these fit in its cache.
_CPU_TILE, _TILE = (512, 2048), (1024, None)

# The micro-batches of one update, each with the arithmetic of its forward pass.
_Update = list[tuple[MicroBatch, float]]


class Learner:
  """Owns a model's trained weights (all, or its LoRA adapters), any critic, and their optimiser.

  Updates reuse the weights' memory, so the model passed in is spent: use `learner.model`.
  """

  def __init__(
    self, model: Model, config: Config, restore: Callable[[Tree], Tree] | None = None
  ) -> None:
    """`restore`, if given, is shown the shapes of `state` and returns its saved values."""
    self._config = config
    self._collection = model.trained_collection
    weights = model.variables[self._collection]
    self.state: dict[str, Tree] = {"weights": weights}
    if config.objective.advantage == "gae":
      head = critic.head_shapes(model.decoder.arch.width, model.mesh)
      zeros = jax.jit(lambda: optax.tree.zeros_like(head), out_shardings=shardings_of(head))
      self.state["critic"] = head if restore else zeros()
    self._optimizer = Optimizer(config.optimizer, self._trained, model.mesh)
    init = self._optimizer.init.eval_shape if restore else self._optimizer.init
    self.state["optimizer"] = init(self._trained)
    if config.objective.kl:
      self.state["reference"] = weights if restore else jax.tree.map(jnp.copy, weights)
    if restore:
      self.state = restore(self.state)
    self._untrained = model.with_variables(**{self._collection: None})

    tile = _CPU_TILE if model.mesh.devices.flat[0].platform == "cpu" else _TILE
    loss = copy.copy(config.objective), config.guide.imitation(), config.sampling.temperature
    passes = Passes(model.decoder, *loss, *tile)
    layout, whole = shardings_of(self._trained), sharding(model.mesh, (), ())
    by_shard = sharding(model.mesh, (0,), ["batch"])
    self._scores = Compiled(passes.scores, out_shardings=by_shard)
    self._pass = Compiled(passes.gradient, out_shardings=(layout, whole))
    self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=layout)
    self._add = jax.jit(optax.tree.add, donate_argnums=0, out_shardings=layout)
    self._recent_shapes: list[tuple[int, ...]] = []
    self.flops = 0.0  # Needed by all passes so far; what `remat` computes again is left out.

  @property
  def model(self) -> Model:
    return self._untrained.with_variables(**{self._collection: self.state["weights"]})

  def learn(self, collected: Collected, step: int) -> dict[str, float]:
    """The second half of a stage's step, and its metrics."""
    started, flops = time.perf_counter(), self.flops
    rate = learning_rate(self._config.optimizer, step)
    accepts = self._config.objective.advantage == "accepted"
    scores = [outcome.scores for outcome in collected.kept]
    rewards = [1.0 * x.known_right("Rejection sampling") if accepts else x.total for x in scores]
    metrics = self.update([o.group for o in collected.kept], rewards, rate)
    seconds = time.perf_counter() - started
    speed = {"seconds_update": seconds, "flops_per_second_update": (self.flops - flops) / seconds}
    return metrics | {"learning_rate": rate} | speed

  def update(
    self, groups: Sequence[Group], rewards: Sequence[np.ndarray], rate: float
  ) -> dict[str, float]:
    """Takes `epochs` x `mini_batches` optimiser steps on one rollout, and returns their metrics."""
    config, state = self._config, self.state
    bounds = np.linspace(
      0, len(groups), min(config.mini_batches, max(1, len(groups))) + 1, dtype=int
    )
    parts = [(groups[start:end], rewards[start:end]) for start, end in itertools.pairwise(bounds)]
    mini_batches = self._prepare(parts)
    totals: dict[str, float] = collections.defaultdict(float)
    norms = []
    for index, micros in enumerate(mini_batches * config.epochs):
      grads, sums = self._gradient(micros, fresh=index == 0)
      trained, state["optimizer"], norm = self._optimizer.apply(
        self._trained, state["optimizer"], grads, np.float32(rate)
      )
      state.update(weights=trained.pop(self._collection), **trained)
      norms.append(float(norm))
      del grads
      for name, value in sums.items():
        totals[name] += value

    per_token = ["clipped", "logprob_gap", *(["kl"] if config.objective.kl else [])]
    per_token += ["value_loss"] if "critic" in state else []
    return {
      "loss": totals["loss"] / len(norms),
      "grad_norm": sum(norms) / len(norms),
      "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
      "trained_tokens": int(totals["tokens"]),
      **{name: totals[name] / max(totals["sampled"], 1) for name in per_token},
    }

  def gradient(self, groups: Sequence[Group], rewards: Sequence[np.ndarray]) -> Tree:
    """The gradient of one on-policy update on all of `groups`, which is not applied."""
    return self._gradient(self._prepare([(groups, rewards)])[0], fresh=True)[0][self._collection]

  def compile(self, groups: Sequence[Group], rewards: Sequence[np.ndarray]) -> dict[str, Any]:
    """The programs of an update on `groups`, by name. The weights may be mere shapes."""
    model, state = self.model, self.state
    micro, _ = next(micro_batches(rows_of(groups, rewards, self._config), model, self._config))
    trained = self._trained
    with jax.set_mesh(model.mesh):
      inputs = trained, self._frozen, abstract_batch(model.mesh, micro), np.True_
      apply = self._optimizer.apply.lower(trained, state["optimizer"], trained, np.float32(0))
      return {"gradient": self._pass.ahead_of_time(*inputs), "optimizer": apply.compile()}

  @property
  def _trained(self) -> Variables:
    head = {"critic": self.state["critic"]} if "critic" in self.state else {}
    return {self._collection: self.state["weights"], **head}

  @property
  def _frozen(self) -> Variables:
    return {name: x for name, x in self._untrained.variables.items() if name != self._collection}

  def _prepare(
    self, parts: Sequence[tuple[Sequence[Group], Sequence[np.ndarray]]]
  ) -> list[_Update]:
    """An update for each part of a rollout, with all that needs the rollout weights."""
    config, model, has_critic = self._config, self.model, "critic" in self.state
    updates = []
    with jax.set_mesh(model.mesh):
      for index, (groups, rewards) in enumerate(parts):
        # The first update needs no old log-probabilities, unless it is repeated or has a critic.
        sampled = any(row.sampled.any() for group in groups for row in group.rollouts)
        need_old = sampled and (index > 0 or config.epochs > 1 or has_critic)
        micros = micro_batches(rows_of(groups, rewards, config), model, config)
        updates.append([(self._scored(*x, need_old=need_old), x[1]) for x in micros])
      if has_critic:
        done = iter(critic.with_advantages([m for x in updates for m, _ in x], config.objective))
        updates = [[(next(done), flops) for _, flops in update] for update in updates]
    return updates

  def _scored(self, micro: MicroBatch, flops: float, *, need_old: bool) -> MicroBatch:
    micro, scores = put_batch(self.model.mesh, micro), {}
    variables = self._frozen | self._trained
    if need_old:
      scores["old"], scores["values"] = self._scores(variables, micro)
      self.flops += flops
    if "reference" in self.state:
      variables[self._collection] = self.state["reference"]
      scores["reference"], _ = self._scores(variables, micro)
      self.flops += flops
    return dataclasses.replace(micro, **scores)

  def _make_room(self, shape: tuple[int, ...]) -> None:
    """On a CPU, passes of one shape soon settle in one part of the heap; the rest is let go."""
    if self._recent_shapes != [shape] * 2:
      release_free_memory()
    self._recent_shapes = [*self._recent_shapes[-1:], shape]

  def _gradient(self, micros: _Update, *, fresh: bool) -> tuple[Variables, dict[str, float]]:
    trained, frozen = self._trained, self._frozen
    totals: dict[str, float] = collections.defaultdict(float)
    with jax.set_mesh(self.model.mesh):
      grads: Tree = None if micros else self._zeros(trained)
      for micro, flops in micros:
        self._make_room(micro.tokens.shape)
        more, sums = self._pass(trained, frozen, micro, np.bool_(fresh))
        grads = more if grads is None else jax.block_until_ready(self._add(grads, more))
        del more
        # Each product has a gradient for its input and, unless that is frozen, for its weight.
        self.flops += flops * (2 if "params" in frozen else 3)
        for name, value in jax.device_get(sums).items():
          totals[name] += float(value)
    return grads, totals
