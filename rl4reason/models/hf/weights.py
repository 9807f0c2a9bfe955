"""Reads and writes weights as safetensors files, with one strict mapping of names for both."""

import collections
import contextlib
import functools
import math
import re
import zlib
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
from rl4reason.models.hf.expert_files import as_files_have_them, as_stacks
from rl4reason.models.hf.names import HEAD, as_published, tensor_entries, their_name
from rl4reason.models.layers.quantised import Format
from rl4reason.models.precision import dtype_as, round_at_random, round_weight
from rl4reason.models.weights import abstract_params, quantised_stack
from rl4reason.runtime.errors import UserError, abridge
from rl4reason.runtime.files import read_json, write_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_FILE_BYTES = 4 * 2**30

_FLOATS = ("F64", "F32", "F16", "BF16")
_CODES: dict[str, Format] = {"I8": "int8", "U8": "nf4"}
# Rotary frequencies follow from the config, and Qwen3.5's draft layer serves only other samplers.
_SKIPPED = re.compile(r"mtp\..*|.*rotary_emb\.inv_freq")


def read_params(
  folder: Path, arch: Architecture, mesh: Mesh, dtype: str = "float32", to: Format | None = None
) -> Tree:
  """Reads the weights of a Hugging Face folder, loading each device's shard separately.

  Args:
    folder: holds the safetensors files.
    arch: the architecture that they must fit.
    mesh: the devices.
    dtype: that of the arrays that the files store in bfloat16. All else is float32.
    to: quantises the layers' matrices, one at a time as they are read.
  """
  with contextlib.ExitStack() as open_files:
    tensors = {as_published(arch, k): x for k, x in _open_tensors(folder, open_files).items()}
    tensors = as_stacks(arch, tensors)
    # A workdir stores a quantised base as it is.
    stored = next((_CODES[x.get_dtype()] for k, x in tensors.items() if k.endswith(".codes")), None)
    abstract = flatten_dict(abstract_params(arch, mesh, stored))
    names, shapes = collections.defaultdict(list), {}
    for name, path, index in tensor_entries(arch, abstract):
      names[path].append(name)
      shapes[name] = abstract[path].shape[index is not ... :]
    _check_tensors(folder, tensors, shapes, their_name(arch, ("embedding",)))

    def shard(path: tuple[str, ...], index: tuple[slice, ...]) -> np.ndarray:
      own = [tensors[name] for name in names[path]]
      as_dtype = dtype if own[0].get_dtype() == "BF16" else abstract[path].dtype
      if "layers" not in path:
        return np.asarray(own[0][index], as_dtype)
      return np.stack([x[index[1:]] for x in own], dtype=as_dtype)

    params, wanted = {}, flatten_dict(abstract_params(arch, mesh, to or stored))
    for path, x in abstract.items():
      if path in wanted:
        params[path] = jax.make_array_from_callback(
          x.shape, x.sharding, functools.partial(shard, path)
        )
      else:
        assert to
        whole = (slice(None),) * (x.ndim - 1)
        params |= quantised_stack((tensors[name][whole] for name in names[path]), to, path, wanted)
    return unflatten_dict(params)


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
  # Sorted, so that a layer's experts are consecutive. A gate and its up must share a file.
  for name, path, index in sorted(tensor_entries(arch, flat), key=lambda entry: entry[0]):
    x = flat[path]
    size = math.prod(x.shape[index is not ... :]) * dtype_as(x, dtype).itemsize
    if used and used + size > max_file_bytes and ".experts.up_proj" not in name:
      files.append({})
      used = 0
    files[-1][name] = path, index
    used, total = used + size, total + size

  weight_map: dict[str, str] = {}
  for number, entries in enumerate(files, 1):
    file = SINGLE_FILE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
    arrays = {name: _rounded(flat[p][i], dtype, name, seed) for name, (p, i) in entries.items()}
    save_tensors(arrays := as_files_have_them(arch, arrays), folder / file)
    weight_map |= dict.fromkeys(arrays, file)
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
  return np.ascontiguousarray(
    weight, dtype_as(weight, dtype)
  )  # safetensors ignores a view's strides.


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
      if name in tensors:
        raise UserError(f"{folder} holds the weight {name} in two files.")
      tensors[name] = handle.get_slice(name)
  return tensors


def _check_tensors(
  folder: Path, tensors: dict[str, Any], shapes: dict[str, tuple[int, ...]], embedding: str
) -> None:
  """Raises a `UserError` if a tensor is missing, unused, quantised or of the wrong shape."""
  unused = {name for name in tensors.keys() - shapes if not _SKIPPED.fullmatch(name)}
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
    if dtype not in _FLOATS and not name.endswith(".codes"):
      raise UserError(f"{folder}: {name} is {dtype}. Give the full model, and set model.quantise.")
