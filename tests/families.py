"""A small random checkpoint of each model family, written by transformers itself."""

import json

import torch
import transformers

from rl4reason.models.tokenizer import scratch_tokenizer

VOCAB = 16
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_ORIGINAL = {"original_max_position_embeddings": 128}
_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 300.0, **_ORIGINAL}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {"rope_type": "longrope", "short_factor": [1.1, 1.7, 3.0], "long_factor": [2.0, 5.0, 9.0]}
_MULTIPLIERS = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "logits_scaling": 1.7}
_MULTIPLIERS |= {"residual_multiplier": 0.6}
_SLIDING = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_interleaved": True}
_VL = {"head_dim": 16, "rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
_DELTA |= {"linear_value_head_dim": 6, "head_dim": 16, "num_hidden_layers": 4}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"] * 2}
_DELTA |= {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
_SHARED = _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 20}

# Each has its model_type and the fields of its decoder.
TEXT = {
  "llama3": (
    "llama",
    {"head_dim": 16, "rope_parameters": _LLAMA3 | _ORIGINAL | {"rope_theta": 500}},
  ),
  "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
  "qwen2": ("qwen2", {"rope_parameters": _YARN}),
  "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
  "mistral": ("mistral", {"sliding_window": 11}),
  "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
  "granite": ("granite", _MULTIPLIERS),
  "granite4": (
    "granitemoehybrid",
    {"num_local_experts": 0, "shared_intermediate_size": 40, "position_embedding_type": "rope"}
    | {"layer_types": ["attention"] * 2, "mamba_n_heads": 4, **_MULTIPLIERS},
  ),
  "phi3": ("phi3", {"rope_parameters": _LONG, "partial_rotary_factor": 0.75, **_ORIGINAL}),
  "gemma3": (
    "gemma3_text",
    {"head_dim": 16, "query_pre_attn_scalar": 9, **_SLIDING}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 70.0},
  ),
  "olmo3": ("olmo3", {"rope_scaling": _YARN, **_SLIDING}),
  "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
  "qwen3_5_text": ("qwen3_5_text", _DELTA),
  "qwen3_5_moe_text": ("qwen3_5_moe_text", _SHARED),
}
VISION = {
  "qwen3_vl": ("qwen3_vl", _VL | {"num_hidden_layers": 3}),
  "qwen3_vl_moe": ("qwen3_vl_moe", _VL | _EXPERTS),
  "qwen3_5": ("qwen3_5", _DELTA),
  "qwen3_5_moe": ("qwen3_5_moe", _SHARED),
}
IMAGE_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]


def save_random(folder, family, dtype=torch.float32, **options):
  kind, fields = (TEXT | VISION)[family]
  fields = json.loads(json.dumps(SIZES | fields))
  if "shared_expert_intermediate_size" in fields:
    del fields["intermediate_size"]
  tokenizer = scratch_tokenizer("0123456" if family in VISION else "0123456789 ").hf
  if family in VISION:
    tokenizer.add_tokens(IMAGE_TOKENS, special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("<image>", "".join(IMAGE_TOKENS[:3]))
    vision = {"depth": 3, "num_heads": 2, "patch_size": 4, "hidden_size": 16, "out_hidden_size": 32}
    vision |= {"intermediate_size": 24, "num_position_embeddings": 25}
    vision |= {"deepstack_visual_indexes": [0, 2]} if "vl" in family else {}
    fields = {"text_config": fields, "vision_config": vision}
    for index, name in enumerate(("vision_start", "image", "vision_end", "video"), VOCAB - 4):
      fields[f"{name}_token_id"] = index
  torch.manual_seed(0)
  model = _auto(family in VISION).from_config(transformers.AutoConfig.for_model(kind, **fields))
  for name, weight in model.named_parameters():  # Biases start at 0 and norms at 1, hiding slips.
    is_scale = "norm" in name and name.endswith("weight") and bool(weight.data.any())
    weight.data.normal_(-2.0 if "A_log" in name else float(is_scale), 0.2)
  model.to(dtype).save_pretrained(folder, **options)
  tokenizer.save_pretrained(folder)
  if family in VISION:
    images = {"size": {"shortest_edge": 256, "longest_edge": 1600}, "patch_size": 4}
    images |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    images["image_processor_type"] = "Qwen2VLImageProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
  return folder


def load_in_transformers(folder):
  has_encoder = "vision_config" in vars(transformers.AutoConfig.from_pretrained(folder))
  load = _auto(has_encoder).from_pretrained
  model, report = load(folder, dtype=torch.float32, output_loading_info=True)
  assert not any(report.values())
  return model


def _auto(has_encoder):
  return getattr(transformers, "AutoModelFor" + ("ImageTextToText" if has_encoder else "CausalLM"))
