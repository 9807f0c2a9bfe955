"""The learner's host code: from rewarded groups to micro-batches, and from those to updates."""

import collections
import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rl4reason.models.decoder import Variables
from rl4reason.models.model import Model
from rl4reason.runtime.mesh import Tree, put_batch, shard_count, shardings_of
from rl4reason.sampling.rollouts import Group, bucket, pack
from rl4reason.training import objectives
from rl4reason.training.config import Config
from rl4reason.training.gradients import MicroBatch, Passes
from rl4reason.training.optimizer import Optimizer


class _Weighted(NamedTuple):
  group: Group
  advantage: np.ndarray  # [G]
  weight: np.ndarray  # [G]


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

    # A pass takes whole groups where `micro_batch` allows, and else equal parts of one.
    group_size, shards = config.samples_per_prompt, shard_count(model.mesh, "batch")
    parts = math.ceil(group_size / config.micro_batch)
    rows = math.ceil(group_size / parts)
    most = math.ceil(config.prompts_per_step / config.mini_batches / shards)
    self._shape = shards * min(most, max(1, config.micro_batch // group_size)), parts * rows

    passes = Passes(model.decoder, copy.copy(config.objective), config.sampling.temperature, rows)
    layout = {self._collection: shardings_of(weights)}
    self._zeros = jax.jit(lambda w: jax.tree.map(jnp.zeros_like, w), out_shardings=layout)
    self._logprobs = jax.jit(passes.logprobs)
    self._accumulate = jax.jit(passes.accumulate, donate_argnums=0, out_shardings=(layout, None))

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

  def _prepare(
    self, groups: Sequence[Group], rewards: Sequence[np.ndarray], *, need_old: bool
  ) -> list[MicroBatch]:
    """The micro-batches of one update. Groups of like length go together, to save padding."""
    useful = [item for item in self._weigh(groups, rewards) if item.weight.any()]
    useful.sort(key=lambda item: (item.group.own_length(), item.group.shared_length()))
    size = self._shape[0]
    micros = [self._pack(useful[i : i + size]) for i in range(0, len(useful), size)]
    variables = self.model.variables
    if need_old:
      micros = [dataclasses.replace(m, old=self._score(variables, m)) for m in micros]
    if "reference" in self.state:
      reference = variables | {self._collection: self.state["reference"]}
      micros = [dataclasses.replace(m, reference=self._score(reference, m)) for m in micros]
    return micros

  def _weigh(self, groups: Sequence[Group], rewards: Sequence[np.ndarray]) -> list[_Weighted]:
    """Advantages and row weights. Rows that cannot change the gradient get weight zero."""
    objective = self._config.objective
    lengths = np.zeros((len(groups), self._config.samples_per_prompt), int)
    for p, group in enumerate(groups):
      for g, row in enumerate(group.rollouts):
        dropped = objective.drop_truncated and row.finish == "length"
        lengths[p, g] = 0 if dropped else row.sampled.sum()
    limit = self._config.sampling.max_new_tokens
    weights = objectives.row_weights(lengths, objective.normalisation, limit)
    weighted = []
    for group, reward, weight in zip(groups, rewards, weights, strict=True):
      advantage = objectives.advantages(reward, objective.advantage)
      # Zero times NaN is not zero: a diverged model must show as a skipped update.
      broken = np.array([not np.isfinite(row.logprobs).all() for row in group.rollouts])
      matters = (advantage != 0) | broken | bool(objective.kl or objective.entropy)
      weighted.append(_Weighted(group, advantage, weight * matters))
    return weighted

  def _pack(self, items: Sequence[_Weighted]) -> MicroBatch:
    groups = [item.group for item in items]
    shared = bucket(max(group.shared_length() for group in groups))
    own, limit = max(group.own_length() for group in groups), self._config.sampling.max_new_tokens
    own = bucket(own) if own > limit else min(bucket(own), limit)
    advantage, weight = np.zeros((2, *self._shape), np.float32)
    for p, item in enumerate(items):
      advantage[p, : len(item.weight)], weight[p, : len(item.weight)] = item.advantage, item.weight
    zeros = np.zeros((*self._shape, own), np.float32)
    micro = MicroBatch(pack(groups, *self._shape, shared, own), advantage, weight, zeros, zeros)
    return put_batch(self.model.mesh, micro)

  def _score(self, variables: Variables, micro: MicroBatch) -> jax.Array:
    with jax.set_mesh(self.model.mesh):
      return jax.device_put(self._logprobs(variables, micro), micro.old.sharding)

  def _gradient(
    self, micros: Sequence[MicroBatch], *, fresh: bool
  ) -> tuple[Tree, dict[str, float]]:
    frozen = dict(self.model.variables)
    trained = {self._collection: frozen.pop(self._collection)}
    totals: dict[str, float] = collections.defaultdict(float)
    with jax.set_mesh(self.model.mesh):
      grads = self._zeros(trained)
      for micro in micros:
        grads, sums = self._accumulate(grads, trained, frozen, micro, np.bool_(fresh))
        for name, value in jax.device_get(sums).items():
          totals[name] += float(value)
    return grads[self._collection], totals
