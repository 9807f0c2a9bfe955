"""The learner's host code: from rewarded groups to micro-batches, and from those to updates."""

import collections
import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rl4reason.models.decoder import Variables
from rl4reason.models.model import Model
from rl4reason.runtime.compiling import Compiled
from rl4reason.runtime.mesh import Tree, abstract_batch, put_batch, sharding, shardings_of
from rl4reason.runtime.process import release_free_memory
from rl4reason.sampling.rollouts import Group, Rollout, Source
from rl4reason.training import objectives
from rl4reason.training.config import Config
from rl4reason.training.gradients import Passes
from rl4reason.training.micro_batches import MicroBatch, Row, micro_batches
from rl4reason.training.optimizer import Optimizer

# The tokens and the words whose logits exist at one time. On a CPU, these fit in its cache.
_CPU_TILE, _TILE = (512, 2048), (1024, None)


class Learner:
  """Owns a model's trained weights (all, or its LoRA adapters) and their optimiser state.

  Updates reuse the weights' memory, so the model passed in is spent: use `learner.model`.
  """

  def __init__(
    self, model: Model, config: Config, restore: Callable[[Tree], Tree] | None = None
  ) -> None:
    """`restore`, if given, is shown the shapes of `state` and returns its saved values."""
    self._config = config
    self._collection = "lora" if "lora" in model.variables else "params"
    weights = model.variables[self._collection]
    self._optimizer = Optimizer(config.optimizer, weights, model.mesh)
    init = self._optimizer.init.eval_shape if restore else self._optimizer.init
    state = {"weights": weights, "optimizer": init(weights)}
    if config.objective.kl:
      state["reference"] = weights if restore else jax.tree.map(jnp.copy, weights)
    self.state: dict[str, Tree] = restore(state) if restore else state
    self._untrained = model.with_variables(**{self._collection: None})

    tile = _CPU_TILE if model.mesh.devices.flat[0].platform == "cpu" else _TILE
    passes = Passes(model.decoder, copy.copy(config.objective), config.sampling.temperature, *tile)
    layout, whole = {self._collection: shardings_of(weights)}, sharding(model.mesh, (), ())
    by_shard = sharding(model.mesh, (0,), ["batch"])
    self._logprobs = Compiled(passes.logprobs, out_shardings=by_shard)
    self._pass = Compiled(passes.gradient, out_shardings=(layout, whole))
    self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=layout)
    self._add = jax.jit(optax.tree.add, donate_argnums=0, out_shardings=layout)
    self._recent_shapes: list[tuple[int, ...]] = []
    self.flops = 0.0  # Needed by all passes so far; what `remat` computes again is left out.

  @property
  def model(self) -> Model:
    return self._untrained.with_variables(**{self._collection: self.state["weights"]})

  def update(
    self, groups: Sequence[Group], rewards: Sequence[np.ndarray], rate: float
  ) -> dict[str, float]:
    """Takes `epochs` x `mini_batches` optimiser steps on one rollout, and returns their metrics."""
    config, state = self._config, self.state
    bounds = np.linspace(
      0, len(groups), min(config.mini_batches, max(1, len(groups))) + 1, dtype=int
    )
    # Old log-probabilities are all taken first. The first update needs none, unless it is repeated.
    mini_batches = [
      self._prepare(groups[start:end], rewards[start:end], need_old=start > 0 or config.epochs > 1)
      for start, end in itertools.pairwise(bounds)
    ]
    totals: dict[str, float] = collections.defaultdict(float)
    norms = []
    for index, micros in enumerate(mini_batches * config.epochs):
      grads, sums = self._gradient(micros, fresh=index == 0)
      state["weights"], state["optimizer"], norm = self._optimizer.apply(
        state["weights"], state["optimizer"], grads, np.float32(rate)
      )
      norms.append(float(norm))
      del grads
      for name, value in sums.items():
        totals[name] += value

    per_token = ["clipped", "logprob_gap", *(["kl"] if config.objective.kl else [])]
    return {
      "loss": totals["loss"] / len(norms),
      "grad_norm": sum(norms) / len(norms),
      "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
      "trained_tokens": int(totals["tokens"]),
      **{name: totals[name] / max(totals["tokens"], 1) for name in per_token},
    }

  def gradient(self, groups: Sequence[Group], rewards: Sequence[np.ndarray]) -> Tree:
    """The gradient of one on-policy update on all of `groups`, which is not applied."""
    return self._gradient(self._prepare(groups, rewards, need_old=False), fresh=True)[0]

  def compile(self, groups: Sequence[Group], rewards: Sequence[np.ndarray]) -> dict[str, Any]:
    """The programs of an update on `groups`, by name. The weights may be mere shapes."""
    model, state = self.model, self.state
    micro, _ = next(micro_batches(self._rows(groups, rewards), model, self._config))
    weights = state["weights"]
    with jax.set_mesh(model.mesh):
      inputs = *self._split_variables(), abstract_batch(model.mesh, micro), np.True_
      apply = self._optimizer.apply.lower(weights, state["optimizer"], weights, np.float32(0))
      return {"gradient": self._pass.ahead_of_time(*inputs), "optimizer": apply.compile()}

  def _prepare(
    self, groups: Sequence[Group], rewards: Sequence[np.ndarray], *, need_old: bool
  ) -> list[tuple[MicroBatch, float]]:
    """The micro-batches of one update, each with the arithmetic of its forward pass."""
    model, prepared = self.model, []
    scorers = {"old": model.variables} if need_old else {}
    if "reference" in self.state:
      scorers["reference"] = model.variables | {self._collection: self.state["reference"]}
    for micro, flops in micro_batches(self._rows(groups, rewards), model, self._config):
      micro = put_batch(model.mesh, micro)
      with jax.set_mesh(model.mesh):
        scores = {name: self._logprobs(variables, micro) for name, variables in scorers.items()}
      self.flops += flops * len(scores)
      prepared.append((dataclasses.replace(micro, **scores), flops))
    return prepared

  def _rows(self, groups: Sequence[Group], rewards: Sequence[np.ndarray]) -> list[Row]:
    """The rows that can change the gradient, with their advantages and weights."""
    objective = self._config.objective
    lengths = np.zeros((len(groups), self._config.samples_per_prompt), int)
    for p, group in enumerate(groups):
      for g, row in enumerate(group.rollouts):
        dropped = objective.drop_truncated and row.finish == "length"
        lengths[p, g] = 0 if dropped else row.sampled.sum()
    limit = self._config.sampling.max_new_tokens
    weights = objectives.row_weights(lengths, objective.normalisation, limit)
    rows = []
    for p, (group, reward) in enumerate(zip(groups, rewards, strict=True)):
      prompt = Rollout.given(group.prompt, Source.PROMPT)
      for g, advantage in enumerate(objectives.advantages(reward, objective.advantage)):
        # Zero times NaN is not zero: a diverged model must show as a skipped update.
        broken = not np.isfinite(group.rollouts[g].logprobs).all()
        if weights[p, g] and (advantage or broken or objective.kl or objective.entropy):
          rows.append(Row(prompt.then(group.rollouts[g]), advantage, weights[p, g]))
    return rows

  def _split_variables(self) -> tuple[Variables, Variables]:
    """Those that are trained, and the others."""
    frozen = dict(self.model.variables)
    return {self._collection: frozen.pop(self._collection)}, frozen

  def _make_room(self, shape: tuple[int, ...]) -> None:
    """On a CPU, passes of one shape soon settle in one part of the heap; the rest is let go."""
    if self._recent_shapes != [shape] * 2:
      release_free_memory()
    self._recent_shapes = [*self._recent_shapes[-1:], shape]

  def _gradient(
    self, micros: Sequence[tuple[MicroBatch, float]], *, fresh: bool
  ) -> tuple[Tree, dict[str, float]]:
    trained, frozen = self._split_variables()
    totals: dict[str, float] = collections.defaultdict(float)
    with jax.set_mesh(self.model.mesh):
      grads: Tree = None if micros else self._zeros(trained)
      for micro, flops in micros:
        self._make_room(micro.tokens.shape)
        more, sums = self._pass(trained, frozen, micro, np.bool_(fresh))
        grads = more if grads is None else jax.block_until_ready(self._add(grads, more))
        del more
        # Each product has a gradient for its input and, unless that is frozen, for its weight.
        self.flops += flops * (2 if frozen else 3)
        for name, value in jax.device_get(sums).items():
          totals[name] += float(value)
    return grads[self._collection], totals
