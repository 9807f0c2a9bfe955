"""Finds a model by hub name, folder or workdir, and exports it."""

import dataclasses
import os

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rl4reason.models import hub
from rl4reason.models.architecture import Architecture
from rl4reason.models.base_folder import read_base
from rl4reason.models.config import ModelConfig
from rl4reason.models.hf_config import read_architecture
from rl4reason.models.model import Model, read_folder, write_folder
from rl4reason.models.precision import Dtype, compute_dtype
from rl4reason.models.published import HF_CONFIGS
from rl4reason.models.scratch import scratch_config
from rl4reason.models.weights import abstract_lora
from rl4reason.runtime import hosts
from rl4reason.runtime.checkpoints import Checkpoints, Which
from rl4reason.runtime.checksums import checksum, list_files
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import (
  PathLike,
  absolute,
  as_path,
  make_folder,
  read_json,
  replacing,
  write_json,
)
from rl4reason.runtime.mesh import make_mesh
from rl4reason.runtime.settings import digest
from rl4reason.runtime.trained_with import EXPORTED_FILE, trained_with
from rl4reason.runtime.workdir import Workdir


def load_model(
  path: PathLike,
  mesh: Mesh | None = None,
  *,
  dtype: Dtype = "auto",
  checkpoint: Which = "latest",
  image_tokens: int | None = None,
) -> Model:
  """Loads a model, with any LoRA adapters merged.

  Args:
    path: a hub name (perhaps with @COMMIT), a Hugging Face folder, or a training workdir.
    mesh: the devices to shard it over; by default all.
    dtype: that of the matrix products. With bfloat16, weights that the files store in bfloat16 stay
      so; a learner makes its own float32 copy.
    checkpoint: for a workdir, "latest", "best", a stored step, or a stage's name.
    image_tokens: the most tokens for an image.
  """
  mesh = mesh or make_mesh()
  folder = as_path(path)
  if (workdir := Workdir(folder)).exists():
    model = _from_workdir(workdir, mesh, checkpoint)
  elif checkpoint != "latest":
    raise UserError(f"{path} is not a workdir, so it has no {checkpoint} checkpoint.")
  else:
    model = read_folder(
      folder if folder.is_dir() else hub.download(os.fspath(path)), mesh, dtype=dtype
    )
  model = dataclasses.replace(model, trained_with=trained_with(path))
  model = model.with_decoder(dtype=compute_dtype(dtype, model.decoder.arch, mesh))
  return model.with_image_tokens(image_tokens)


def export(
  workdir: Model | PathLike,
  output: PathLike,
  *,
  dtype: str = "float32",
  checkpoint: Which = "latest",
) -> None:
  """Writes a model as a Hugging Face folder, with any LoRA adapters merged.

  Args:
    workdir: a training workdir, or a model such as `learner.model(state)`. With several hosts,
      all pass the model, and the primary host writes it.
    output: a new or empty folder.
    dtype: that of the stored weights. bfloat16 would round small updates away.
    checkpoint: for a workdir, "latest", "best", a stored step, or a stage's name.
  """
  folder = absolute(output)

  def check_empty() -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
      raise UserError(f"{output} already exists and is not an empty folder. Choose another output.")

  def write() -> None:
    make_folder(folder.parent)
    with replacing(folder) as scratch:
      write_folder(model, scratch, dtype)
      write_json(scratch / EXPORTED_FILE, model.trained_with)

  if not isinstance(workdir, Model):
    Workdir(workdir).read_config("train")
  elif checkpoint != "latest":
    raise UserError(f"A model has no {checkpoint} checkpoint. Pass the workdir of its run.")
  hosts.on_primary(check_empty)
  model = workdir if isinstance(workdir, Model) else load_model(workdir, checkpoint=checkpoint)
  model.check_not_donated()
  model = model.merged().gathered_on_primary()
  hosts.on_primary(write)


def architecture_of(config: ModelConfig) -> Architecture:
  """Returns the model's architecture, for which only its config.json is read."""
  if config.path is None:
    return read_architecture(scratch_config(config.scratch), "model.scratch")
  name, folder = os.fspath(config.path), as_path(config.path)
  if not folder.is_dir():
    if name in HF_CONFIGS:
      return read_architecture(HF_CONFIGS[name], name)
    folder = hub.download_config(name)
  elif (workdir := Workdir(folder)).exists():
    folder = workdir.base_model
  return read_architecture(read_json(folder / "config.json"), name)


def _from_workdir(workdir: Workdir, mesh: Mesh, which: Which) -> Model:
  config = workdir.read_config("train")["model"]
  checkpoints = Checkpoints(workdir.checkpoints)
  step, rank, frozen = checkpoints.find(which), config["lora_rank"], config["freeze_encoder"]
  model = read_base(workdir.base_model, mesh, weights=rank > 0 or frozen)
  arch = model.decoder.arch
  if rank:
    model = model.with_decoder(lora_scale=config["lora_alpha"] / rank)
    model = model.with_variables(lora=abstract_lora(arch, mesh, rank, encoder=not frozen))
  else:
    model = (model.with_frozen_encoder() if frozen else model).without_params()
  trained = model.trained_collection
  weights = checkpoints.load(step, {"weights": model.variables[trained]})["weights"]
  if not all(jnp.isfinite(x).all() for x in jax.tree.leaves(weights)):
    raise UserError(f"The checkpoint {workdir.checkpoints / str(step)} is damaged: it holds NaN.")
  return model.with_variables(**{trained: weights}).merged()


def weights_digest(path: PathLike, checkpoint: Which = "latest") -> str:
  """Returns text that changes whenever the model at `path` does. A hub's model gives its commit."""
  folder = as_path(path)
  if (workdir := Workdir(folder)).exists():
    workdir.read_config("train")
    checkpoints = Checkpoints(workdir.checkpoints)
    trained = checkpoints.weights_digest(checkpoints.find(checkpoint))
    return digest([trained, list_files(workdir.base_model).checksums])
  if not folder.is_dir():
    return f"commit {hub.download_config(os.fspath(path)).name}"
  files = (x for x in folder.iterdir() if any(map(x.match, ["*.safetensors", *hub.MODEL_FILES])))
  return digest({file.name: checksum(file) for file in files if file.is_file()})
