"""The model that a run starts from, and the part of it that the workdir keeps."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from rl4reason.devices.mesh import MeshConfig, Tree
from rl4reason.models.config import ModelConfig
from rl4reason.models.decoder import cast
from rl4reason.models.loading import load_model, mesh_for, read_base, write_base
from rl4reason.models.model import Model
from rl4reason.models.precision import compute_dtype
from rl4reason.models.scratch import scratch_model
from rl4reason.models.weights import init_lora
from rl4reason.runtime import hosts, settings
from rl4reason.runtime.errors import UserError
from rl4reason.training.config import Config, stage_configs
from rl4reason.workdirs.workdir import Workdir


def init_model(
  config: ModelConfig, mesh: MeshConfig | Mesh | None = None, key: jax.Array | None = None
) -> Model:
  """Returns a model set up for training: loaded or random, with any LoRA adapters and remat.

  Args:
    config: which model, and which of its weights are trained.
    mesh: the devices to shard it over; by default all.
    key: seeds new weights. `jax.random.key(config.seed)` gives those that `train` starts from.
  """
  settings.check(config, "model.")
  config.check()
  mesh = mesh if isinstance(mesh, Mesh) else mesh_for(config, mesh)
  key = jax.random.key(0) if key is None else key
  return trainable(starting_model(config, mesh, key), config, key)


def mesh_of(config: Config, devices: Sequence[Any], base: Path | None = None) -> Mesh:
  """Returns the mesh of a run. `base` is where it has stored its model, if it has begun."""
  model = dataclasses.replace(config.model, path=base or config.model.path)
  has_gradients = all(x.algorithm.has_gradient for x in stage_configs(config).values())
  return mesh_for(model, config.mesh, devices, splits_experts=has_gradients)


def step_key(seed: int, step: int) -> jax.Array:
  """Returns the key with which `train` samples a step, counted from 0 over all stages."""
  return jax.random.fold_in(_subkey(jax.random.key(seed), "sampling"), step)


def starting_model(config: ModelConfig, mesh: Mesh, key: jax.Array) -> Model:
  """Returns the model that `config` names, with unrounded weights and no adapters yet."""
  if config.path is None:
    model = scratch_model(config.scratch, mesh, _subkey(key, "weights")).quantised(config.quantise)
  else:
    dtype = config.dtype if config.lora_rank else "float32"
    model = load_model(
      config.path, mesh, dtype=dtype, checkpoint=config.checkpoint, quantise=config.quantise
    )
    if "lora" in model.variables and config.quantise:
      raise UserError(
        f"{config.path} has adapters, which would be lost in a quantised base. Continue their run "
        "with --fork, or leave model.quantise out."
      )
    model = model.merged() if "lora" in model.variables else model
  model = model.with_image_tokens(config.image_tokens)
  return model.with_frozen_encoder() if config.freeze_encoder else model


def starting_weights(config: Config, mesh: Mesh, described: Mapping[str, Any]) -> Tree:
  """Returns again the float32 weights, or the adapters, with which a run's training began.

  `described` is the run's config.json. The seed that counts is the one of its first step.
  """
  seed = described.get("fork", {}).get("first_seed", config.seed)
  model = init_model(config.model, mesh, jax.random.key(seed))
  return cast(model.variables[model.trained_collection], "float32")


def store_base(model: Model, config: ModelConfig, workdir: Workdir) -> None:
  """Saves what checkpoints leave out: configs, tokenizer and, if any are frozen, the weights."""
  model = model.gathered_on_primary() if config.keeps_base else model
  hosts.on_primary(lambda: write_base(model, workdir.base_model, weights=config.keeps_base))


def stored_base(config: ModelConfig, mesh: Mesh, workdir: Workdir) -> Model:
  """Returns the model for a checkpoint to fill in. It needs no network and no `config.path`."""
  model = read_base(workdir.base_model, mesh, weights=config.keeps_base)
  model = model.with_frozen_encoder() if config.freeze_encoder else model
  return model if config.lora_rank else model.without_params()


def trainable(model: Model, config: ModelConfig, key: jax.Array) -> Model:
  """Applies the config's dtype, remat and LoRA. Frozen weights need no float32 copy."""
  dtype, rank = compute_dtype(config.dtype, model.decoder.arch, model.mesh), config.lora_rank
  model = model.with_decoder(dtype=dtype, remat=bool(config.remat))
  if config.freeze_encoder:
    model = model.with_variables(frozen=cast(model.variables["frozen"], dtype))
  if not rank:
    return model
  key = _subkey(key, "lora")
  lora = init_lora(model.decoder.arch, model.mesh, rank, key, encoder=not config.freeze_encoder)
  model = model.with_variables(params=cast(model.variables["params"], dtype), lora=lora)
  return model.with_decoder(lora_scale=config.lora_alpha / rank)


def _subkey(key: jax.Array, use: str) -> jax.Array:
  """Splits a run's key. The order is fixed, since a resumed run must draw as it would have."""
  return jax.random.split(key, 3)[("weights", "lora", "sampling").index(use)]
