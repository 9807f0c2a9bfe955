"""A small Llama with random weights, a character or word tokenizer, and optional image input."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from rl4reason.models.decoder import Decoder
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer, scratch_tokenizer
from rl4reason.models.vision.processor import plain_processor
from rl4reason.models.weights import init_params
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural, Positive, Probability

_PRINTABLE_ASCII = "\n" + "".join(map(chr, range(32, 127)))


@dataclasses.dataclass(slots=True)
class ScratchConfig:
  """The size and the vocabulary of a model that starts from random weights."""

  layers: Count = 2
  width: Count = 64
  heads: Count = 8
  context: Count = 2048
  rope_theta: Positive = 10_000.0  # A lower value suits short sequences.
  alphabet: str | Sequence[str] = _PRINTABLE_ASCII  # Characters, or a list of words.
  phrases: Sequence[str] = ()  # Texts that are one token each, wherever they occur.
  image_size: Natural = 0  # The side, in pixels, to which images are resized. 0 is text only.
  patch_size: Count = 16  # The side, in pixels, of the square that becomes one image token.
  encoder_layers: Count = 1
  image_mean: Probability = 0.5  # Subtracted from pixels in [0, 1]. 1 suits drawings on white.


def scratch_config(config: ScratchConfig, tokenizer: Tokenizer | None = None) -> dict[str, Any]:
  """Returns the contents of the model's Hugging Face config.json."""
  if config.width % (2 * config.heads):
    raise UserError("model.scratch.width must be a multiple of twice model.scratch.heads.")
  if config.image_size % config.patch_size:
    raise UserError("model.scratch.image_size must be a multiple of model.scratch.patch_size.")
  tokenizer = tokenizer or _tokenizer(config)
  text = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": -(-len(tokenizer.hf) // 8) * 8,  # Rounded up, so that a mesh can split it.
    "hidden_size": config.width,
    "intermediate_size": 4 * config.width,
    "num_hidden_layers": config.layers,
    "num_attention_heads": config.heads,
    "max_position_embeddings": config.context,
    "rope_theta": config.rope_theta,
    "tie_word_embeddings": False,
    "bos_token_id": tokenizer.hf.bos_token_id,
    "eos_token_id": tokenizer.hf.eos_token_id,
  }
  if not config.image_size:
    return text
  sizes = {name: text[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
  sizes |= {"image_size": config.image_size, "patch_size": config.patch_size}
  return {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "model_type": "idefics3",
    "image_token_id": tokenizer.hf.convert_tokens_to_ids("<image>"),
    "scale_factor": 1,
    "text_config": text | {"rms_norm_eps": 1e-6},
    "vision_config": sizes | {"num_hidden_layers": config.encoder_layers},
  }


def scratch_model(config: ScratchConfig, mesh: Mesh, key: jax.Array) -> Model:
  """Builds the model, with weights that are drawn from `key` and sharded over `mesh`."""
  tokenizer = _tokenizer(config)
  hf_config = scratch_config(config, tokenizer)
  arch = read_architecture(hf_config, "model.scratch")
  arch = dataclasses.replace(arch, known_tokens=tokenizer.known_tokens(arch.vocab_size))
  if arch.vision:
    vision = dataclasses.replace(arch.vision, mean=(config.image_mean,) * 3)
    arch = dataclasses.replace(arch, vision=vision)
    tokenizer = dataclasses.replace(tokenizer, processor=plain_processor(vision))
  return Model(
    Decoder(arch), {"params": init_params(arch, mesh, key)}, tokenizer, mesh, hf_config, {}
  )


def _tokenizer(config: ScratchConfig) -> Tokenizer:
  return scratch_tokenizer(config.alphabet, config.phrases, images=config.image_size > 0)
