"""How a question becomes a prompt, how tokens are drawn, and when a response ends."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from rl4reason.data.chats import (
  ChatMessage,
  ToolCall,
  parse_templated,
  prefill_of,
  split_at_question,
  with_images,
)
from rl4reason.data.example import Example
from rl4reason.data.images import Message
from rl4reason.runtime.defaults import auto, fill_unset, is_auto
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural, NonNegative, Positive, Rule, Share

_SLOT = "{question}"
_NAMED = {
  "raw": _SLOT,
  # Qwen2.5-Math's, which evaluations use for base models too.
  "math": "<|im_start|>system\nPlease reason step by step, and put your final answer within "
  "\\boxed{}.<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n",
}

_DraftLength = Annotated[int, Rule("from 0 to 15", lambda n: 0 <= n < 16)]
_GROWTH = (1, 4, 16, 32)


class TemplateMessage(NamedTuple):
  """A message that is ready for a chat template, with its images in their places."""

  role: str
  parts: Message
  tool_calls: tuple[ToolCall, ...] = ()


@dataclasses.dataclass(slots=True)
class PromptConfig:
  """How an example becomes a prompt."""

  # "chat" (the model's own), "math", "raw", or text that holds {question}.
  template: str = auto("chat")
  system: str | None = None  # A chat's system message. None leaves the row's, or the template's.
  instruction: str = auto("")  # Follows every question. By default it asks for the answer format.
  prefill: str = auto("")  # Starts the model's turn.
  tools: Sequence[Callable[..., Any]] = ()  # Functions that the model may call.
  template_kwargs: dict[str, Any] | None = None  # For the chat template, such as enable_thinking.

  def inherit(self, trained_with: Mapping[str, Any]) -> None:
    """Takes the unset fields from a training run's prompt, unless another template was chosen."""
    if is_auto(self.template) and not self.tools and (names := trained_with.get("prompt.tools")):
      raise UserError(
        f"The model was trained with the tools {', '.join(map(str, names))}, which are not stored. "
        "Give them again, as with `eval --config`, or choose --template=chat to go without."
      )
    if is_auto(self.template) or self.template == trained_with.get("prompt.template"):
      own = {key.removeprefix("prompt."): x for key, x in trained_with.items()}
      fill_unset(self, [field.name for field in dataclasses.fields(self)], own)

  def check(self) -> None:
    if self.template not in ("chat", *_NAMED) and _SLOT not in self.template:
      raise UserError(f"A template is chat, math, raw or text with {_SLOT}, not {self.template!r}.")
    if self.system is not None and self.template != "chat":
      raise UserError("A system message needs the chat template; put it in your own template.")
    if (self.tools or self.template_kwargs) and self.template != "chat":
      raise UserError("prompt.tools and prompt.template_kwargs need the chat template.")
    names = [getattr(tool, "__name__", "") for tool in self.tools]
    if len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
      raise UserError(f"prompt.tools needs named functions whose names differ, not {names}.")

  def chat(
    self, example: Example, message: Message | None = None
  ) -> tuple[list[TemplateMessage], str]:
    """Returns the messages that a chat template is given, and the example's own prefill.

    Args:
      example: its history comes first. A question that some chat template has already written is
        taken apart, so that it is not wrapped twice.
      message: replaces the example's question.
    """
    history, prefill = tuple(example.history), example.prefill
    if message is None and (written := parse_templated(example.question)):
      earlier, asked, after = split_at_question(written)
      history, message = history + earlier, with_images(asked.text, example.images)
      prefill = prefill_of(after) + prefill
    if self.system is not None:
      history = (ChatMessage("system", self.system), *(x for x in history if x.role != "system"))
    chat = [TemplateMessage(x.role, x.parts(), x.tool_calls) for x in history]
    return [
      *chat,
      TemplateMessage("user", (*(message or example.message()), self.instruction)),
    ], prefill

  def fill(self, question: str, history: Sequence[ChatMessage] = ()) -> str:
    """Returns the prompt under any template but "chat". `str.format` would trip over LaTeX.

    The raw template puts a history in front of the question. The others take the place of a system
    message, and have no room for earlier turns.
    """
    if self.template == "raw":
      question = "\n\n".join([*(message.text for message in history), question])
    elif any(message.role != "system" for message in history):
      raise UserError(
        f"The chat that ends in {question!r:.60} has earlier turns. Use the chat template."
      )
    if self.template == "math" and parse_templated(question):
      return question + self.prefill
    template = _NAMED.get(self.template, self.template)
    return template.replace(_SLOT, question + self.instruction) + self.prefill


@dataclasses.dataclass(slots=True)
class SamplingConfig:
  """The distribution that tokens are drawn from, and the limits on a response."""

  max_new_tokens: Count = 256  # Sampled tokens of a row; a forced prefix is not counted.
  temperature: NonNegative = auto(1.0)  # 0 is greedy, and the default of evolution strategies.
  top_k: Natural = 0
  top_p: Share = 1.0
  stop: Sequence[Annotated[str, Rule("not empty", bool)]] = ()
  ignore_stop_tokens: bool = False  # For benchmarks that need rows of a fixed length.
  max_rows: Count = auto(128)  # Decoded at once on a data shard. Affects memory and speed only.
  max_turn_tokens: Count | None = None  # Sampled in one turn. `max_new_tokens` is for all turns.
  max_observation_tokens: Count = auto(8192)  # In all of a row's replies, with their images.
  draft_tokens: _DraftLength | None = None  # 0 turns drafts off. None chooses for the devices.
  max_concurrent: Count = 256  # Rollouts that are open at once, with their tools or environments.
  call_seconds: Positive = 600.0  # The time limit on a call of a tool, an environment or an agent.


# These keys of a `SamplingConfig` change no sample.
SPEED_KEYS = ("max_rows", "max_concurrent", "call_seconds", "draft_tokens")


def evaluation_sampling() -> SamplingConfig:
  """Returns how responses are drawn for pass@k, with settings that nobody has chosen."""
  return SamplingConfig(auto(1024), auto(0.6), auto(0), auto(0.95))


def token_limits(config: SamplingConfig) -> list[int]:
  """Returns the limits to try in turn. One that nobody chose grows while it cuts a response off."""
  first = int(config.max_new_tokens)
  return [first * x for x in _GROWTH] if is_auto(config.max_new_tokens) else [first]
