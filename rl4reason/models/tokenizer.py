"""A Hugging Face tokenizer together with the ids that end a response."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from rl4reason.models.vision.processor import IDEFICS_TOKENS, Processor
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import read_json, write_json

_UNKNOWN, _START, _END, _USER, _ASSISTANT = _SPECIAL = ("<unk>", "<s>", "</s>", "<q>", "<a>")
# These end a turn even when the chat format comes from a prompt template, not from the tokenizer.
_USUAL_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")
_CHARACTER_CHAT = (
  "{{ bos_token }}{% for m in messages %}"
  "{{ {'user': '" + _USER + "', 'assistant': '" + _ASSISTANT + "'}.get(m.role, '') }}"
  "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
  "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
  "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
  "{% if add_generation_prompt %}" + _ASSISTANT + "{% endif %}"
)


@dataclasses.dataclass(frozen=True)
class Tokenizer:
  """A Hugging Face tokenizer, its stop tokens and, for a vision model, its image processor."""

  hf: Any  # The transformers tokenizer.
  stop_ids: tuple[int, ...]
  processor: Processor | None = None  # None for a model that reads only text.

  def encode(self, text: str, *, add_special_tokens: bool = False) -> np.ndarray:
    ids = self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return np.asarray(ids, np.int32)

  def encode_with_ends(self, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the token ids of `text`, and the character offset at which each token ends."""
    if not self.hf.is_fast:
      raise UserError("Traces are cut by their tokens' places, which needs a tokenizer.json.")
    encoding = self.hf.backend_tokenizer.encode(text, add_special_tokens=False)
    return np.asarray(encoding.ids, np.int32), np.array([end for _, end in encoding.offsets], int)

  @functools.cached_property
  def special_tokens(self) -> tuple[str, ...]:
    """The texts of the tokens that mark a chat's structure, such as the end of a turn."""
    return tuple(x.content for x in self.hf.added_tokens_decoder.values() if x.special)

  def known_tokens(self, vocab_size: int) -> int | None:
    """Returns how many ids have a token, or None if all of a model's `vocab_size` ids have one."""
    count = 1 + max([*self.hf.get_vocab().values(), *self.stop_ids])
    return count if count < vocab_size else None

  @property
  def end_id(self) -> np.int32:
    """The stop token that is appended to an expert's trace."""
    if not self.stop_ids:
      raise UserError("The model has no stop token to end a trace with. Set its eos_token_id.")
    eos_id = self.hf.eos_token_id
    return np.int32(self.stop_ids[0] if eos_id is None else eos_id)

  def decode(self, tokens: Sequence[int] | np.ndarray) -> str:
    """Returns the text of `tokens`, leaving out image tokens, whose ids are negative.

    Special tokens are kept, since a reward may look for them.
    """
    ids = np.asarray(tokens, int)
    return self.hf.decode(ids[ids >= 0].tolist(), clean_up_tokenization_spaces=False)


def read_tokenizer(folder: Path, *configs: Mapping[str, Any]) -> Tokenizer:
  """Reads the tokenizer in a Hugging Face folder.

  Its stop tokens are its own EOS token, the `eos_token_id` of each of `configs`, and the tokens
  that end a chat turn.
  """
  import transformers  # Takes seconds, which a mistyped flag should not wait for.

  # Without its files, transformers would make up an empty tokenizer.
  if not any(
    (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
  ):
    raise UserError(f"{folder} has no tokenizer.json. Save the model's tokenizer beside it.")
  try:
    hf = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
  except Exception as error:  # The Rust parser raises plain Exceptions.
    raise UserError(f"Cannot read the tokenizer in {folder}: {error}") from None
  # An image processor saves its chat template in a file of its own. The tokenizer may have another,
  # which takes only text.
  if (processors := folder / "chat_template.json").exists():
    hf.chat_template = read_json(processors).get("chat_template") or hf.chat_template
  stops: set[Any] = set(_end_of_turn_ids(hf))
  for ids in (hf.eos_token_id, *(config.get("eos_token_id") for config in configs)):
    stops.update(ids if isinstance(ids, list) else [ids])
  return Tokenizer(hf, tuple(sorted(stops - {None})))


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
  """Saves a tokenizer in the form that both transformers 4 and transformers 5 load."""
  tokenizer.hf.save_pretrained(folder)
  config = read_json(path := folder / "tokenizer_config.json")
  if config.get("tokenizer_class") == "TokenizersBackend":
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
  if isinstance(config.get("extra_special_tokens"), list):
    config["additional_special_tokens"] = config.pop("extra_special_tokens")
  write_json(path, config)


def _end_of_turn_ids(hf: Any) -> list[int]:
  """Returns the special tokens that end a chat's turn, which a base model's config leaves out."""
  special, ends = hf.get_added_vocab(), list(_USUAL_TURN_ENDS)
  chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\0"}]
  # A template may be missing, or may refuse this chat. That is reported if the template is used.
  with contextlib.suppress(Exception):
    after = hf.apply_chat_template(chat, tokenize=False).partition("\0")[2].lstrip()
    ends += [token for token in special if token.strip() and after.startswith(token)]
  return [special[token] for token in ends if token in special]


def scratch_tokenizer(
  alphabet: str | Sequence[str], phrases: Sequence[str] = (), *, images: bool = False
) -> Tokenizer:
  """Builds a small tokenizer with a minimal chat template, for a model trained from scratch.

  Args:
    alphabet: a string for one token per character, or a list for one token per word.
    phrases: further texts that become one token each, wherever they occur.
    images: whether to add Idefics3's image tokens.
  """
  import transformers

  special = [*_SPECIAL, *IDEFICS_TOKENS * images]
  symbols = dict.fromkeys([*special, *alphabet, *phrases])
  vocab = {symbol: index for index, symbol in enumerate(symbols)}
  if isinstance(alphabet, str):
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges=[], unk_token=_UNKNOWN))
    core.decoder = tokenizers.decoders.Fuse()
  else:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token=_UNKNOWN))
    word = tokenizers.Regex(r"\n|\S+")
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(word, "removed", invert=True)
  core.add_special_tokens(special)
  core.add_tokens(list(phrases))
  hf = transformers.PreTrainedTokenizerFast(
    tokenizer_object=core,
    unk_token=_UNKNOWN,
    bos_token=_START,
    eos_token=_END,
    pad_token=_END,
    chat_template=_CHARACTER_CHAT,
  )
  return Tokenizer(hf, (vocab[_END],))
