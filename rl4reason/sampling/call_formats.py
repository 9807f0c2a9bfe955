"""Finds tool calls in a model's text, in each form that a chat template writes them."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rl4reason.data.chats import ToolCall

MALFORMED = ToolCall("")
# What starts a call for Qwen and Granite, for OLMo, and for Mistral. Llama 3 has no marker.
MARKERS = "<tool_call>", "<function_calls>", "[TOOL_CALLS]"

_TAGGED = re.compile(r"(?s)<tool_call>(.*?)(?:</tool_call>|\Z)")
_IN_PYTHON = re.compile(r"(?s)<function_calls>(.*?)(?:</function_calls>|\Z)")
_BARE = re.compile(r'(?s)\s*(?:<\|python_tag\|>(.*)|(\{\s*"(?:name|type)".*))')
_FUNCTION = re.compile(r"(?s)\s*<function=([^>]*)>(.*)</function>\s*")
_PARAMETER = re.compile(r"(?s)<parameter=([^<>]*)>\n?(.*?)\n?(?:</parameter>|\Z)")
_CONSTANTS = {"true": True, "false": False, "null": None}
_UNREADABLE = (
  ValueError,
  KeyError,
  TypeError,
  AttributeError,
  SyntaxError,
  RecursionError,
  MemoryError,
)


def parse_calls(text: str, marker: str | None, schemas: Sequence[Any] = ()) -> list[ToolCall]:
  """Returns the calls that a turn makes outside its thought. One that is unreadable is `MALFORMED`.

  Args:
    text: the turn.
    marker: the one of `MARKERS` that the model's template uses. With None, the turn is a call.
    schemas: the tools' JSON schemas. They give the types of arguments that are bare text.
  """
  text = text.rpartition("</think>")[2].partition("<think>")[0]
  if marker == "<tool_call>":
    read = _from_tags if "<function=" in text else _from_json
    return [call for x in _TAGGED.findall(text) for call in _safely(read, x, schemas)]
  if marker == "<function_calls>":
    return [call for x in _IN_PYTHON.findall(text) for call in _safely(_from_python, x, schemas)]
  if marker:
    return [call for x in text.split(marker)[1:] for call in _safely(_from_list, x, schemas)]
  found = _BARE.match(text)
  return _safely(_from_json, found[1] or found[2] or "", schemas) if found else []


def _safely(read: Any, text: str, schemas: Sequence[Any]) -> list[ToolCall]:
  try:
    pairs = read(text, schemas)
    if pairs and all(isinstance(name, str) and isinstance(x, dict) for name, x in pairs):
      return [ToolCall(name, json.dumps(arguments)) for name, arguments in pairs]
  except _UNREADABLE:
    pass
  return [MALFORMED]


def _pair(call: Mapping[str, Any]) -> tuple[Any, Any]:
  arguments = call.get("arguments", call.get("parameters", {}))
  return call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments


def _from_json(text: str, _: Any) -> list[Any]:
  return [_pair(json.loads(text))]


def _from_list(text: str, _: Any) -> list[Any]:
  """Reads Mistral's calls: a JSON list of them, or NAME[ARGS] and then the arguments."""
  if text.lstrip().startswith("["):
    return list(map(_pair, json.loads(text)))
  name, _, arguments = text.partition("[ARGS]")
  return [(name.partition("[CALL_ID]")[0].strip(), json.loads(arguments))]


def _from_tags(text: str, schemas: Sequence[Any]) -> list[Any]:
  """Reads Qwen3.5's call, in which a text argument has no quotation marks."""
  if not (found := _FUNCTION.fullmatch(text)):
    return _from_json(text, schemas)
  own = (x["function"]["parameters"] for x in schemas if x["function"]["name"] == found[1])
  types, arguments = next(own, dict[str, Any]()).get("properties", {}), {}
  for name, value in _PARAMETER.findall(found[2]):
    is_text = "string" in types.get(name, {}).get("type", "string")
    arguments[name] = value if is_text else _literal(ast.parse(value.strip(), mode="eval").body)
  return [(found[1], arguments)]


def _from_python(text: str, _: Any) -> list[Any]:
  """Reads OLMo's calls, which look like Python. They are parsed, and never run."""
  calls: list[Any] = [statement.value for statement in ast.parse(text.strip()).body]  # type: ignore[attr-defined]
  if any(call.args for call in calls):
    return []
  return [(x.func.id, {word.arg: _literal(word.value) for word in x.keywords}) for x in calls]


class _JsonConstants(ast.NodeTransformer):
  def visit_Name(self, node: ast.Name) -> ast.Constant:
    return ast.Constant(_CONSTANTS[node.id])


def _literal(node: ast.expr) -> Any:
  """Returns the value of a literal that is spelt as in JSON or as in Python."""
  return ast.literal_eval(_JsonConstants().visit(node))
