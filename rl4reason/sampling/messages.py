"""Messages of text and images as chat text, and that text as token ids."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import numpy as np

from rl4reason.data.images import Message, Picture, pictures_in
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.prompt_config import PromptConfig
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.image_tokens import ids_of

_ANSWER = "\x00!"  # No template writes this itself.


class ChatFormat:
  """A model's own chat template, with a config's system message."""

  def __init__(self, tokenizer: Tokenizer, config: PromptConfig) -> None:
    if not tokenizer.hf.chat_template:
      raise UserError(
        "The model has no chat template. Use the raw one: --template=raw to generate, "
        "--config.prompt.template=raw to train."
      )
    self._tokenizer, self._config = tokenizer, config
    opened = self.opening(("?",))
    answered = self._apply([("?",), ("!",), ("?",)], opens=False)
    header = os.path.commonprefix([opened, answered])  # noqa: RUF071 (text, not paths)
    gap = re.match(r"\s*(?=!)", answered[len(header) :])
    # What the template itself writes into the model's turn, such as "<think>",
    self.prefill = opened[len(header) :] if gap and not gap[0] else ""
    self.gap = gap[0] if gap and header == opened else ""  # or leaves for it to, such as a space.

  def opening(self, message: Message) -> str:
    return self._apply([message], opens=True)

  def reply(self, message: Message) -> str:
    """From the end of the model's text to the start of its next turn."""
    _, found, rest = self._apply([("?",), (_ANSWER,), message], opens=True).partition(_ANSWER)
    if not found:
      raise UserError("The model's chat template leaves earlier turns out, so it allows only one.")
    return rest

  def _apply(self, turns: Sequence[Message], *, opens: bool) -> str:
    messages = self._config.messages(*(_content(x, self._tokenizer) for x in turns))
    if self._tokenizer.processor and self._config.system is not None:
      messages[0]["content"] = _content((self._config.system,), self._tokenizer)
    try:
      return self._tokenizer.hf.apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=opens,
        # Llama 3.2's template would print today's date, and a resumed run would see new prompts.
        date_string="26 Jul 2024",
      )
    except jinja2.TemplateError as error:
      raise UserError(f"The model's chat template refused the prompt: {error}") from None


def plain_text(message: Message, tokenizer: Tokenizer) -> str:
  """A message without any template."""
  if not (processor := tokenizer.processor):
    return _content(message, tokenizer)
  return "".join(part.get("text", processor.placeholder) for part in _content(message, tokenizer))


def tokenised(
  text: str, images: Sequence[Picture], tokenizer: Tokenizer, encode: Callable[[str], np.ndarray]
) -> np.ndarray:
  """The ids of a text that has a placeholder for each of `images`."""
  if not images or not (processor := tokenizer.processor):
    return encode(text).astype(np.int64)
  first, *rest = text.split(processor.token)
  if len(rest) != len(images):
    raise UserError(
      f"The template wrote {processor.token} {len(rest)} time(s) for {len(images)} image(s)."
    )
  text = first + "".join(processor.frame(x.size) + y for x, y in zip(images, rest, strict=True))
  ids = encode(text)
  tiles = [tile for image in images for tile in ids_of(image, processor)]
  places = np.flatnonzero(ids == tokenizer.hf.convert_tokens_to_ids(processor.token))
  if len(places) != len(tiles):
    raise UserError(f"The model's tokenizer lacks the token {processor.token}.")
  counts = np.ones(len(ids), int)
  counts[places] = list(map(len, tiles))
  spread = ids.astype(np.int64).repeat(counts)
  spread[spread == ids[places[0]]] = np.concatenate(tiles)
  return spread


def _content(message: Message, tokenizer: Tokenizer) -> Any:
  """What a template takes: text or, for a model that sees, a list of parts."""
  if not (processor := tokenizer.processor):
    if pictures_in(message):
      raise UserError(
        "There is an image in the input, but the model has no image encoder. Choose a "
        'vision-language model, or leave a data set\'s images out with images_field="".'
      )
    return "".join(map(str, message))
  # Text may quote the placeholder, and must not become one.
  quoted = f"{processor.token[:-1]} {processor.token[-1]}"
  return [
    {"type": "text", "text": part.replace(processor.token, quoted)}
    if isinstance(part, str)
    else {"type": "image"}
    for part in message
  ]
