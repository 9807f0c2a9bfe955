"""The model that a run starts from, and the part of it that the workdir keeps."""

from typing import Any

import jax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from rl4reason.models.base_folder import read_base, write_base
from rl4reason.models.config import ModelConfig, compute_dtype
from rl4reason.models.decoder import cast
from rl4reason.models.loading import load_model
from rl4reason.models.model import Model
from rl4reason.models.scratch import scratch_model
from rl4reason.models.weights import init_lora
from rl4reason.runtime import hosts
from rl4reason.runtime.workdir import Workdir


def starting_model(config: ModelConfig, mesh: Mesh, key: jax.Array) -> Model:
  if config.path is None:
    model = scratch_model(config.scratch, mesh, key)
  else:
    model = load_model(config.path, mesh, checkpoint=config.checkpoint)
  model = model.with_image_tokens(config.image_tokens)
  return model.with_frozen_encoder() if config.freeze_encoder else model


def store_base(model: Model, config: ModelConfig, workdir: Workdir) -> None:
  """Saves what checkpoints leave out: configs, tokenizer and, if any are frozen, the weights."""

  def on_writer_alone(x: jax.Array) -> Any:
    whole = process_allgather(x, tiled=True)
    return None if hosts.index() else whole

  if config.keeps_base and hosts.count() > 1:
    model = model.with_variables(**jax.tree.map(on_writer_alone, model.variables))
  hosts.on_primary(lambda: write_base(model, workdir.base_model, weights=config.keeps_base))


def stored_base(config: ModelConfig, mesh: Mesh, workdir: Workdir) -> Model:
  """The model for a checkpoint to fill in. It needs neither the network nor `config.path`."""
  model = read_base(workdir.base_model, mesh, weights=config.keeps_base)
  model = model.with_frozen_encoder() if config.freeze_encoder else model
  return model if config.lora_rank else model.without_params()


def trainable(model: Model, config: ModelConfig, key: jax.Array) -> Model:
  """`model` set up as `config` asks. Frozen weights need no float32 copy."""
  dtype, rank = compute_dtype(config.dtype), config.lora_rank
  model = model.with_decoder(dtype=dtype, remat=config.remat)
  if config.freeze_encoder:
    model = model.with_variables(frozen=cast(model.variables["frozen"], dtype))
  if not rank:
    return model
  lora = init_lora(model.decoder.arch, model.mesh, rank, key, encoder=not config.freeze_encoder)
  model = model.with_variables(params=cast(model.variables["params"], dtype), lora=lora)
  return model.with_decoder(lora_scale=config.lora_alpha / rank)
