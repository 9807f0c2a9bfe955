"""What stands behind the endpoint, and how a request becomes its prompts."""

import abc
import dataclasses
import functools
import json
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import numpy as np

from rl4reason.data.chats import ToolCall
from rl4reason.data.images import Picture, as_picture, pictures_in
from rl4reason.models.attention.packing import common_length
from rl4reason.models.model import Model
from rl4reason.models.tokenizer import Tokenizer
from rl4reason.rollouts.config import TemplateMessage
from rl4reason.sampling.decoding.rows import Drawn
from rl4reason.sampling.endpoint import bodies
from rl4reason.sampling.endpoint.bodies import Body, ChatBody, CompletionBody, Refusal
from rl4reason.sampling.messages import ChatFormat, common_prefix, tokenised

_MOST_CHARACTERS_PER_TOKEN = 32  # A longer text is refused before it is tokenised.


@dataclasses.dataclass(frozen=True, eq=False)
class Prompt:
  """One of a request's prompts.

  Attributes:
    text: as the template wrote it, or "" if the request gave ids.
    tokens: its ids.
    images: those that it has placeholders for, in order.
    chat: the template, if it is a chat.
    messages: that chat.
    forced: the start of a tool call, with which `text` ends if the request demands one.
    preamble: how many of its tokens come before the user's first words, and so recur in others.
  """

  text: str
  tokens: np.ndarray
  images: Sequence[Picture] = ()
  chat: ChatFormat | None = None
  messages: Sequence[TemplateMessage] = ()
  forced: str = ""
  preamble: int = 0


class Policy(abc.ABC):
  """Samples the choices of requests. Its methods run on the library's event loop."""

  def __init__(self, model: Model, name: str, template_kwargs: dict[str, Any] | None) -> None:
    self.model, self.name, self.template_kwargs = model, name, template_kwargs or {}

  @abc.abstractmethod
  def choices(self, prompt: Prompt, body: Body) -> list[AsyncGenerator[Drawn]]:
    """Returns a stream for each of the `n` choices, or raises a `Refusal`."""

  async def score(self, prompt: Prompt) -> Drawn:
    """Returns the log-probabilities of a prompt's own tokens."""
    raise Refusal("echo with logprobs is not supported here.", param="echo")

  def room_after(self, length: int, body: Body) -> int:
    """Returns the most tokens to draw after a prompt, or refuses one that fills the context."""
    context = self.model.decoder.arch.context
    wanted = getattr(body, "max_completion_tokens", None) or body.max_tokens
    if length + (wanted != 0) > context:
      raise self.too_long(f"{length} tokens")
    return min(context if wanted is None else wanted, context - length)

  def too_long(self, size: str) -> Refusal:
    """Returns the error for a prompt that does not fit, in the words that frameworks look for."""
    context = self.model.decoder.arch.context
    return Refusal(
      f"This model's maximum context length is {context} tokens, and the prompt has {size}.",
      code="context_length_exceeded",
    )

  def prompts_of(self, body: Body) -> list[Prompt]:
    """Returns a request's prompts, or raises a `Refusal` or a `UserError`."""
    if isinstance(body, ChatBody):
      return [self._chat_prompt(body)]
    assert isinstance(body, CompletionBody)
    if len(body.prompt) * body.n > bodies.MAX_CHOICES:
      raise Refusal(f"A request may have {bodies.MAX_CHOICES} choices in all.", param="prompt")
    start, prompts = self.model.tokenizer.hf.bos_token, []
    for given in body.prompt:
      if isinstance(given, str):
        has_start = bool(start and given.startswith(start))
        prompts.append(Prompt(given, self.encode(given, adds_start=not has_start)))
      else:
        prompts.append(Prompt("", np.array(given, np.int64)))
      if not 0 <= prompts[-1].tokens.max(initial=-1) < self.model.decoder.arch.vocab_size:
        raise Refusal("A prompt is empty, or has an id outside the vocabulary.", param="prompt")
    return prompts

  def encode(
    self, text: str, images: Sequence[Picture] = (), *, adds_start: bool = False
  ) -> np.ndarray:
    """Returns the token ids of a text that has a placeholder for each of `images`."""
    tokenizer, context = self.model.tokenizer, self.model.decoder.arch.context
    if len(text) > _MOST_CHARACTERS_PER_TOKEN * context:
      raise self.too_long(f"{len(text)} characters")
    encode = functools.partial(tokenizer.encode, add_special_tokens=adds_start)
    return tokenised(text, images, tokenizer, encode)

  def _chat_prompt(self, body: ChatBody) -> Prompt:
    schemas = [tool.model_dump(exclude_none=True) for tool in body.tools]
    for schema in schemas:
      schema["function"].setdefault("parameters", {"type": "object", "properties": {}})
    settings = json.dumps([self.template_kwargs | body.chat_template_kwargs, schemas])
    chat = _chat_format(_ByIdentity(self.model.tokenizer), settings)
    messages = [_template_message(message, chat) for message in body.messages]
    forced = _forced_start(body, chat)
    text, images = (
      chat.opening(messages) + forced,
      [x for y in messages for x in pictures_in(y.parts)],
    )
    tokens = self.encode(text, images)
    self.room_after(len(tokens), body)
    for image in images:  # A damaged one must fail here, and not in the batch that others share.
      image.load()
    system = [x for x in messages[:1] if x.role == "system" and not pictures_in(x.parts)]
    start = common_prefix(text, chat.opening([*system, TemplateMessage("user", ("\0",))]))
    preamble = common_length(tokens[:-1], self.encode(start))
    return Prompt(text, tokens, images, chat, messages, forced, preamble)


class _ByIdentity:
  def __init__(self, tokenizer: Tokenizer) -> None:
    self.tokenizer = tokenizer

  def __hash__(self) -> int:
    return id(self.tokenizer)

  def __eq__(self, other: Any) -> bool:
    return self.tokenizer is other.tokenizer


@functools.lru_cache(32)
def _chat_format(key: _ByIdentity, settings: str) -> ChatFormat:
  if not key.tokenizer.hf.chat_template:
    raise Refusal("The model has no chat template. Use /v1/completions.")
  return ChatFormat(key.tokenizer, *json.loads(settings))


def _template_message(message: bodies.ChatMessage, chat: ChatFormat) -> TemplateMessage:
  content = message.content or [bodies.TextPart(type="text", text="")]
  if message.role == "tool":
    if not all(isinstance(part, bodies.TextPart) for part in content):
      raise Refusal("A tool's result must be text.", param="messages")
    texts = (part.text for part in content if isinstance(part, bodies.TextPart))
    return TemplateMessage("tool", (chat.as_plain_text("".join(texts)),))
  parts = [
    x.text if isinstance(x, bodies.TextPart) else as_picture(x.image_url.url) for x in content
  ]
  calls = [
    ToolCall(x.function.name, x.function.arguments or "{}") for x in message.tool_calls or ()
  ]
  try:
    if not all(isinstance(call.arguments, dict) for call in calls):
      raise ValueError
  except (ValueError, RecursionError):
    raise Refusal("A tool call's arguments must be a JSON object.", param="messages") from None
  role = "system" if message.role == "developer" else message.role
  return TemplateMessage(role, tuple(parts), tuple(calls))


def _forced_start(body: ChatBody, chat: ChatFormat) -> str:
  """Returns the common start of the calls that `tool_choice` allows, if it demands one."""
  if body.tool_choice in ("auto", "none"):
    return ""
  names = [tool.function.name for tool in body.tools]
  wanted = names if isinstance(body.tool_choice, str) else [body.tool_choice.function.name]
  if not wanted or wanted[0] not in names:
    raise Refusal("tool_choice needs a tool that is in tools.", param="tool_choice")
  calls = (ToolCall(name, arguments) for name in wanted for arguments in ("{}", '{"x": 1}'))
  return functools.reduce(common_prefix, (chat.with_calls("", [call]) for call in calls)).rstrip()
