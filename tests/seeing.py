"""Small random vision-language models in transformers' own files, and their reference logits."""

import json

import jax
import numpy as np
import torch
import transformers
from PIL import Image

from rl4reason.models.attention.packing import bucket, pack
from rl4reason.models.decoder import head_of
from rl4reason.models.model import forward_packed
from rl4reason.models.tokenizer import scratch_tokenizer
from rl4reason.sampling.image_tokens import image_inputs_of_packs

FAMILIES = ("idefics3", "qwen2_5_vl")
_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 48}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}


def noise(width, height, seed=0):
  return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def save_random(folder, family):
  tokenizer = scratch_tokenizer("0123456789 \n", images=True).hf
  marks = [f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)]
  tokenizer.add_tokens(_QWEN_TOKENS + marks, special_tokens=True)
  ids = tokenizer.convert_tokens_to_ids
  colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
  if family == "idefics3":
    vision = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    fields = {"text_config": _TEXT, "image_token_id": ids("<image>")}
    images = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images["image_processor_type"] = "Idefics3ImageProcessor"
  else:
    tokenizer.chat_template = tokenizer.chat_template.replace("<image>", "".join(_QWEN_TOKENS[:3]))
    vision = {"depth": 3, "num_heads": 2, "patch_size": 4, "window_size": 16}
    vision |= {"fullatt_block_indexes": [1], "out_hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 2, 1]}
    fields = {"text_config": _TEXT | {"rope_parameters": rope}}
    names = ("vision_start", "image", "vision_end", "video")
    fields |= {f"{name}_token_id": ids(x) for name, x in zip(names, _QWEN_TOKENS, strict=True)}
    images = {"min_pixels": 256, "max_pixels": 1600, "patch_size": 4}
    images["image_processor_type"] = "Qwen2VLImageProcessor"
  vision |= {"hidden_size": 16, "intermediate_size": 24}
  torch.manual_seed(0)
  config = transformers.AutoConfig.for_model(family, vision_config=vision, **fields)
  model = transformers.AutoModelForImageTextToText.from_config(config)
  for name, weight in model.named_parameters():  # Biases start at 0 and norms at 1, hiding slips.
    weight.data.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.2)
  model.save_pretrained(folder)
  tokenizer.save_pretrained(folder)
  (folder / "preprocessor_config.json").write_text(json.dumps(images | colours))
  return folder


def their_logits(folder, ids, images, **options):
  """Of our `ids`, with the pixels of their own image processor."""
  load = transformers.AutoModelForImageTextToText.from_pretrained
  model, report = load(folder, dtype=torch.float32, output_loading_info=True)
  assert not any(report.values())
  tokens = torch.tensor(np.where(ids < 0, model.config.image_token_id, ids))[None]
  if model.config.model_type == "idefics3":
    cut, images, more = transformers.Idefics3ImageProcessorPil, [images], {}
  else:
    cut = transformers.Qwen2VLImageProcessorPil
    more = {"mm_token_type_ids": torch.tensor(ids < 0)[None].int()}
  pixels = cut.from_pretrained(folder, **options)(images, return_tensors="pt")
  with torch.no_grad():
    return model(input_ids=tokens, **pixels, **more).logits[0].numpy()


_read = jax.jit(forward_packed, static_argnums=0)


def our_logits(model, ids, images):
  """Of one whole sequence in one pass."""
  packs = pack([[ids]], bucket(len(ids), 256), "blockwise")
  image_inputs = image_inputs_of_packs(packs, images, model)
  hidden = _read(model.decoder, model.variables, packs.tokens, packs.prefix_tree, image_inputs)
  return np.asarray(hidden[0, : len(ids)] @ head_of(model.decoder, model.variables).T)
