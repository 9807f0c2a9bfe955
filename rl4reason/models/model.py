"""A model ready to run, and its Hugging Face folder."""

import dataclasses
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from rl4reason.models.decoder import Decoder, Variables
from rl4reason.models.hf_config import read_architecture
from rl4reason.models.hf_weights import read_params, write_params
from rl4reason.models.packed.prefix_tree import Kernel, best_kernel
from rl4reason.models.tokenizer import Tokenizer, read_tokenizer, write_tokenizer
from rl4reason.models.vision.processor import read_processor
from rl4reason.models.weights import abstract_params, merge_lora
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import in_bucket, local, read_json, write_json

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

  @property
  def kernel(self) -> Kernel:
    """What attends over this model's packs."""
    return best_kernel(self.mesh, self.decoder.arch, self.decoder.dtype)

  @property
  def trained_collection(self) -> str:
    """The variables that training changes."""
    return "lora" if "lora" in self.variables else "params"

  def with_variables(self, **collections: Any) -> "Model":
    return dataclasses.replace(self, variables={**self.variables, **collections})

  def with_decoder(self, **fields: Any) -> "Model":
    return dataclasses.replace(self, decoder=self.decoder.clone(**fields))

  def with_image_tokens(self, most: int | None) -> "Model":
    if most is None or not (processor := self.tokenizer.processor):
      return self
    tokenizer = dataclasses.replace(self.tokenizer, processor=processor.limited(most))
    return dataclasses.replace(self, tokenizer=tokenizer)

  def with_frozen_encoder(self) -> "Model":
    params = dict(self.variables["params"])
    if "vision" not in params:
      raise UserError("model.freeze_encoder is for a model that has an image encoder.")
    return self.with_variables(frozen={"vision": params.pop("vision")}, params=params)

  def without_params(self) -> "Model":
    """With shapes in place of the weights that are not frozen, for a checkpoint to fill in."""
    shapes, frozen = abstract_params(self.decoder.arch, self.mesh), self.variables.get("frozen", ())
    return self.with_variables(params={k: x for k, x in shapes.items() if k not in frozen})

  def merged(self) -> "Model":
    """The same model with all its weights in "params", and any LoRA adapters folded into them."""
    params = {**self.variables["params"], **self.variables.get("frozen", {})}
    if "lora" in self.variables:
      params = merge_lora(params, self.variables["lora"], self.decoder.lora_scale)
    return dataclasses.replace(self, variables={"params": params})


def read_folder(folder: Path, mesh: Mesh, *, weights: bool = True) -> Model:
  """The model in a Hugging Face folder, computing in float32."""
  if in_bucket(folder):
    with local(folder) as copy:
      return read_folder(copy, mesh, weights=weights)
  hf_config = read_json(folder / "config.json")
  arch = read_architecture(hf_config, str(folder / "config.json"))
  generation_file = folder / "generation_config.json"
  generation_config = read_json(generation_file) if generation_file.exists() else {}
  variables = {"params": read_params(folder, arch, mesh)} if weights else {}
  tokenizer = read_tokenizer(folder, hf_config, generation_config)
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
  return Model(Decoder(arch), variables, tokenizer, mesh, hf_config, generation_config)


def write_folder(
  model: Model, folder: Path, dtype: str = "float32", *, weights: bool = True
) -> None:
  """Writes a folder that transformers loads, with LoRA merged."""
  folder.mkdir(parents=True, exist_ok=True)
  # Transformers 4 reads torch_dtype, and transformers 5 reads dtype.
  types = {"dtype": dtype, "torch_dtype": dtype}
  parts = {
    k: x | types for k, x in model.hf_config.items() if k in ("text_config", "vision_config")
  }
  write_json(folder / "config.json", model.hf_config | parts | types)
  generation_config = {k: x for k, x in model.generation_config.items() if k not in _NOT_EXPORTED}
  generation_config["eos_token_id"] = list(model.tokenizer.stop_ids)
  write_json(folder / "generation_config.json", generation_config)
  write_tokenizer(model.tokenizer, folder)
  if processor := model.tokenizer.processor:
    for name, settings in processor.files().items():
      write_json(folder / name, settings)
  if weights:
    write_params(folder, model.decoder.arch, model.merged().variables["params"], dtype)
