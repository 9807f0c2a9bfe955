"""Describes Python functions to a model, finds its calls of them, and runs those calls."""

import contextlib
import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from rl4reason.data.chats import ToolCall
from rl4reason.runtime import background, hosts

MAX_CALLS = 16  # In one turn.
MAX_RESULT_CHARACTERS = 100_000

_TAGGED = re.compile(r"(?s)<tool_call>(.*?)(?:</tool_call>|\Z)")
_BARE = re.compile(r'(?s)\s*(?:<\|python_tag\|>(.*)|(\{\s*"(?:name|type)".*))')
_TYPES = {int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MALFORMED = ToolCall("")


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
  """Returns a function's JSON schema, with any descriptions of arguments from its docstring."""
  from transformers.utils import chat_template_utils as templates

  with contextlib.suppress(templates.DocstringParsingException, templates.TypeHintParsingException):
    return templates.get_json_schema(function)
  named = [
    x
    for x in inspect.signature(function).parameters.values()
    if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
  ]
  parameters = {
    "type": "object",
    "properties": {x.name: {"type": _TYPES.get(x.annotation, "string")} for x in named},
    "required": [x.name for x in named if x.default is x.empty],
  }
  own = {"name": function.__name__, "description": inspect.getdoc(function) or ""}
  return {"type": "function", "function": own | {"parameters": parameters}}


def parse_calls(text: str, *, is_tagged: bool) -> list[ToolCall]:
  """Returns the calls that a turn makes outside its thought. A malformed one has an empty name.

  Args:
    text: the turn.
    is_tagged: whether calls stand between <tool_call> tags, as Qwen writes them. Otherwise a call
      is the whole turn, as Llama 3 writes it.
  """
  text = text.rpartition("</think>")[2].partition("<think>")[0]
  if is_tagged:
    return list(map(_parse_call, _TAGGED.findall(text)))
  return [_parse_call(found[1] or found[2] or "")] if (found := _BARE.match(text)) else []


def run_calls(tools: Sequence[Callable[..., Any]], calls: Sequence[ToolCall]) -> list[str]:
  """Returns each call's result as text, or else what went wrong, for the model to read.

  The primary host runs the calls, and the others wait for its results. A turn's `async def` calls
  run at the same time.
  """
  by_name = {tool.__name__: tool for tool in tools}

  def begin(call: ToolCall) -> Any:
    if call == _MALFORMED:
      return 'Error: a call must be a JSON object with a "name" and a dict of arguments.'
    if call.name not in by_name:
      return f"Error: there is no tool {call.name!r:.60}. The tools are: {', '.join(by_name)}."
    return by_name[call.name](**call.arguments)

  def run() -> list[str]:
    futures = [background.start(_or_error(begin, call)) for call in calls[:MAX_CALLS]]
    results = [_or_error(lambda x: _as_text(x.result()), future) for future in futures]
    return [result[:MAX_RESULT_CHARACTERS] for result in results]

  return hosts.on_primary(run) + [f"Error: a turn may make {MAX_CALLS} calls."] * (
    len(calls) > MAX_CALLS
  )


def _parse_call(text: str) -> ToolCall:
  try:
    call = json.loads(text)
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if isinstance(call["name"], str) and isinstance(arguments, dict):
      return ToolCall(call["name"], json.dumps(arguments))
  except (ValueError, KeyError, AttributeError, RecursionError):
    pass
  return _MALFORMED


def _or_error(function: Callable[[Any], Any], argument: Any) -> Any:
  try:
    return function(argument)
  except (Exception, SystemExit) as error:
    return f"Error: {type(error).__name__}: {error}"


def _as_text(result: Any) -> str:
  text = (
    json.dumps(result, ensure_ascii=False, default=str)
    if isinstance(result, dict | list)
    else str(result)
  )
  return text.encode(errors="replace").decode()  # JSON can spell half of a character.
