"""LoRA adapters in the folder format of Hugging Face's PEFT."""

import math
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from rl4reason.models.architecture import Architecture
from rl4reason.models.hf_names import as_published, their_name
from rl4reason.models.model import Model
from rl4reason.models.weights import abstract_lora
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import as_path, local, read_json, write_json

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_FOLDER = "base_model"  # Holds the base, if it can be found nowhere else.

_PREFIX = "base_model.model."
# Each of these changes the forward pass, or the weights that the adapter was trained beside.
_UNSUPPORTED = (
  *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias"),
  *("layer_replication", "fan_in_fan_out", "trainable_token_indices", "alora_invocation_tokens"),
)
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq")


def is_adapter(folder: Path) -> bool:
  """Returns whether `folder` holds an adapter, and no whole model."""
  return (folder / CONFIG_FILE).exists() and not (folder / "config.json").exists()


def base_of(folder: Path) -> str:
  """Returns the path or the hub name of the model that an adapter was trained on."""
  if (folder / BASE_FOLDER / "config.json").exists():
    return os.fspath(folder / BASE_FOLDER)
  config = read_json(folder / CONFIG_FILE)
  base = config.get("base_model_name_or_path")
  if not base or not isinstance(base, str) or is_adapter(as_path(base)):
    raise UserError(f"Set base_model_name_or_path in {folder / CONFIG_FILE} to its base model.")
  revision = config.get("revision")
  return f"{base}@{revision}" if revision and not as_path(base).is_dir() else base


def write_adapter(model: Model, folder: Path, base: str, dtype: str) -> None:
  """Writes a model's adapters in `dtype`. `base` is a folder, or a hub name with any @COMMIT."""
  arch, tensors = model.decoder.arch, {}
  for path, stack in flatten_dict(model.variables["lora"]).items():
    for layer, matrix in enumerate(np.asarray(stack).astype(dtype)):
      tensors[_in_memory(arch, _tensor_name(arch, path, layer))] = matrix
  modules = sorted({name.rpartition(".lora_")[0] for name in tensors})
  rank = model.variables["lora"]["layers"]["q"]["a"].shape[1]
  name, _, revision = (base, "", "") if os.path.isabs(base) else base.partition("@")
  config = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "base_model_name_or_path": name,
    "revision": revision or None,
    "r": rank,
    "lora_alpha": rank * model.decoder.lora_scale,
    # An image encoder has modules of the same names, which may have no adapters.
    "target_modules": modules if arch.vision else sorted({x.rpartition(".")[2] for x in modules}),
    "inference_mode": True,
  }
  folder.mkdir(parents=True, exist_ok=True)
  write_json(folder / CONFIG_FILE, config)
  named = {_PREFIX + name: x for name, x in tensors.items()}
  safetensors.numpy.save_file(named, folder / WEIGHTS_FILE, {"format": "pt"})


def with_adapter(model: Model, folder: Path) -> Model:
  """Returns `model` with a folder's adapters. A module that the folder leaves out gets zeros."""
  config, arch = read_json(folder / CONFIG_FILE), model.decoder.arch
  _check_supported(config, folder)
  rank, tensors, adapters = config["r"], _read_tensors(folder), {}
  for path, like in flatten_dict(abstract_lora(arch, model.mesh, rank)).items():
    stack = np.zeros(like.shape, np.float32)
    for layer in range(len(stack)):
      if (matrix := tensors.pop(name := _tensor_name(arch, path, layer), None)) is None:
        continue
      if matrix.shape != stack.shape[1:]:
        raise UserError(
          f"{folder}: {name} has shape {matrix.shape}, but its base needs {stack.shape[1:]}."
        )
      stack[layer] = matrix
    adapters[path] = jax.make_array_from_callback(like.shape, like.sharding, stack.__getitem__)
  if tensors:
    raise UserError(
      f"{folder} adapts more than the layers' linear maps: {abridge(sorted(tensors))}."
    )
  scale = config.get("lora_alpha", 8) / (math.sqrt(rank) if config.get("use_rslora") else rank)
  return model.with_decoder(lora_scale=scale).with_variables(lora=unflatten_dict(adapters))


def _check_supported(config: dict[str, Any], folder: Path) -> None:
  used = [name for name in _UNSUPPORTED if config.get(name)]
  used += (
    ["init_lora_weights"] if _CHANGES_THE_BASE.match(str(config.get("init_lora_weights"))) else []
  )
  if config.get("peft_type") != "LORA" or not isinstance(config.get("r"), int) or used:
    raise UserError(
      f"{folder} is not a plain LoRA adapter: see {abridge(used or ['peft_type', 'r'])} in its "
      f"{CONFIG_FILE}. Merge it with PEFT's merge_and_unload, and give that model."
    )


def _read_tensors(folder: Path) -> dict[str, np.ndarray]:
  try:
    with local(folder / WEIGHTS_FILE) as path, safetensors.safe_open(path, "numpy") as file:
      names = file.keys()
      return {as_published(x.removeprefix(_PREFIX)): file.get_tensor(x) for x in names}
  except (OSError, safetensors.SafetensorError) as error:
    raise UserError(f"Cannot read {folder / WEIGHTS_FILE} ({error}).") from None


def _tensor_name(arch: Architecture, path: tuple[str, ...], layer: int) -> str:
  return f"{their_name(arch, path[:-1], layer)}.lora_{path[-1].upper()}.weight"


def _in_memory(arch: Architecture, name: str) -> str:
  """Returns a weight's name as PEFT knows it, which for Qwen2.5-VL differs from its file's."""
  if not arch.vision or arch.vision.family != "qwen2_5_vl":
    return name
  return (
    f"model.{name}"
    if name.startswith("visual.")
    else name.replace("model.", "model.language_model.", 1)
  )
