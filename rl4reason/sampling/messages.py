"""Messages of text and images as chat text, and that text as token ids."""

import inspect
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import numpy as np

from rl4reason.data.chats import ChatMessage, ToolCall
from rl4reason.data.images import Message, Picture, pictures_in
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.config import TemplateMessage
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.call_formats import MARKERS, parse_calls
from rl4reason.sampling.image_tokens import ids_of

_ANSWER = "\x00!"  # No template writes this itself.
_ASKED, _ANSWERED = TemplateMessage("user", ("?",)), TemplateMessage("assistant", (_ANSWER,))
# For a chat template that knows no tools, we write them in the form that Qwen's does.
_OFFER = "You can call these tools:\n{}\nTo call one, write:\n{}"
_CALL = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'
_CALL_ID = "call00000"
_RESULT = "<tool_response>\n{}\n</tool_response>"


class ChatFormat:
  """A model's own chat template, with its keyword arguments and the schemas of some tools.

  Attributes:
    prefill: what the template itself writes into the model's turn, such as "<think>".
    gap: what it leaves for the model to write before its text, such as a space.
    marker: what starts a tool call, or None if a call is a whole turn.
  """

  def __init__(
    self, tokenizer: Tokenizer, options: dict[str, Any] | None, schemas: Sequence[Any]
  ) -> None:
    if not tokenizer.hf.chat_template:
      raise UserError(
        "The model has no chat template. Use the raw one: --template=raw to generate, "
        "--config.prompt.template=raw to train."
      )
    self._tokenizer, self._options = tokenizer, options or {}
    if unknown := [name for name in self._options if name not in str(tokenizer.hf.chat_template)]:
      raise UserError(
        f"prompt.template_kwargs: the model's chat template never reads '{unknown[0]}'."
      )
    taken = ["messages", *inspect.signature(tokenizer.hf.apply_chat_template).parameters]
    if reserved := [name for name in self._options if name in taken]:
      raise UserError(f"prompt.template_kwargs cannot set '{reserved[0]}'.")
    self._schemas = list(schemas)
    self._knows_tools = "tool_calls" in str(tokenizer.hf.chat_template)
    self._takes_system = True
    if schemas and not self._knows_tools:
      try:
        self.opening([_ASKED])
      except UserError:  # The offer of tools then goes into the user's first message.
        self._takes_system = False
    opened = self.opening([_ASKED])
    answered = self._apply([_ASKED, TemplateMessage("assistant", ("!",)), _ASKED], opens=False)
    header = common_prefix(opened, answered)
    gap = re.match(r"\s*(?=!)", answered[len(header) :])
    self.prefill = opened[len(header) :] if gap and not gap[0] else ""
    self.gap = gap[0] if gap and header == opened else ""
    self._header = header
    self.marker: str | None = None
    if schemas:
      written = self.with_calls("", [probe := ToolCall("probe", '{"x": "y"}')])
      self.marker = next((marker for marker in MARKERS if marker in written), None)
      if self.calls_in(written) != [probe]:
        raise UserError(
          f"We cannot read tool calls as the model's template writes them: {written!r:.200}"
        )

  def opening(self, chat: Sequence[TemplateMessage]) -> str:
    """Returns a chat as text, up to the start of the model's turn."""
    return self._apply(chat, opens=True)

  def reply(self, messages: Sequence[TemplateMessage]) -> str:
    """Returns the text from the end of the model's turn, through `messages`, to its next turn."""
    _, found, rest = self._apply([_ASKED, _ANSWERED, *messages], opens=True).partition(_ANSWER)
    if not found:
      raise UserError("The model's chat template leaves earlier turns out, so it allows only one.")
    return rest

  def calls_in(self, turn: str) -> list[ToolCall]:
    """Returns the tool calls that the text of a turn makes."""
    return parse_calls(turn, self.marker, self._schemas) if self._schemas else []

  def with_calls(self, text: str, calls: Sequence[ToolCall]) -> str:
    """Returns the text of a turn that ends in these calls, as the template writes it."""
    result = TemplateMessage("tool", ("0",))
    written = self._apply(
      [_ASKED, TemplateMessage("assistant", (text,), tuple(calls)), result], opens=True
    )
    return (
      written.removeprefix(self._header).removesuffix(self.reply([result])).removeprefix(self.gap)
    )

  def as_plain_text(self, text: str) -> str:
    """Returns a tool's result in a form that cannot end its turn or start another."""
    for token in (*self._tokenizer.special_tokens, "</tool_response>"):
      text = text.replace(token, f"{token[0]} {token[1:]}") if token[1:] else text
    return text

  def _apply(self, chat: Sequence[TemplateMessage], *, opens: bool) -> str:
    chat = (
      chat if self._knows_tools else _without_tool_roles(chat, self._schemas, self._takes_system)
    )
    messages = [
      ChatMessage(x.role, "", tool_calls=x.tool_calls).as_json()
      | {"content": _content(x.parts, self._tokenizer)}
      for x in chat
    ]
    for message in messages:  # Mistral's template refuses calls and results without such ids.
      message |= {"tool_call_id": _CALL_ID} if message["role"] == "tool" else {}
      for call in message.get("tool_calls", ()):
        call["id"] = _CALL_ID
    # Llama 3.2's template would print today's date, and a resumed run would see new prompts.
    options = {"date_string": "26 Jul 2024"} | self._options
    tools = self._schemas if self._schemas and self._knows_tools else None
    try:
      return self._tokenizer.hf.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=opens, **options
      )
    except jinja2.TemplateError as error:
      raise UserError(f"The model's chat template refused the prompt: {error}") from None


def common_prefix(a: str, b: str) -> str:
  """Returns the text with which both begin."""
  differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
  return a[: next(differences, len(b))]


def _without_tool_roles(
  chat: Sequence[TemplateMessage], schemas: Sequence[Any], takes_system: bool
) -> list[TemplateMessage]:
  """Writes the tools, their calls and their results into ordinary messages."""
  plain: list[TemplateMessage] = []
  for is_result, messages in itertools.groupby(chat, lambda x: x.role == "tool"):
    if is_result:
      plain.append(
        TemplateMessage("user", ("\n".join(_RESULT.format(*x.parts) for x in messages),))
      )
      continue
    for role, parts, calls in messages:
      written = "\n".join(_CALL.format(call.name, call.arguments_json) for call in calls)
      plain.append(TemplateMessage(role, (*parts, "\n" * any(parts) + written) if calls else parts))
  if not schemas:
    return plain
  listed = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
  offer = _OFFER.format(listed, _CALL.format("NAME", "{...}"))
  if not takes_system:
    return [plain[0]._replace(parts=(f"{offer}\n\n", *plain[0].parts)), *plain[1:]]
  if plain[0].role == "system":
    return [TemplateMessage("system", (*plain[0].parts, f"\n\n{offer}")), *plain[1:]]
  return [TemplateMessage("system", (offer,)), *plain]


def plain_text(message: Message, tokenizer: Tokenizer) -> str:
  """Returns a message's text with a placeholder for each image, and without a chat template."""
  if not (processor := tokenizer.processor):
    return _content(message, tokenizer)
  return "".join(part.get("text", processor.placeholder) for part in _content(message, tokenizer))


def tokenised(
  text: str, images: Sequence[Picture], tokenizer: Tokenizer, encode: Callable[[str], np.ndarray]
) -> np.ndarray:
  """Returns the token ids of a text that has a placeholder for each of `images`."""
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
  """Converts a message to what a chat template takes: text, or parts for a vision model."""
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
