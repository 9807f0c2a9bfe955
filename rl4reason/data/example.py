"""One problem, and how problems are told apart."""

import dataclasses
import hashlib
import string
import typing
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rl4reason.data import chats
from rl4reason.data.chats import ChatMessage, ToolCall, with_images
from rl4reason.data.images import Message, as_message, as_picture
from rl4reason.runtime.errors import UserError

_UNWRITTEN = str.maketrans("", "", string.whitespace + "$\\")


@dataclasses.dataclass(frozen=True, slots=True)
class Turn:
  """One of the model's turns, or an expert's, with the reply to it."""

  text: str
  # Text and images, or each tool's result. An expert's turn without one gets the environment's.
  reply: Message = ()
  tool_calls: tuple[ToolCall, ...] = ()
  replied_by: Literal["user", "tool"] = "user"

  def __post_init__(self) -> None:
    object.__setattr__(self, "reply", as_message(self.reply))


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
  """A problem. Its prompt is any `history`, then the question, then any `prefill`.

  A list of messages in place of `question` fills in all three. `from_chat` is its typed form.
  """

  question: str  # The user's last message, with its options if it has any.
  answer: str = ""  # For multiple choice, the labels of the right options. It may be empty.
  solution: str | None = None  # Worked steps that end in the answer.
  _: dataclasses.KW_ONLY
  images: Sequence[Any] = ()  # Paths, bytes, PIL images or arrays; each becomes a `Picture`.
  history: Sequence[ChatMessage] = ()  # The messages before the question, with any system message.
  prefill: str = ""  # Text that every response to this question starts with.
  earlier_turns: Sequence[Turn] = ()  # The expert's, if `solution` is the last of several.
  alternatives: tuple[str, ...] = ()  # Other answers that are right too.
  options: Mapping[str, str] | None = None  # By label.
  level: int | float | str | None = None
  subject: str | None = None
  extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # A row's other fields.
  # Where it was read from, such as "train.jsonl, line 12".
  origin: str = dataclasses.field(default="", compare=False)
  # The names of its row's fields as one tuple, and then their values. A dict would be far larger.
  cells: tuple[Any, ...] = dataclasses.field(default=(), compare=False, repr=False)

  def __post_init__(self) -> None:
    if not isinstance(self.images, tuple) or self.images:
      images = self.images if isinstance(self.images, list | tuple) else [self.images]
      object.__setattr__(self, "images", tuple(map(as_picture, images)))
    if isinstance(self.question, list) and chats.is_chat(self.question):
      chat = chats.read_chat(self.question, (), is_trace=False)
      history, asked, after = chats.split_at_question(chats.share_images(chat, self.images))
      values = {"question": asked.text, "images": asked.images, "history": history}
      for name, value in (values | {"prefill": chats.prefill_of(after)}).items():
        object.__setattr__(self, name, value)

  @classmethod
  def from_chat(
    cls, messages: Sequence[Mapping[str, Any]], answer: str = "", **fields: Any
  ) -> "Example":
    """Returns an example whose prompt is these messages. A closing assistant's is the prefill."""
    chat = list(messages)
    if not chat or not chats.is_chat(chat):
      raise UserError(f"A chat is a list of dicts with a role and a content, not {messages!r:.80}.")
    return cls(typing.cast(str, chat), answer, **fields)

  def message(self) -> Message:
    """Returns the question with its images."""
    return with_images(self.question, self.images)

  def chat(self) -> list[dict[str, Any]]:
    """Returns the prompt as a list of messages, with markers in place of its images."""
    messages = [*self.history, ChatMessage("user", self.question)]
    messages += [ChatMessage("assistant", self.prefill)] if self.prefill else []
    return [message.as_json() for message in messages]

  def row(self) -> dict[str, Any]:
    """Returns its fields as its data set has them, or for one made in code, as a file would."""
    if self.cells:
      return dict(zip(self.cells[0], self.cells[1:], strict=True))
    return {
      "question": self.question,
      "answer": self.answer,
      "solution": self.solution,
      **self.extra,
    }

  def from_first_turn(self) -> "Example":
    """Returns the example with the expert's turns of its history moved into `earlier_turns`.

    That is how SFT and environments see a chat: the question is the one that the expert began with.
    """
    chat = [*self.history, ChatMessage("user", self.question, tuple(self.images))]
    start = len(chat) - 1
    for index in reversed(range(start)):
      if chat[index].role == "user" and chat[index + 1].is_trace:
        start = index
      elif not chat[index].is_trace and chat[index].role != "tool":
        break
    if start == len(chat) - 1:
      return self
    first, turns = chat[start], (*turns_of(chat[start + 1 :]), *self.earlier_turns)
    changes = {"question": first.text, "images": first.images, "history": tuple(chat[:start])}
    return dataclasses.replace(self, **changes, earlier_turns=turns)  # type: ignore[arg-type]

  def __str__(self) -> str:
    question = self.question if len(self.question) <= 120 else self.question[:117] + "..."
    return f"{self.origin} ({question!r})" if self.origin else repr(question)

  def details(self) -> dict[str, Any]:
    """Returns those of the optional fields that it has, as JSON data."""
    values = {
      "history": [message.as_json() for message in self.history] or None,
      "prefill": self.prefill or None,
      "alternatives": list(self.alternatives) or None,
      "options": self.options,
      "level": self.level,
      "subject": self.subject,
      "image_keys": self._image_keys(),
    }
    return {name: value for name, value in values.items() if value is not None}

  def fingerprint(self) -> str:
    """Returns a digest of the question, the turns before it and the images.

    Case, spacing, $ signs and the system message do not count.
    """
    text = "".join(x.text for x in self.history if x.role != "system") + self.question
    text = unicodedata.normalize("NFKC", text).casefold().translate(_UNWRITTEN).rstrip(".?")
    return hashlib.sha256(f"{text}{self._image_keys() or ''}".encode(errors="replace")).hexdigest()[
      :16
    ]

  def _image_keys(self) -> Any:
    """Returns the keys of the images, which stored generations keep in place of the pixels."""
    images = [*(image for message in self.history for image in message.images), *self.images]
    return [image.key for image in images] or self.extra.get("image_keys")


def turns_of(chat: Sequence[ChatMessage]) -> list[Turn]:
  """Pairs each of the assistant's messages with the user's reply, or with its tools' results."""
  starts, turns = [i for i, message in enumerate(chat) if message.role == "assistant"], []
  for start, end in zip(starts, [*starts[1:], len(chat)], strict=False):
    own, replies = chat[start], chat[start + 1 : end]
    roles = [message.role for message in replies]
    if starts[0] or (roles != ["user"] and set(roles) != {"tool"}):
      raise UserError("in a trace, the user or a tool must answer each of the assistant's turns")
    if roles == ["user"]:
      turns.append(Turn(own.text, replies[0].parts(), own.tool_calls))
    else:
      turns.append(Turn(own.text, tuple(x.text for x in replies), own.tool_calls, "tool"))
  return turns


def label_key(label: object) -> str:
  """Returns the same text for labels that differ only in case, spacing or Unicode form."""
  return " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
