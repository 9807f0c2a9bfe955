"""LoRA adapters in the folder format of Hugging Face's PEFT."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax.traverse_util import flatten_dict, unflatten_dict

from rl4reason.models.architecture import Architecture
from rl4reason.models.hf.names import as_published, in_memory, their_name
from rl4reason.models.hf.weights import save_tensors
from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer, read_tokenizer, write_tokenizer
from rl4reason.models.weights import abstract_lora
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import as_path, local, read_json, write_json

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_FOLDER = "base_model"  # Holds the base, if it can be found nowhere else.

_PREFIX = "base_model.model."
# The options that we implement, or that do not change what a trained adapter computes. Any other
# must be off, since PEFT keeps adding ones that change the forward pass or the base's weights.
_UNDERSTOOD = {
  *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "runtime_config"),
  *("base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout", "use_rslora"),
  *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
  *("megatron_core", "qalora_group_size", "eva_config"),
}
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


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


def tokenizer_beside(folder: Path, base: Tokenizer) -> Tokenizer:
  """Returns the tokenizer and chat template that were saved with an adapter, or else its base's."""
  with local(folder) as copy:
    if (copy / "tokenizer.json").exists():
      own = read_tokenizer(copy, {"eos_token_id": list(base.stop_ids)})
      own.hf.chat_template = own.hf.chat_template or base.hf.chat_template
      return dataclasses.replace(own, processor=base.processor)
    if (template := copy / "chat_template.jinja").exists():
      base.hf.chat_template = template.read_text(encoding="utf-8")
  return base


def write_adapter(model: Model, folder: Path, base: str, dtype: str) -> None:
  """Writes a model's adapters in `dtype`. `base` is a folder, or a hub name with any @COMMIT."""
  arch, tensors = model.decoder.arch, {}
  for path, stack in flatten_dict(model.variables["lora"]).items():
    for layer, matrix in enumerate(np.asarray(stack).astype(dtype)):
      tensors[in_memory(arch, _tensor_name(arch, path, layer))] = matrix
  modules = sorted({name.rpartition(".lora_")[0] for name in tensors})
  rank = jax.tree.leaves(model.variables["lora"])[0].shape[1]  # Of an "a".
  last_names = sorted({x.rpartition(".")[2] for x in modules})
  name, _, revision = (base, "", "") if os.path.isabs(base) else base.partition("@")
  config = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "base_model_name_or_path": name,
    "revision": revision or None,
    "r": rank,
    "lora_alpha": rank * model.decoder.lora_scale,
    # An image encoder and experts have modules of the same names, which may have no adapters.
    "target_modules": modules if arch.vision or arch.experts else last_names,
    "inference_mode": True,
  }
  folder.mkdir(parents=True, exist_ok=True)
  write_json(folder / CONFIG_FILE, config)
  write_tokenizer(model.tokenizer, folder)
  named = {_PREFIX + name: x for name, x in tensors.items()}
  save_tensors(named, folder / WEIGHTS_FILE)


def with_adapter(model: Model, folder: Path) -> Model:
  """Returns `model` with a folder's adapters. A module that the folder leaves out gets zeros."""
  config, arch = read_json(folder / CONFIG_FILE), model.decoder.arch
  _check_supported(config, folder)
  rank, tensors, adapters = config["r"], _read_tensors(folder, arch), {}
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
  model = dataclasses.replace(model, tokenizer=tokenizer_beside(folder, model.tokenizer))
  return model.with_decoder(lora_scale=scale).with_variables(lora=unflatten_dict(adapters))


def _check_supported(config: dict[str, Any], folder: Path) -> None:
  others = {name: x for name, x in config.items() if x and name not in _UNDERSTOOD}
  used = [name for name, x in others.items() if x not in _PLAIN_VALUES.get(name, ())]
  if config.get("peft_type") != "LORA" or not isinstance(config.get("r"), int) or used:
    raise UserError(
      f"{folder} is not a plain LoRA adapter: see {abridge(used or ['peft_type', 'r'])} in its "
      f"{CONFIG_FILE}. Merge it with PEFT's merge_and_unload, and give that model."
    )


def _read_tensors(folder: Path, arch: Architecture) -> dict[str, np.ndarray]:
  try:
    with local(folder / WEIGHTS_FILE) as path, safetensors.safe_open(path, "numpy") as file:
      names = file.keys()
      return {as_published(arch, x.removeprefix(_PREFIX)): file.get_tensor(x) for x in names}
  except (OSError, safetensors.SafetensorError) as error:
    raise UserError(f"Cannot read {folder / WEIGHTS_FILE} ({error}).") from None


def _tensor_name(arch: Architecture, path: tuple[str, ...], layer: int) -> str:
  return f"{their_name(arch, path[:-1], layer)}.lora_{path[-1].upper()}.weight"
