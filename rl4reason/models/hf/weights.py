"""Reads and writes weights as safetensors files, with one strict mapping of names for both."""

import collections
import contextlib
import functools
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from rl4reason.devices.mesh import Tree
from rl4reason.models.architecture import Architecture
from rl4reason.models.precision import round_at_random, round_weight
from rl4reason.models.weights import abstract_params
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import read_json, write_json

HEAD = "lm_head.weight"

_DECODER = {"embedding": "embed_tokens.weight", "final_norm": "norm", "layers": "layers"}
_DECODER_LAYER = {
  "attention_norm": "input_layernorm",
  "q": "self_attn.q_proj",
  "k": "self_attn.k_proj",
  "v": "self_attn.v_proj",
  "q_norm": "self_attn.q_norm",
  "k_norm": "self_attn.k_norm",
  "out": "self_attn.o_proj",
  "mlp_norm": "post_attention_layernorm",
  "gate": "mlp.gate_proj",
  "up": "mlp.up_proj",
  "down": "mlp.down_proj",
}
_ENCODER = {
  "idefics3": {
    "patch_weight": "model.vision_model.embeddings.patch_embedding.weight",
    "patch_bias": "model.vision_model.embeddings.patch_embedding.bias",
    "positions": "model.vision_model.embeddings.position_embedding.weight",
    "layers": "model.vision_model.encoder.layers",
    "final_norm": "model.vision_model.post_layernorm",
    "connector": "model.connector.modality_projection.proj",
  },
  "qwen2_5_vl": {
    "patch_weight": "visual.patch_embed.proj.weight",
    "layers": "visual.blocks",
    "final_norm": "visual.merger.ln_q",
    "merger": "visual.merger.mlp.0",
    "connector": "visual.merger.mlp.2",
  },
}
_ENCODER_LAYER = {
  "idefics3": _DECODER_LAYER
  | {"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2", "out": "self_attn.out_proj"}
  | {"up": "mlp.fc1", "down": "mlp.fc2"},
  "qwen2_5_vl": _DECODER_LAYER
  | {"attention_norm": "norm1", "mlp_norm": "norm2", "qkv": "attn.qkv", "out": "attn.proj"},
}

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_FILE_BYTES = 4 * 2**30

_FLOATS = ("F64", "F32", "F16", "BF16")


def their_name(arch: Architecture, path: tuple[str, ...], layer: int | None = None) -> str:
  """Returns the Hugging Face name of the parameter at `path`, or of one `layer` of a stack."""
  if path == ("head",):
    return HEAD
  family = arch.vision.family if arch.vision else ""
  if path[0] == "vision":
    path, prefix, layer_names = path[1:], _ENCODER[family][path[1]], _ENCODER_LAYER[family]
  else:
    outer = "model.text_model" if family == "idefics3" else "model"
    prefix, layer_names = f"{outer}.{_DECODER[path[0]]}", _DECODER_LAYER
  rest = path[1:] if layer is None else (str(layer), layer_names[path[1]], *path[2:])
  return ".".join([prefix, *rest])


def as_published(name: str) -> str:
  """Returns a tensor's name as it is in the published checkpoints.

  Some versions of transformers save Qwen2.5-VL under the different names that it has in memory.
  """
  return re.sub(r"^model\.(?=visual\.)|(?<=^model\.)language_model\.", "", name)


def read_params(folder: Path, arch: Architecture, mesh: Mesh, dtype: str = "float32") -> Tree:
  """Reads the weights of a Hugging Face folder, loading each device's shard separately.

  They are float32, unless `dtype` is bfloat16 and the files store them all in that.
  """
  abstract = flatten_dict(abstract_params(arch, mesh))
  with contextlib.ExitStack() as open_files:
    tensors = _open_tensors(folder, open_files)
    shapes = {name: shape for name, _, _, shape in _tensor_entries(arch, abstract)}
    _check_tensors(folder, tensors, shapes, their_name(arch, ("embedding",)))
    dtype = dtype if all(tensors[name].get_dtype() == "BF16" for name in shapes) else "float32"

    def shard(path: tuple[str, ...], index: tuple[slice, ...]) -> np.ndarray:
      if "layers" not in path:
        return np.asarray(tensors[their_name(arch, path)][index], dtype)
      count = len(abstract[path])
      layers = [tensors[their_name(arch, path, i)][index[1:]] for i in range(count)]
      return np.stack(layers, dtype=dtype)

    return unflatten_dict(
      {
        path: jax.make_array_from_callback(x.shape, x.sharding, functools.partial(shard, path))
        for path, x in abstract.items()
      }
    )


def write_params(
  folder: Path,
  arch: Architecture,
  params: Tree,
  dtype: str,
  max_file_bytes: int = MAX_FILE_BYTES,
  seed: str | None = None,
) -> None:
  """Writes one safetensors file, or several with an index. The host holds one file at a time.

  Weights are rounded to `dtype` as the trainer rounds them, or with a `seed` at random. Both keep
  small updates.
  """
  flat = flatten_dict(params)
  files: list[dict[str, tuple[tuple[str, ...], Any]]] = [{}]
  used = total = 0
  for name, path, index, shape in _tensor_entries(arch, flat):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if used and used + size > max_file_bytes:
      files.append({})
      used = 0
    files[-1][name] = path, index
    used, total = used + size, total + size

  weight_map: dict[str, str] = {}
  for number, entries in enumerate(files, 1):
    file = SINGLE_FILE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
    arrays = {name: _rounded(flat[p][i], dtype, name, seed) for name, (p, i) in entries.items()}
    save_tensors(arrays, folder / file)
    weight_map |= dict.fromkeys(entries, file)
  if len(files) > 1:
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def save_tensors(arrays: dict[str, np.ndarray], path: Path) -> None:
  """Writes a safetensors file that whoever may read the folder's other files can read too."""
  path.touch()
  mode = path.stat().st_mode  # As the umask has it. safetensors makes its files private.
  safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
  with contextlib.suppress(OSError):  # Some mounts have no modes.
    path.chmod(mode)


def stored_dtype(folder: Path) -> str:
  """Returns the dtype in which a Hugging Face folder stores most of its weights."""
  with contextlib.ExitStack() as open_files:
    sizes = collections.Counter[str]()
    for tensor in _open_tensors(folder, open_files).values():
      sizes[tensor.get_dtype()] += math.prod(tensor.get_shape())
  return {"BF16": "bfloat16", "F16": "float16"}.get(sizes.most_common(1)[0][0], "float32")


def _rounded(weight: Any, dtype: str, name: str, seed: str | None) -> np.ndarray:
  if dtype != "float32" and seed is not None:
    weight = round_at_random(weight, dtype, jax.random.key(zlib.crc32(f"{seed} {name}".encode())))
  elif dtype != "float32":
    weight = round_weight(jax.numpy.asarray(weight), dtype)
  return np.ascontiguousarray(weight, dtype)  # safetensors ignores a view's strides.


def _tensor_entries(
  arch: Architecture, flat: Tree
) -> Iterator[tuple[str, tuple[str, ...], Any, tuple[int, ...]]]:
  """Yields each Hugging Face tensor's name, our path, its index into our array, and its shape."""
  for path, x in flat.items():
    if "layers" in path:
      yield from ((their_name(arch, path, i), path, i, x.shape[1:]) for i in range(x.shape[0]))
    else:
      yield their_name(arch, path), path, ..., x.shape


def _open_tensors(folder: Path, open_files: contextlib.ExitStack) -> dict[str, Any]:
  """Returns a lazy view of every tensor in the folder, by name."""
  if (folder / SINGLE_FILE).exists():
    files = [SINGLE_FILE]
  elif (folder / INDEX_FILE).exists():
    files = sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values()))
  else:
    raise UserError(
      f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights are read."
    )
  tensors = {}
  for file in files:
    try:
      handle = open_files.enter_context(safetensors.safe_open(folder / file, framework="numpy"))
    except (OSError, safetensors.SafetensorError) as error:
      raise UserError(f"Cannot read {folder / file} ({error}). Fetch it again.") from None
    for name in handle.keys():  # noqa: SIM118 (the handle is no mapping)
      if as_published(name) in tensors:
        raise UserError(f"{folder} holds the weight {name} in two files.")
      tensors[as_published(name)] = handle.get_slice(name)
  return tensors


def _check_tensors(
  folder: Path, tensors: dict[str, Any], shapes: dict[str, tuple[int, ...]], embedding: str
) -> None:
  """Raises a `UserError` if a tensor is missing, unused, quantised or of the wrong shape."""
  # Old Llama files carry the rotary frequencies, which follow from the config.
  unused = {name for name in tensors.keys() - shapes if not name.endswith("rotary_emb.inv_freq")}
  if missing := shapes.keys() - tensors:
    also = f" It has unused ones: {abridge(sorted(unused))}." if unused else ""
    raise UserError(f"{folder} is missing weights: {abridge(sorted(missing))}.{also}")
  # Some tied models store the head as well; it is ignored only if it equals the embedding.
  if HEAD in unused and np.array_equal(tensors[HEAD][:], tensors[embedding][:]):
    unused.remove(HEAD)
  if unused:
    raise UserError(f"{folder} has weights unused by its config.json: {abridge(sorted(unused))}.")
  for name, shape in shapes.items():
    found, dtype = tuple(tensors[name].get_shape()), tensors[name].get_dtype()
    if found != shape:
      raise UserError(f"{folder}: {name} has shape {found}, but config.json implies {shape}.")
    if dtype not in _FLOATS:
      raise UserError(f"{folder}: {name} is {dtype}. Quantised weights are not supported.")
