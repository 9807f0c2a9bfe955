"""A model ready to run, and its Hugging Face folder."""

import dataclasses
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from rl4reason.models.decoder import Decoder, Variables
from rl4reason.models.hf_config import read_architecture
from rl4reason.models.hf_weights import read_params, write_params
from rl4reason.models.packed.forest import Kernel, best_kernel
from rl4reason.models.tokenizer import Tokenizer, read_tokenizer
from rl4reason.models.weights import merge_lora
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import in_bucket, local, read_json, write_json


@dataclasses.dataclass(frozen=True)
class Model:
  """A decoder with its weights on a mesh, its tokenizer, and the configs that an export needs."""

  decoder: Decoder
  variables: Variables
  tokenizer: Tokenizer
  mesh: Mesh
  hf_config: dict[str, Any]
  generation_config: dict[str, Any]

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

  def merged(self) -> "Model":
    """The same model with any LoRA adapters folded into its weights."""
    if "lora" not in self.variables:
      return self
    params = merge_lora(self.variables["params"], self.variables["lora"], self.decoder.lora_scale)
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
  if tokenizer.hf.vocab_size > arch.vocab_size:
    raise UserError(
      f"The tokenizer in {folder} has {tokenizer.hf.vocab_size} tokens, "
      f"but the model's vocab_size is {arch.vocab_size}."
    )
  return Model(Decoder(arch), variables, tokenizer, mesh, hf_config, generation_config)


def write_folder(
  model: Model, folder: Path, dtype: str = "float32", *, weights: bool = True
) -> None:
  """Writes a folder that transformers loads, with LoRA merged."""
  folder.mkdir(parents=True, exist_ok=True)
  # Transformers 4 reads torch_dtype, and transformers 5 reads dtype.
  write_json(folder / "config.json", {**model.hf_config, "dtype": dtype, "torch_dtype": dtype})
  generation_config = {**model.generation_config, "eos_token_id": list(model.tokenizer.stop_ids)}
  generation_config.pop("_from_model_config", None)
  write_json(folder / "generation_config.json", generation_config)
  model.tokenizer.hf.save_pretrained(folder)
  if weights:
    write_params(folder, model.merged().variables["params"], dtype)
