"""Finds a model by hub name, folder or workdir, and exports it."""

import contextlib
import dataclasses
import logging
import os
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax
from jax.sharding import Mesh

from rl4reason.devices.mesh import MeshConfig, is_finite, make_mesh
from rl4reason.models import hub, peft
from rl4reason.models.architecture import Architecture
from rl4reason.models.config import ModelConfig
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.hf.weights import write_params
from rl4reason.models.hub import HF_CONFIGS
from rl4reason.models.layers.quantised import Format
from rl4reason.models.model import Model, read_folder, write_folder
from rl4reason.models.placement import fitted_mesh
from rl4reason.models.precision import Dtype, compute_dtype
from rl4reason.models.scratch import scratch_config, scratch_model
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.models.weights import abstract_lora
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import (
  PathLike,
  absolute,
  as_path,
  filling,
  is_empty,
  make_folder,
  read_json,
  read_stored,
  remove,
  replacing,
  write_json,
)
from rl4reason.runtime.settings import digest
from rl4reason.workdirs.checkpoints import Checkpoints, Which
from rl4reason.workdirs.checksums import Listing, checksum, find_damage, list_files
from rl4reason.workdirs.trained_with import EXPORTED_FILE, trained_with
from rl4reason.workdirs.workdir import Workdir

ExportDtype = Literal["auto", "float32", "bfloat16", "float16"]

_CHECKSUMS = "checksums.json"

_log = logging.getLogger(__name__)


def load_model(
  path: PathLike,
  mesh: Mesh | None = None,
  *,
  dtype: Dtype = "auto",
  checkpoint: Which = "latest",
  image_tokens: int | None = None,
  quantise: Format | None = None,
) -> Model:
  """Loads a model, with any LoRA adapters merged unless their base is quantised.

  Args:
    path: a workdir, or a Hugging Face model or PEFT adapter, as a folder or by its hub name
      (perhaps with @COMMIT).
    mesh: the devices to shard it over; by default all.
    dtype: that of the matrix products. With 16 bits, weights that the files store in bfloat16 take
      that dtype; a learner makes its own float32 copy.
    checkpoint: for a workdir, "latest", "best", a stored step, or a stage's name.
    image_tokens: the most tokens for an image.
    quantise: stores the layers' matrices as "int8" or "nf4". A run that trained on a quantised
      base keeps that base.
  """
  if quantise not in (None, *typing.get_args(Format)):
    raise UserError(f"quantise must be int8, nf4 or None, not {quantise!r:.40}.")
  mesh = mesh or mesh_for(ModelConfig(path, dtype=dtype, quantise=quantise))
  folder = as_path(path)
  if (workdir := Workdir(folder)).exists():
    model = _from_workdir(workdir, mesh, checkpoint)
    model = model if model.is_quantised else model.merged().quantised(quantise)
  elif checkpoint != "latest":
    raise UserError(f"{path} is not a workdir, so it has no {checkpoint} checkpoint.")
  else:
    source = os.fspath(absolute(folder))
    if not folder.is_dir():
      folder = hub.download(name := os.fspath(path))
      source = f"{name.partition('@')[0]}@{folder.name}"
    if peft.is_adapter(folder):
      base = load_model(peft.base_of(folder), mesh, dtype="float32", quantise=quantise)
      model = peft.with_adapter(base, folder)
      model = model if quantise else model.merged()
    else:
      model = read_folder(folder, mesh, dtype=dtype, quantise=quantise)
      model = dataclasses.replace(model, source=source)
    model.check_finite(path)
  model = dataclasses.replace(model, trained_with=trained_with(path))
  model = model.with_decoder(dtype=compute_dtype(dtype, model.decoder.arch, mesh))
  return model.with_image_tokens(image_tokens)


def export(
  workdir: Model | PathLike,
  output: PathLike,
  *,
  dtype: ExportDtype = "auto",
  checkpoint: Which = "latest",
  adapter: bool = False,
) -> None:
  """Writes a model as a Hugging Face folder, with any LoRA adapters merged, or those alone.

  Args:
    workdir: a training workdir, or a model such as `learner.model(state)`. With several hosts,
      all pass the model, and the primary host writes it.
    output: a new or empty folder.
    dtype: that of the stored weights. "auto" is the one in which the base came, since servers load
      it in that; for adapters it is float32. The weights are rounded as the trainer rounds them,
      which keeps small updates. "float32" gives the master weights, which a loader's own rounding
      to 16 bits would return to where training began.
    checkpoint: for a workdir, "latest", "best", a stored step, or a stage's name.
    adapter: writes only the LoRA adapters, as a folder that PEFT loads. A base that is neither on
      the hub nor in a folder of its own is written inside it, as base_model.
  """
  folder = absolute(output)
  if dtype not in typing.get_args(ExportDtype):
    raise UserError(f"dtype must be auto, float32, bfloat16 or float16, not {dtype!r:.40}.")

  def check_empty() -> None:
    if folder.exists() and (not folder.is_dir() or not is_empty(folder)):
      raise UserError(f"{output} already exists and is not an empty folder. Choose another output.")

  def write() -> None:
    make_folder(folder.parent)
    with filling(folder) as scratch:
      if not adapter:
        write_folder(model, scratch, stored_as, seed=seed)
      else:
        base = model.source or os.fspath(folder / peft.BASE_FOLDER)
        peft.write_adapter(model, scratch, base, stored_as)
      if adapter and not model.source:
        bare = {name: x for name, x in model.variables.items() if name != "lora"}
        write_folder(dataclasses.replace(model, variables=bare), scratch / peft.BASE_FOLDER)
      write_json(scratch / EXPORTED_FILE, model.trained_with)

  if not isinstance(workdir, Model):
    Workdir(workdir).read_config("train")
  elif checkpoint != "latest":
    raise UserError(f"A model has no {checkpoint} checkpoint. Pass the workdir of its run.")
  hosts.on_primary(check_empty)
  model = (
    workdir
    if isinstance(workdir, Model)
    else _from_workdir(Workdir(workdir), make_mesh(), checkpoint)
  )
  model.check_not_donated()
  model.check_finite("The model")
  stored_as: str = dtype
  if dtype == "auto":
    stored_as = "float32" if adapter else hosts.on_primary(lambda: _base_dtype(model, workdir))
  seed = None if adapter or _rounds_as_trained(model, workdir, stored_as) else model.version
  if adapter and "lora" not in model.variables:
    raise UserError("This model was trained without LoRA, so it has no adapter. Export it whole.")
  if adapter and not isinstance(workdir, Model):
    model = dataclasses.replace(model, source=_unchanged_source(Workdir(workdir)))
  if adapter and model.source:  # Only the adapters need to be gathered.
    model = dataclasses.replace(model, variables={"lora": model.variables["lora"]})
  model = (model if adapter else model.merged()).gathered_on_primary()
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
    workdir.read_config("train")  # It refuses any other kind.
    folder = workdir.base_model
  if peft.is_adapter(folder):
    return architecture_of(ModelConfig(peft.base_of(folder)))
  return read_architecture(read_json(folder / "config.json"), name)


def mesh_for(
  model: ModelConfig,
  config: MeshConfig | None = None,
  devices: Sequence[Any] | None = None,
  *,
  splits_experts: bool = True,
) -> Mesh:
  """Returns the mesh of `config`, or by default one that suits the model; see `fitted_mesh`."""
  devices = devices or jax.devices()
  if config not in (None, MeshConfig()) or len(devices) == 1:
    return make_mesh(config, devices)
  return fitted_mesh(architecture_of(model), model, devices, splits_experts=splits_experts)


def tokenizer_of(config: ModelConfig) -> Tokenizer:
  """Returns the model's tokenizer and image processor, without fetching or reading its weights."""
  mesh = make_mesh()
  if config.path is None:
    return scratch_model(config.scratch, mesh, jax.random.key(0)).tokenizer
  folder = as_path(config.path)
  if (workdir := Workdir(folder)).exists():
    folder = workdir.base_model
  elif not folder.is_dir():
    folder = hub.download(os.fspath(config.path), weights=False)
  if peft.is_adapter(folder):
    return peft.tokenizer_beside(folder, tokenizer_of(ModelConfig(peft.base_of(folder))))
  return read_folder(folder, mesh, weights=False).tokenizer


def _from_workdir(workdir: Workdir, mesh: Mesh, which: Which) -> Model:
  """Returns a run's model at a checkpoint, with any LoRA adapters still apart."""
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
  if not is_finite(weights):
    raise UserError(f"The checkpoint {workdir.checkpoints / str(step)} is damaged: it holds NaN.")
  model = dataclasses.replace(model, trained_with=trained_with(workdir.path))
  return model.with_variables(**{trained: weights})


def _rounds_as_trained(model: Model, source: Model | PathLike, dtype: str) -> bool:
  """Returns whether an export takes the trainer's rounding, or else `round_at_random`.

  The trainer's suits a run that computed in that dtype, since the rounded weights are then the ones
  that were evaluated. It also suits bfloat16, unless it has rounded the base once already.
  """
  if dtype == "float32" or (dtype == "bfloat16" and not model.base_is_export):
    return True
  if isinstance(source, Model):
    return model.decoder.dtype == dtype
  asked = Workdir(source).read_config("train")["model"]["dtype"]
  return compute_dtype(asked, model.decoder.arch, model.mesh) == dtype


def _base_dtype(model: Model, source: Model | PathLike) -> str:
  """Returns the dtype in which a model's base came. `source` is the model, or its workdir.

  A workdir need not have stored that. The config.json of the model that it started from then tells.
  """
  if model.base_dtype:
    return model.base_dtype
  path = None if isinstance(source, Model) else source
  with contextlib.suppress(UserError):
    while path is not None and Workdir(path).exists():
      if (path := Workdir(path).read_config("train")["model"]["path"]) is None:
        return "float32"  # It was trained from scratch.
    if path is not None:
      folder = as_path(path) if as_path(path).is_dir() else hub.download_config(os.fspath(path))
      config = read_json(folder / "config.json")
      found = config.get("dtype") or config.get("torch_dtype")
      return found if found in ("bfloat16", "float16") else "float32"
  _log.warning("The base's dtype is not known, and is taken to be the usual bfloat16.")
  return "bfloat16"


def _unchanged_source(workdir: Workdir) -> str | None:
  """Returns the `Model.source` of a run's base, if that can still be had from where it came."""
  stored = workdir.read_config("train")
  path, started_from = stored["model"]["path"], stored.get("inputs", {}).get("weights")
  if path is None or started_from is None:
    return None
  if started_from.startswith("commit ") and " on " not in started_from:  # Not an adapter's.
    return f"{path.partition('@')[0]}@{started_from.removeprefix('commit ')}"
  folder = as_path(path)
  is_plain = (folder / "config.json").exists() and not Workdir(folder).exists()
  return os.fspath(absolute(folder)) if is_plain and weights_digest(path) == started_from else None


def weights_digest(path: PathLike, checkpoint: Which = "latest") -> str:
  """Returns text that changes whenever the model at `path` does. A hub's model gives its commit."""
  folder = as_path(path)
  if (workdir := Workdir(folder)).exists():
    workdir.read_config("train")
    checkpoints = Checkpoints(workdir.checkpoints)
    trained = checkpoints.weights_digest(checkpoints.find(checkpoint))
    return digest([trained, list_files(workdir.base_model).checksums])
  if not folder.is_dir():
    folder = hub.download_config(os.fspath(path))
    base = f" on {weights_digest(peft.base_of(folder))}" if peft.is_adapter(folder) else ""
    return f"commit {folder.name}{base}"
  files = (x for x in folder.iterdir() if any(map(x.match, ["*.safetensors", *hub.MODEL_FILES])))
  own = {file.name: checksum(file) for file in files if file.is_file()}
  if peft.is_adapter(folder):
    return digest([own, read_json(folder / peft.CONFIG_FILE), weights_digest(peft.base_of(folder))])
  return digest(own)


def write_base(model: Model, folder: Path, *, weights: bool) -> None:
  """Writes the folder atomically, with the checksums of its files and the base's own dtype."""
  remove(folder)
  with replacing(folder) as scratch:
    write_folder(model, scratch, weights=False)
    if weights:  # They are not merged, so that a quantised base stays so.
      params = model.variables["params"] | model.variables.get("frozen", {})
      write_params(scratch, model.decoder.arch, params, "float32")
    origin = {"dtype": model.base_dtype, "is_export": model.base_is_export}
    write_json(scratch / _CHECKSUMS, list_files(scratch)._asdict() | origin)


def read_base(folder: Path, mesh: Mesh, *, weights: bool) -> Model:
  """Reads the folder, after checking it against its checksums if it has any."""
  stored = read_stored(folder / _CHECKSUMS) if (folder / _CHECKSUMS).exists() else {}
  if stored and (damage := find_damage(folder, Listing(stored["sizes"], stored["checksums"]))):
    raise UserError(f"{folder} is damaged: {damage}. Restore it from a copy.")
  model = read_folder(folder, mesh, weights=weights)
  return dataclasses.replace(
    model, base_dtype=stored.get("dtype"), base_is_export=bool(stored.get("is_export"))
  )
