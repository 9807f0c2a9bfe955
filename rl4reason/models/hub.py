"""Fetches a model from the Hugging Face Hub. Its name may end in @COMMIT, @TAG or @BRANCH."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from huggingface_hub.utils import validate_repo_id

from rl4reason.models import peft
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.hf.weights import INDEX_FILE
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import read_json

MODEL_FILES = [
  *("config.json", "generation_config.json", INDEX_FILE, "model*.safetensors"),
  *("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
  *("chat_template.*", "*processor_config.json"),
]


def _qwen2(vocab: int, width: int, mlp: int, layers: int, heads: int, kv: int) -> dict[str, Any]:
  return {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": vocab,
    "hidden_size": width,
    "intermediate_size": mlp,
    "num_hidden_layers": layers,
    "num_attention_heads": heads,
    "num_key_value_heads": kv,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
  }


HF_CONFIGS = {
  "Qwen/Qwen2.5-0.5B": _qwen2(151_936, 896, 4864, 24, 14, 2)
  | {"tie_word_embeddings": True, "max_position_embeddings": 32_768},
  "Qwen/Qwen2.5-1.5B": _qwen2(151_936, 1536, 8960, 28, 12, 2) | {"tie_word_embeddings": True},
  "Qwen/Qwen2.5-7B": _qwen2(152_064, 3584, 18_944, 28, 28, 4),
  "Qwen/Qwen2.5-32B": _qwen2(152_064, 5120, 27_648, 64, 40, 8),
  "Qwen/Qwen2.5-VL-7B-Instruct": _qwen2(152_064, 3584, 18_944, 28, 28, 4)
  | {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "max_position_embeddings": 128_000,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"hidden_size": 1280},
  },
}


def download_config(name: str) -> Path:
  """Returns the cached folder that holds the model's config.json, or an adapter's own config.

  The folder is named for the commit.
  """
  repository, _, revision = name.partition("@")
  try:
    validate_repo_id(repository)
  except ValueError:
    raise UserError(f"There is no model folder {name}, and that is no hub name either.") from None
  # A user's own program may have imported the hub before `configure_process` could turn this off.
  constants.HF_HUB_DISABLE_TELEMETRY = True
  with _explain_hub_errors(repository):
    fetch = functools.partial(
      huggingface_hub.hf_hub_download, repository, revision=revision or None
    )
    try:
      return Path(fetch("config.json")).parent
    except EntryNotFoundError:
      with contextlib.suppress(EntryNotFoundError):
        return Path(fetch(peft.CONFIG_FILE)).parent
      raise


def download(name: str, *, weights: bool = True) -> Path:
  """Returns the cached folder that holds the model's files, all from one commit."""
  # The config comes first, so that an unsupported model is refused before gigabytes arrive.
  folder, repository = download_config(name), name.partition("@")[0]
  patterns = MODEL_FILES
  if peft.is_adapter(folder):
    patterns = [peft.WEIGHTS_FILE, *MODEL_FILES, *(f"{peft.BASE_FOLDER}/{x}" for x in MODEL_FILES)]
  else:
    read_architecture(read_json(folder / "config.json"), name)
  with _explain_hub_errors(repository):
    return Path(
      huggingface_hub.snapshot_download(
        repository,
        revision=folder.name,
        allow_patterns=[x for x in patterns if weights or "safetensors" not in x],
      )
    )


@contextlib.contextmanager
def _explain_hub_errors(name: str) -> Iterator[None]:
  """Turns any error from the hub into a `UserError` that says what to try."""
  try:
    yield
  except Exception as error:  # Which errors the hub raises depends on its HTTP library.
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, LocalEntryNotFoundError):
      raise UserError(
        f"{name} is not in the cache, and the Hugging Face Hub cannot be reached. Connect (without "
        f"HF_HUB_OFFLINE), or run `hf download {name} --local-dir DIR` elsewhere and give a copy "
        "of DIR as the model's path. The config grpo_tiny needs no download."
      ) from error
    raise UserError(
      f"There is no folder {name}, and it could not be fetched from the Hugging Face Hub "
      f"({cause}). Check the name and the connection, log in with `hf auth login` if the model "
      "is gated, or give the path of a local copy."
    ) from error
