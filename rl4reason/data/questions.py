"""Builds a row's prompt: its chat, or its question with any table, hint and images."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rl4reason.data import chats
from rl4reason.data.chats import ChatMessage, is_chat
from rl4reason.data.fields import FieldNames, Fields, Found, look_up, plain_name
from rl4reason.data.images import Picture, as_picture
from rl4reason.data.options import written_list
from rl4reason.data.values import as_passage, as_text, shared_value, unpadded

_PROMPT_ONLY = ("prompt", "query", "question", "problem")  # A chat in any other field is a trace.
_MORE_THAN_A_QUESTION = ("system", "history", "prefill", "images", "image_columns")


class Prompt(NamedTuple):
  """What a row asks, and what the expert of a chat goes on to say."""

  question: str
  images: tuple[Picture, ...] = ()
  history: tuple[ChatMessage, ...] = ()
  prefill: str = ""
  trace: Sequence[ChatMessage] = ()


def read_prompt(fields: Fields, names: FieldNames, folders: Sequence[Path] | None) -> Prompt:
  """Takes the fields of the prompt from a row. Without `folders`, no image is read."""
  found = _question_fields(fields, names)
  name, value = found[0] if found else ("", "")
  if not is_chat(value):
    text = shared_value("question", [(name, as_passage(x)) for name, x in found]) or ""
    question = _in_context(text, name, fields, names) if text else ""
    if not any(map(fields.plan.get, _MORE_THAN_A_QUESTION)):
      return Prompt(question)
    chat, is_trace = [ChatMessage("user", question)], False
  else:
    is_trace = plain_name(name) not in _PROMPT_ONLY
    chat = chats.read_chat(value, folders, is_trace=is_trace)
  if (history := fields.first("history")) is not None:
    earlier = written_list(history) if isinstance(history, str) and history[0] == "[" else history
    if isinstance(earlier, list):
      chat = [*chats.read_history(earlier, folders), *chat]
    else:  # Prose, such as a patient's history.
      chat[-1] = ChatMessage("user", f"{as_text(history)}\n\n{chat[-1].text}")
  if isinstance(system := fields.first("system"), str) and chat[0].role != "system":
    chat.insert(0, ChatMessage("system", as_text(system)))
  chats.split_at_question(chat)  # Refuses a chat without a user.
  history, asked, after = chats.split_at_question(
    chats.share_images(chat, _images(fields, folders))
  )
  if is_trace:
    return Prompt(asked.text, asked.images, history, trace=after)
  prefill = chats.prefill_of(after) or str(fields.first("prefill") or "")
  return Prompt(asked.text, asked.images, history, prefill)


def _question_fields(fields: Fields, names: FieldNames) -> Found:
  """Picks the question's fields. A chat under `prompt` wins, since it was made for training."""
  if not names.question_field and len(fields.plan["question"]) > 1:
    for found in fields.tiers("question"):
      if plain_name(found[0][0]) == "prompt" and is_chat(found[0][1]):
        fields.used.add(found[0][0])
        return found[:1]
  return fields.take("question")


def _in_context(question: str, name: str, fields: Fields, names: FieldNames) -> str:
  """Adds the other fields that the question cannot be answered without."""
  if plain_name(name) == "instruction" and "input" in map(plain_name, fields.values):  # Alpaca
    question = f"{question}\n\n{as_text(look_up(fields.values, 'input'))}".rstrip()
  # It names the function that a row's tests call.
  starter = look_up(fields.values, "starter_code") if fields.plan["starter_code"] else None
  if isinstance(starter, str) and starter.strip() not in question:
    question = f"{question}\n\nStart from this code:\n```python\n{unpadded(starter)}\n```"
  if names.question_field:
    return question
  if preamble := as_text(fields.first("preamble")):
    question = f"{preamble}{'.' * preamble[-1].isalnum()} {question}"
  if (hint := as_text(fields.first("hint"))) and hint not in question:
    question = f"Hint: {hint}\n\n{question}"
  table = fields.first("table")
  if table is not None and (table := _table_text(table)) and table not in question:
    title = as_text(look_up(fields.values, "table_title"))
    question = f"{title}\n{table}\n\n{question}".lstrip()
  tests = fields.values.get("test_list")
  if isinstance(tests, list) and tests and str(tests[0]) not in question:
    # MBPP's questions do not say what the function must be called.
    question = f"{question}\nYour code should pass this test:\n{tests[0]}"
  return question


def _table_text(table: Any) -> str:
  """Returns a table as lines of cells. It may be text, a list of rows, or a dict of columns."""
  if isinstance(table, dict):
    columns = [x for x in table.values() if isinstance(x, list)]
    if "header" in table and "rows" in table:
      table = [table["header"], *table["rows"]]
    elif len(columns) == len(table):
      table = [list(table), *map(list, zip(*columns, strict=False))]
    else:
      table = table.get("table", table)
  if not isinstance(table, list):
    return as_text(table)
  if table and all(isinstance(row, dict) for row in table):
    table = [list(table[0]), *(list(row.values()) for row in table)]
  return "\n".join(
    " | ".join(map(as_text, x)) if isinstance(x, list) else as_text(x) for x in table
  )


def _images(fields: Fields, folders: Sequence[Path] | None) -> list[Picture]:
  if folders is None:
    return []
  found = fields.first("images")
  if found is None:
    found = [value for _, value in fields.take("image_columns")]
  elif isinstance(found, str) and re.match(r"""\[\s*['"]""", found):  # A list in a table's cell.
    found = re.findall(r"""['"]([^'"]+)['"]""", found)
  return [as_picture(x, folders) for x in (found if isinstance(found, list) else [found])]
