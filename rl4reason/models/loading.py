"""Finds a model by hub name, folder or workdir, and exports it."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import huggingface_hub
import jax
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import validate_repo_id
from jax.sharding import Mesh

from rl4reason.models.architecture import Architecture
from rl4reason.models.hf_config import read_architecture
from rl4reason.models.hf_weights import INDEX_FILE
from rl4reason.models.model import Model, read_folder, write_folder
from rl4reason.models.published import HF_CONFIGS
from rl4reason.models.scratch import ScratchConfig, scratch_config
from rl4reason.models.weights import abstract_lora
from rl4reason.runtime.checkpoints import Checkpoints, Which
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, absolute, as_path, make_folder, read_json, replacing
from rl4reason.runtime.mesh import make_mesh
from rl4reason.runtime.settings import Count, Natural, Positive
from rl4reason.runtime.workdir import Workdir

Dtype = Literal["auto", "float32", "bfloat16"]

_HUB_FILES = [
  *("config.json", "generation_config.json", INDEX_FILE, "model*.safetensors"),
  *("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
  *("chat_template.*", "*processor_config.json"),
]


@dataclasses.dataclass(slots=True)
class ModelConfig:
  path: PathLike | None = None  # A hub name, a folder or a workdir. None starts from `scratch`.
  checkpoint: Which = "latest"  # Which one to start from, if `path` is a workdir.
  dtype: Dtype = "auto"  # Of computation. The trained weights are always float32.
  remat: bool = False  # Recompute each layer in the backward pass, to save memory.
  lora_rank: Natural = 0  # 0 trains all weights.
  lora_alpha: Positive = 16.0
  freeze_encoder: bool = False  # Of images, with its connector.
  image_tokens: Count | None = None  # The most for an image. None leaves the model's own limit.
  scratch: ScratchConfig = dataclasses.field(default_factory=ScratchConfig)

  @property
  def keeps_base(self) -> bool:
    """Whether some weights are not trained, and so are in no checkpoint."""
    return self.lora_rank > 0 or self.freeze_encoder


def compute_dtype(dtype: Dtype) -> str:
  """ "auto" is float32 on a CPU, where bfloat16 is slower, and bfloat16 on accelerators."""
  if dtype == "auto":
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"
  return dtype


def load_model(
  path: PathLike,
  mesh: Mesh | None = None,
  *,
  dtype: Dtype = "auto",
  checkpoint: Which = "latest",
  image_tokens: int | None = None,
) -> Model:
  """The model of a hub name, a Hugging Face folder, or a workdir's checkpoint (LoRA merged)."""
  mesh = mesh or make_mesh()
  folder = as_path(path)
  if (workdir := Workdir(folder)).exists():
    model = _from_workdir(workdir, mesh, checkpoint)
  elif checkpoint != "latest":
    raise UserError(f"{path} is not a workdir, so it has no {checkpoint} checkpoint.")
  else:
    model = read_folder(folder if folder.is_dir() else _download(os.fspath(path)), mesh)
  return model.with_decoder(dtype=compute_dtype(dtype)).with_image_tokens(image_tokens)


def export(
  workdir: PathLike, output: PathLike, *, dtype: str = "float32", checkpoint: Which = "latest"
) -> None:
  """Writes a run's model as a Hugging Face folder. bfloat16 would round small updates away."""
  Workdir(workdir).read_config("train")
  folder = absolute(output)
  if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
    raise UserError(f"{output} already exists and is not an empty folder. Choose another output.")
  model = load_model(workdir, checkpoint=checkpoint)
  make_folder(folder.parent)
  with replacing(folder) as scratch:
    write_folder(model, scratch, dtype)


def architecture_of(config: ModelConfig) -> Architecture:
  """From the model's config.json alone."""
  if config.path is None:
    return read_architecture(scratch_config(config.scratch), "model.scratch")
  name, folder = os.fspath(config.path), as_path(config.path)
  if not folder.is_dir():
    if name in HF_CONFIGS:
      return read_architecture(HF_CONFIGS[name], name)
    folder = _download(name, ["config.json"])
  elif (workdir := Workdir(folder)).exists():
    folder = workdir.base_model
  return read_architecture(read_json(folder / "config.json"), name)


def _from_workdir(workdir: Workdir, mesh: Mesh, which: Which) -> Model:
  config = workdir.read_config("train")["model"]
  checkpoints = Checkpoints(workdir.checkpoints)
  step, rank, frozen = checkpoints.find(which), config["lora_rank"], config["freeze_encoder"]
  model = read_folder(workdir.base_model, mesh, weights=rank > 0 or frozen)
  arch = model.decoder.arch
  if rank:
    model = model.with_decoder(lora_scale=config["lora_alpha"] / rank)
    model = model.with_variables(lora=abstract_lora(arch, mesh, rank, encoder=not frozen))
  else:
    model = (model.with_frozen_encoder() if frozen else model).without_params()
  trained = model.trained_collection
  weights = checkpoints.load(step, {"weights": model.variables[trained]})["weights"]
  return model.with_variables(**{trained: weights}).merged()


def _download(name: str, files: Sequence[str] = _HUB_FILES) -> Path:
  try:
    validate_repo_id(name)
  except ValueError:
    raise UserError(f"There is no model folder {name}, and that is no hub name either.") from None
  try:
    # The config comes first, so that an unsupported model is refused before gigabytes arrive.
    config_file = Path(huggingface_hub.hf_hub_download(name, "config.json"))
    read_architecture(read_json(config_file), name)
    commit = config_file.parent.name  # The rest must match it, even if the branch has moved on.
    return Path(huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=[*files]))
  except UserError:
    raise
  except Exception as error:  # Which errors the hub raises depends on its HTTP library.
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, LocalEntryNotFoundError):
      raise UserError(
        f"{name} is not in the cache, and the Hugging Face Hub cannot be reached. Connect (without "
        f"HF_HUB_OFFLINE), or run `hf download {name} --local-dir DIR` elsewhere and give a copy "
        "of DIR as the model's path. The config grpo_tiny needs no download."
      ) from error
    raise UserError(
      f"There is no folder {name}, and it could not be fetched from the Hugging Face Hub "
      f"({cause}). Check the name and the connection, log in with `hf auth login` if the model "
      "is gated, or give the path of a local copy."
    ) from error
