"""Chat messages, read from the forms that data files hold, and the markers that place images."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

from rl4reason.data.images import Message, Picture, as_picture
from rl4reason.data.values import as_passage, as_text, written_data
from rl4reason.runtime.errors import UserError

MARKER = "<image>"
_MARKERS = re.compile(r"<image[ _]?(\d{0,4})>")
_ROLES = {
  **dict.fromkeys(["system", "developer"], "system"),
  **dict.fromkeys(["user", "human", "prompter"], "user"),
  **dict.fromkeys(["assistant", "gpt", "model", "bot", "function_call"], "assistant"),
  **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
}
_THOUGHT = re.compile(r"(?i)think|thought|reasoning")  # In the name of a message's key or part.
_WRITTEN_CHAT = re.compile(r"""(?s)\[\s*\{(?=.*?['"](?:role|from)['"]\s*:).*\}\s*\]\s*""")
_IMAGE_KEYS = ("image", "image_url", "url", "path")
# A turn's start and its end, as ChatML and Llama 3 write them.
_TURN_START = re.compile(r"<\|im_start\|>(\w+)\n?|<\|start_header_id\|>(\w+)<\|end_header_id\|>\s*")
_TURN_END = re.compile(r"(<\|im_end\|>|<\|eot_id\|>)\s*\Z")


@dataclasses.dataclass(frozen=True, slots=True)
class ToolCall:
  """A model's request to run a tool."""

  name: str
  arguments_json: str = "{}"

  @property
  def arguments(self) -> Any:
    """The arguments by name."""
    return json.loads(self.arguments_json)


@dataclasses.dataclass(frozen=True, slots=True)
class ChatMessage:
  """One message of a chat."""

  role: str  # "system", "user", "assistant" or "tool".
  text: str  # It may hold markers for its images.
  images: tuple[Picture, ...] = ()
  tool_calls: tuple[ToolCall, ...] = ()
  is_trace: bool = False  # Whether it is an expert's turn, which SFT trains on.

  def parts(self) -> Message:
    """Returns the text and the images, in the order in which the model sees them."""
    return with_images(self.text, self.images)

  def as_json(self) -> dict[str, Any]:
    """Returns the message as chat templates and OpenAI's API take it, without its images."""
    calls = [
      {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
      for call in self.tool_calls
    ]
    return {"role": self.role, "content": self.text} | ({"tool_calls": calls} if calls else {})


def is_chat(value: Any) -> TypeGuard[list[Any]]:
  """Returns whether `value` is a list of messages, in OpenAI's form or in ShareGPT's."""
  return isinstance(value, list) and all(map(is_message, value))


def is_message(value: Any) -> bool:
  """Returns whether `value` is one message, in OpenAI's form or in ShareGPT's."""
  return isinstance(value, dict) and ("role" in value or value.get("from") in list(_ROLES))


def written_chat(text: str) -> list[Any] | None:
  """Returns the messages that a text spells out, as a table's cell does, or None for other text."""
  if not _WRITTEN_CHAT.fullmatch(text):
    return None
  # pandas prints an array of messages with line breaks in place of the commas.
  chat = written_data(re.sub(r"(?<=\})\n (?=\{')", ",", text))
  if isinstance(chat, str):
    raise UserError(f"the chat {text!r:.60} is not valid JSON")
  return chat if is_chat(chat) else None


def read_chat(
  chat: Sequence[Mapping[str, Any]], folders: Sequence[Path] | None, *, is_trace: bool
) -> list[ChatMessage]:
  """Reads a list of messages, with the images that lie inside them.

  Args:
    chat: what `is_chat` accepts.
    folders: where images' relative paths start from. With None, no image is read.
    is_trace: whether the assistant's turns are an expert's. One with a `weight` of 0 never is.
  """
  return [_read_message(message, folders, is_trace) for message in chat]


def read_history(value: Any, folders: Sequence[Path] | None) -> list[ChatMessage]:
  """Reads a row's `history`: a list of messages, or Alpaca's pairs of a question and a response."""
  if is_chat(value):
    return read_chat(value, folders, is_trace=False)
  pairs = value if isinstance(value, list) else []
  if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
    raise UserError("a history is a list of messages, or of [question, response] pairs")
  return [
    ChatMessage(role, as_text(text), is_trace=role == "assistant")
    for pair in pairs
    for role, text in zip(("user", "assistant"), pair, strict=True)
  ]


def parse_templated(text: str) -> list[ChatMessage]:
  """Returns the messages of a prompt that a chat template has already written, or else none."""
  pieces = _TURN_START.split(text.removeprefix("<|begin_of_text|>")) if "<|" in text else [text]
  roles = [chatml or llama for chatml, llama in zip(pieces[1::3], pieces[2::3], strict=True)]
  if pieces[0].strip() or "user" not in roles or not all(role in _ROLES for role in roles):
    return []
  texts = [_TURN_END.sub("", piece) for piece in pieces[3::3]]
  return [ChatMessage(_ROLES[role], text) for role, text in zip(roles, texts, strict=True)]


def split_at_question(
  chat: Sequence[ChatMessage],
) -> tuple[tuple[ChatMessage, ...], ChatMessage, list[ChatMessage]]:
  """Returns the messages before the user's last one, that message, and those after it."""
  asked = [index for index, message in enumerate(chat) if message.role == "user"]
  if not asked:
    raise UserError("the chat has no message from the user")
  return tuple(chat[: asked[-1]]), chat[asked[-1]], list(chat[asked[-1] + 1 :])


def prefill_of(after_question: Sequence[ChatMessage]) -> str:
  """Returns the start of the response that a prompt ends with, if it ends with one."""
  if len(after_question) > 1 or any(x.role != "assistant" or x.tool_calls for x in after_question):
    raise UserError("a prompt must end with the user's message, or with the start of the response")
  return after_question[0].text if after_question else ""


def share_images(chat: Sequence[ChatMessage], images: Sequence[Picture]) -> list[ChatMessage]:
  """Deals a row's images out to the messages that mark them.

  Any that no message marks go to the first message that the response is trained or graded on.
  """
  counts = [x.text.count(MARKER) - len(x.images) if x.role != "assistant" else 0 for x in chat]
  counts = [max(count, 0) for count in counts]
  if not images or (not any(counts) and any(message.images for message in chat)):
    return list(chat)
  users = [index for index, message in enumerate(chat) if message.role == "user"]
  if sum(counts[users[0] + 1 :]) and sum(counts) > len(images):
    raise UserError(f"the chat marks {sum(counts)} images, and the row has {len(images)}")
  opening = next((i for i in users if any(x.is_trace for x in chat[i + 1 : i + 2])), users[-1])
  counts[opening] += max(0, len(images) - sum(counts))
  left, shared = list(images), []
  for message, count in zip(chat, counts, strict=True):
    shared.append(dataclasses.replace(message, images=(*message.images, *left[:count])))
    del left[:count]
  return shared


def with_images(text: str, images: Sequence[Picture]) -> Message:
  """Returns `text` with its images in place of their markers, and any unmarked ones in front.

  `<image>` stands for the next image, and `<image2>` for the second.
  """
  if not images:
    return (text,)
  left, parts = dict(enumerate(images, 1)), list[str | Picture]()
  for n, piece in enumerate(_MARKERS.split(text)):
    if n % 2 == 0:
      parts.append(piece)
    elif (number := int(piece) if piece else min(left, default=0)) in left:
      parts.append(left.pop(number))
  return (*left.values(), *filter(None, parts))


def _read_message(
  message: Mapping[str, Any], folders: Sequence[Path] | None, is_trace: bool
) -> ChatMessage:
  speaker = str(message.get("role") or message.get("from")).casefold()
  if speaker not in _ROLES:
    raise UserError(f"a message has the role {speaker!r:.30}, not system, user, assistant or tool")
  role, content = _ROLES[speaker], message.get("content", message.get("value"))
  calls = message.get("tool_calls") or []
  if speaker == "function_call":
    content, calls = "", _from_json(content)
  if role == "tool" and isinstance(content, dict):
    content = json.dumps(content, ensure_ascii=False)
  text, images = _read_content(content, folders)
  if thought := _thought_in(message) if role == "assistant" else "":
    text = f"<think>\n{thought}\n</think>\n\n{text}"
  elif role == "assistant" and not is_trace and isinstance(content, str):
    text = content  # A prefill may end in a line break.
  is_masked = any(message.get(key) in (0, "0") for key in ("weight", "loss", "train", "training"))
  tool_calls = tuple(map(_read_call, calls if isinstance(calls, list) else [calls]))
  return ChatMessage(
    role, text, images, tool_calls, is_trace and role == "assistant" and not is_masked
  )


def _thought_in(message: Mapping[str, Any]) -> str:
  """Returns the thought that a message keeps apart from its text, under whichever key."""
  texts = (x for key, x in message.items() if isinstance(x, str) and _THOUGHT.search(key))
  return max(texts, key=len, default="").strip()


def _read_content(content: Any, folders: Sequence[Path] | None) -> tuple[str, tuple[Picture, ...]]:
  """Returns a message's text, with a marker for each image, and the images that it holds."""
  if not isinstance(content, list):
    return as_passage(content), ()
  texts, images = [], []
  for part in content:
    part = part if isinstance(part, dict) else {"text": as_text(part)}
    kind = str(part.get("type") or ("text" if part.get("text") is not None else "image"))
    if _THOUGHT.search(kind):
      texts.append(f"<think>\n{_thought_in(part) or as_text(part.get('text'))}\n</think>\n\n")
    elif "text" in kind:
      texts.append(str(part.get("text") or part.get("value") or ""))
    elif "image" in kind:
      found = (part[key] for key in (*_IMAGE_KEYS, "value") if part.get(key) is not None)
      source = next(found, None)
      source = source.get("url", source) if isinstance(source, dict) else source
      images += [] if source is None or folders is None else [as_picture(source, folders)]
      texts.append(MARKER * (folders is not None))
    else:
      raise UserError(f"a message holds {kind!r:.30}, and only text and images can be read")
  return "".join(texts), tuple(images)


def _read_call(call: Any) -> ToolCall:
  call = (call.get("function") or call) if isinstance(call, dict) else call
  if not isinstance(call, dict) or not isinstance(call.get("name"), str):
    raise UserError(f"a tool call needs a name and arguments, unlike {call!r:.60}")
  arguments = _from_json(call.get("arguments") or call.get("parameters") or {})
  return ToolCall(call["name"], json.dumps(arguments, ensure_ascii=False, default=str))


def _from_json(value: Any) -> Any:
  try:
    return json.loads(value) if isinstance(value, str) else value
  except (ValueError, RecursionError):
    raise UserError(f"the tool call {value!r:.60} is not valid JSON") from None
