"""Chats as data files hold them, and the markers that place images in a text."""

import re
from collections.abc import Sequence
from typing import Any

from rl4reason.data.images import Message, Picture
from rl4reason.data.values import as_text
from rl4reason.runtime.errors import UserError

MARKER = "<image>"
_MARKERS = re.compile(r"<image[ _]?(\d{0,4})>")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_chat(value: Any) -> bool:
  return isinstance(value, list) and all(
    isinstance(x, dict) and ("role" in x or {"from", "value"} <= x.keys()) for x in value
  )


def turns_of(chat: Sequence[dict[str, Any]], role: str) -> list[str]:
  """All that `role` says, with a marker for each image."""
  return [_text(x.get("content", x.get("value"))) for x in chat if _role(x) == role]


def said(value: Any, role: str) -> str:
  """Text as it is; of a chat, the assistant's last turn or anyone else's first."""
  if not is_chat(value):
    return as_text(value)
  return (turns_of(value, role) or [""])[-1 if role == "assistant" else 0]


def exchanges(chat: Sequence[dict[str, Any]]) -> list[tuple[str, str]]:
  """Each of the assistant's turns but the last, with the user's reply."""
  roles = [role for role in map(_role, chat) if role != "system"]
  if roles.count("user") > 1 or roles.count("assistant") > 1:
    if roles != ["user", "assistant"] * (len(roles) // 2):
      raise UserError(
        "a chat of several turns must go from user to assistant in turn, and end with the assistant"
      )
    return list(zip(turns_of(chat, "assistant"), turns_of(chat, "user")[1:], strict=False))
  return []


def with_images(text: str, images: Sequence[Picture]) -> Message:
  """`<image>` stands for the next image, and `<image2>` for the second. The others go first."""
  if not images:
    return (text,)
  left, parts = dict(enumerate(images, 1)), list[str | Picture]()
  for n, piece in enumerate(_MARKERS.split(text)):
    if n % 2 == 0:
      parts.append(piece)
    elif (number := int(piece) if piece else min(left, default=0)) in left:
      parts.append(left.pop(number))
  return (*left.values(), *filter(None, parts))


def _role(turn: dict[str, Any]) -> str:
  role = str(turn.get("role", turn.get("from")))
  return _SHAREGPT_ROLES.get(role, role)


def _text(content: Any) -> str:
  if not (isinstance(content, list) and all(isinstance(x, dict) for x in content)):
    return as_text(content)
  return "".join(
    MARKER if "image" in str(x.get("type")) else str(x.get("text") or "") for x in content
  )
