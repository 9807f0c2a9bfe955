"""Fetches a model from the Hugging Face Hub. Its name may end in @COMMIT, @TAG or @BRANCH."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from huggingface_hub.utils import validate_repo_id

from rl4reason.models import peft
from rl4reason.models.hf_config import read_architecture
from rl4reason.models.hf_weights import INDEX_FILE
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import read_json

MODEL_FILES = [
  *("config.json", "generation_config.json", INDEX_FILE, "model*.safetensors"),
  *("tokenizer*", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
  *("chat_template.*", "*processor_config.json"),
]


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
