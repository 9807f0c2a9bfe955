"""A model ready to run, and its Hugging Face folder."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from rl4reason.devices.arrays import Array
from rl4reason.devices.compiling import compiled
from rl4reason.devices.mesh import constrain, is_finite
from rl4reason.models.attention.kernels import best_kernel
from rl4reason.models.attention.prefix_tree import Kernel, PrefixTreeMask
from rl4reason.models.decoder import Decoder, Variables, cast
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.hf.rope import with_both_rope_forms
from rl4reason.models.hf.weights import read_params, stored_dtype, write_params
from rl4reason.models.layers.quantised import Format
from rl4reason.models.precision import Dtype, compute_dtype
from rl4reason.models.tokenizer import Tokenizer, read_tokenizer, write_tokenizer
from rl4reason.models.vision.encoder import Tiles
from rl4reason.models.vision.feature_cache import FeatureCache
from rl4reason.models.vision.inputs import ImageInputs, encode_images, with_images
from rl4reason.models.vision.processor import read_processor
from rl4reason.models.weights import abstract_params, dequantised, merge_lora, quantised
from rl4reason.runtime import hosts
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import in_bucket, local, read_json, write_json
from rl4reason.runtime.settings import digest
from rl4reason.workdirs.trained_with import EXPORTED_FILE

# Servers apply these by default, though the model was trained and evaluated without them.
_NOT_EXPORTED = (
  *("max_new_tokens", "max_length", "min_new_tokens", "min_length"),
  *("repetition_penalty", "no_repeat_ngram_size", "_from_model_config"),
)


@dataclasses.dataclass(frozen=True)
class Model:
  """A decoder with its weights on a mesh, its tokenizer, and the configs that an export needs."""

  decoder: Decoder
  variables: Variables
  tokenizer: Tokenizer
  mesh: Mesh
  hf_config: dict[str, Any]
  generation_config: dict[str, Any]
  # The prompt and limits of the run that made it, if it comes from one; see `trained_with`.
  trained_with: dict[str, Any] = dataclasses.field(default_factory=dict)
  # The Hugging Face folder, or the hub name with its commit, that it was loaded from unchanged.
  source: str | None = None
  # The dtype in which its base came, and so in which it will be served. None if that is not known.
  base_dtype: str | None = "float32"
  base_is_export: bool = False  # Whether our own `export` wrote that base, and so has rounded it.
  # The outputs of a frozen image encoder. Copies of the model share it.
  feature_cache: FeatureCache | None = dataclasses.field(default=None, repr=False, compare=False)

  @property
  def kernel(self) -> Kernel:
    """The attention kernel for this model's packed sequences."""
    return best_kernel(self.mesh, self.decoder.arch, self.decoder.dtype)

  @property
  def trained_collection(self) -> str:
    """The name of the variable collection that training changes."""
    return "lora" if "lora" in self.variables else "params"

  @property
  def is_quantised(self) -> bool:
    """Whether the layers' matrices are stored in 8 or 4 bits."""
    return any(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(self.variables))

  @property
  def version(self) -> str:
    """A checksum of the weights, by which a group records which policy sampled it."""
    self.check_not_donated()
    return self._checksum

  @functools.cached_property
  def _checksum(self) -> str:
    with jax.set_mesh(self.mesh):
      return digest(_checksums(self.variables).tolist())

  def check_not_donated(self) -> None:
    """Refuses a model whose arrays a training step has since overwritten."""
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(self.variables)):
      raise UserError(
        "These weights were donated to train_step, which has overwritten them. Use the state that "
        "it returned, and learner.model(state) of that state."
      )

  def check_trainable(self) -> None:
    """Refuses a quantised model that has no adapters to train."""
    if self.is_quantised and self.trained_collection != "lora":
      raise UserError("Quantised weights cannot be trained. Use init_model with a lora_rank.")

  def check_finite(self, name: object) -> None:
    """Refuses weights that hold NaN or infinity. `name` says whose they are."""
    if not is_finite(self.variables):
      raise UserError(f"{name} is damaged or has diverged: it holds NaN or infinite weights.")

  def with_variables(self, **collections: Any) -> "Model":
    """Returns a copy with these variable collections added or replaced."""
    return dataclasses.replace(self, variables={**self.variables, **collections})

  def with_decoder(self, **fields: Any) -> "Model":
    """Returns a copy whose decoder has other settings, such as `dtype` or `remat`."""
    return dataclasses.replace(self, decoder=self.decoder.clone(**fields))

  def for_inference(self) -> "Model":
    """Returns a copy whose weights have the dtype of its products, so that sampling copies none."""
    return dataclasses.replace(self, variables=cast(self.variables, self.decoder.dtype))

  def with_image_tokens(self, most: int | None) -> "Model":
    """Returns a copy that shrinks each image to at most `most` tokens, if that is not None."""
    if most is None or not (processor := self.tokenizer.processor):
      return self
    tokenizer = dataclasses.replace(self.tokenizer, processor=processor.limited(most))
    return dataclasses.replace(self, tokenizer=tokenizer)

  def with_frozen_encoder(self) -> "Model":
    """Returns a copy whose image encoder is in the "frozen" collection, and so is not trained."""
    params = dict(self.variables["params"])
    if "vision" not in params:
      raise UserError("model.freeze_encoder is for a model that has an image encoder.")
    model = self.with_variables(frozen={"vision": params.pop("vision")}, params=params)
    return dataclasses.replace(model, feature_cache=FeatureCache())

  def cached_features(self, tiles: Tiles | Array) -> Tiles | Array:
    """Returns the embeddings of host `tiles` if the encoder is frozen, and otherwise the tiles."""
    is_frozen = "frozen" in self.variables and "vision" not in self.variables.get("lora", {})
    if not (is_frozen and self.feature_cache and isinstance(tiles, Tiles)):
      return tiles
    return self.feature_cache.features(self.decoder, self.variables["frozen"], self.mesh, tiles)

  def without_params(self) -> "Model":
    """Returns a copy with only the shapes of the trained weights, for a checkpoint to fill in."""
    shapes, frozen = abstract_params(self.decoder.arch, self.mesh), self.variables.get("frozen", ())
    return self.with_variables(params={k: x for k, x in shapes.items() if k not in frozen})

  def gathered_on_primary(self) -> "Model":
    """Returns a copy whose whole weights the primary host can read. Every host must call this."""

    def gather(x: jax.Array) -> Any:
      whole = process_allgather(x, tiled=True)
      return None if hosts.index() else whole

    return (
      self if hosts.count() == 1 else self.with_variables(**jax.tree.map(gather, self.variables))
    )

  def quantised(self, to: Format | None) -> "Model":
    """Returns a copy whose layers' matrices are quantised to "int8" or "nf4".

    If `to` is None, or the model is already quantised, it is returned unchanged.
    """
    if not to or self.is_quantised:
      return self
    params = quantised(self.variables["params"], self.decoder.arch, self.mesh, to)
    return self.with_variables(params=params)

  def merged(self) -> "Model":
    """Returns the model with all its weights in "params", unquantised and with LoRA folded in."""
    params = dequantised({**self.variables["params"], **self.variables.get("frozen", {})})
    if "lora" in self.variables:
      params = merge_lora(params, self.variables["lora"], self.decoder.lora_scale)
    return dataclasses.replace(self, variables={"params": params}, source=None)


@compiled(fused_sums=True)
def _checksums(variables: Variables) -> jax.Array:
  """Returns an integer sum of each array's mixed bits. It is exact, so the mesh does not matter."""

  def checksum(x: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    # Unmixed, two equal steps in opposite directions would cancel.
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x9E3779B1)
    return (bits ^ (bits >> 15)).sum()

  return constrain(jnp.stack(list(map(checksum, jax.tree.leaves(variables)))))


def read_folder(
  folder: Path,
  mesh: Mesh,
  *,
  weights: bool = True,
  dtype: Dtype = "float32",
  quantise: Format | None = None,
) -> Model:
  """Reads the model in a Hugging Face folder, set to multiply in `dtype`. See `read_params`."""
  if in_bucket(folder):
    with local(folder) as copy:
      return read_folder(copy, mesh, weights=weights, dtype=dtype, quantise=quantise)
  hf_config = read_json(folder / "config.json")
  arch = read_architecture(hf_config, str(folder / "config.json"))
  generation_file = folder / "generation_config.json"
  generation_config = read_json(generation_file) if generation_file.exists() else {}
  products = compute_dtype(dtype, arch, mesh)
  variables = {"params": read_params(folder, arch, mesh, products, quantise)} if weights else {}
  # From Qwen3-VL on, the decoder's section alone names the end of a text.
  text = hf_config["text_config"] if arch.vision and arch.vision.family == "qwen3_vl" else {}
  tokenizer = read_tokenizer(folder, hf_config, generation_config, text)
  if arch.vision:
    processor = read_processor(folder, arch.vision)
    arch = dataclasses.replace(arch, vision=processor.vision)
    tokenizer = dataclasses.replace(tokenizer, processor=processor)
  if tokenizer.hf.vocab_size > arch.vocab_size:
    raise UserError(
      f"The tokenizer in {folder} has {tokenizer.hf.vocab_size} tokens, "
      f"but the model's vocab_size is {arch.vocab_size}."
    )
  arch = dataclasses.replace(arch, known_tokens=tokenizer.known_tokens(arch.vocab_size))
  model = Model(Decoder(arch, products), variables, tokenizer, mesh, hf_config, generation_config)
  base_dtype, is_export = (
    stored_dtype(folder) if weights else None,
    (folder / EXPORTED_FILE).exists(),
  )
  return dataclasses.replace(model, base_dtype=base_dtype, base_is_export=is_export)


def write_folder(
  model: Model,
  folder: Path,
  dtype: str = "float32",
  *,
  weights: bool = True,
  seed: str | None = None,
) -> None:
  """Writes a folder that transformers loads, with LoRA merged. `seed` is for `write_params`."""
  folder.mkdir(parents=True, exist_ok=True)
  # Transformers 4 reads torch_dtype, and transformers 5 reads dtype.
  types = {"dtype": dtype, "torch_dtype": dtype}
  parts = {
    name: (with_both_rope_forms(x) if name == "text_config" else x) | types
    for name, x in model.hf_config.items()
    if name in ("text_config", "vision_config")
  }
  config = with_both_rope_forms(model.hf_config) | parts | types
  config.pop("auto_map", None)  # It names the publisher's code, which is not copied.
  write_json(folder / "config.json", config)
  generation_config = {k: x for k, x in model.generation_config.items() if k not in _NOT_EXPORTED}
  generation_config["eos_token_id"] = list(model.tokenizer.stop_ids)
  write_json(folder / "generation_config.json", generation_config)
  write_tokenizer(model.tokenizer, folder)
  if processor := model.tokenizer.processor:
    for name, settings in processor.files().items():
      write_json(folder / name, settings)
  if weights:
    write_params(folder, model.decoder.arch, model.merged().variables["params"], dtype, seed=seed)


def embed_packs(
  decoder: Decoder,
  variables: Variables,
  tokens: jax.Array,
  prefix_tree: PrefixTreeMask,
  image_inputs: ImageInputs | None,
) -> tuple[jax.Array, Array]:
  """Returns the decoder's inputs for packs. The arguments are those of `forward_packed`.

  Returns:
    The embeddings [B, 1, T, D] of text and images, and the positions [B, 1, T] or [B, 1, T, A].
  """
  x: Any = decoder.apply(variables, tokens, method=Decoder.embed)
  if image_inputs:
    x = with_images(x, encode_images(decoder, variables, image_inputs.tiles), image_inputs.places)
  positions = image_inputs.positions if image_inputs else decoder.on_every_axis(prefix_tree.depths)
  return x[:, None], positions[:, None]


def forward_packed(
  decoder: Decoder,
  variables: Variables,
  tokens: jax.Array,
  prefix_tree: PrefixTreeMask,
  image_inputs: ImageInputs | None,
) -> jax.Array:
  """Runs the decoder's forward pass on packs.

  Args:
    decoder: the module.
    variables: its variable collections.
    tokens: ids [B, T].
    prefix_tree: which tokens attend to which.
    image_inputs: the packs' images, or None for text alone.

  Returns:
    The hidden states [B, T, D].
  """
  inputs = embed_packs(decoder, variables, tokens, prefix_tree, image_inputs)
  outputs: Any = decoder.apply(variables, *inputs, prefix_tree)
  return outputs[0][:, 0]
