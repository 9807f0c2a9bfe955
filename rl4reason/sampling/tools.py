"""Describes Python functions to a model, and runs its calls of them."""

import concurrent.futures
import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

from rl4reason.data.chats import ToolCall
from rl4reason.runtime import hosts, threads
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.call_formats import MALFORMED

MAX_CALLS = 16  # In one turn.
MAX_RESULT_CHARACTERS = 100_000

_TYPES = {int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
# What a sound tool raises for arguments that it cannot use, such as a calculator for "1 / 0".
_BAD_ARGUMENTS = (
  *(ValueError, TypeError, LookupError, ArithmeticError, SyntaxError, NameError, AttributeError),
  *(AssertionError, RecursionError, FileNotFoundError),
)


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


class ToolResult(str):
  """What a call gives the model to read. `outcome` says how it ended."""

  outcome: Literal["ok", "refused", "failed"] = "ok"  # A bad call, or a tool that broke down.

  @classmethod
  def of_error(cls, text: str, outcome: Literal["refused", "failed"] = "refused") -> "ToolResult":
    result = cls(f"Error: {text}"[:MAX_RESULT_CHARACTERS])
    result.outcome = outcome
    return result


def run_calls(tools: Sequence[Callable[..., Any]], calls: Sequence[ToolCall]) -> list[ToolResult]:
  """Returns each call's result as text, or else what went wrong, for the model to read.

  The primary host runs the calls, and the others wait for its results. A turn's `async def` calls
  run at the same time.
  """
  by_name = {tool.__name__: tool for tool in tools}

  def begin(call: ToolCall) -> Callable[[], ToolResult]:
    if call.name not in by_name:
      unknown = f"there is no tool {call.name!r:.60}. The tools are: {', '.join(by_name)}."
      malformed = 'a call must have a "name" and named arguments, in the form that was described.'
      return lambda: ToolResult.of_error(malformed if call == MALFORMED else unknown)
    tool, future = by_name[call.name], concurrent.futures.Future[Any]()
    try:
      future = threads.start(tool(**call.arguments))
    except (Exception, SystemExit) as error:
      future.set_exception(error)
    return functools.partial(_result, tool, call, future)

  def run() -> list[ToolResult]:
    with UserCode("tool"):  # It reports a call that hangs.
      return [finish() for finish in list(map(begin, calls[:MAX_CALLS]))]

  too_many = ToolResult.of_error(f"a turn may make {MAX_CALLS} calls.")
  return hosts.on_primary(run) + [too_many] * (len(calls) > MAX_CALLS)


def _result(
  tool: Callable[..., Any], call: ToolCall, future: "concurrent.futures.Future[Any]"
) -> ToolResult:
  try:
    return ToolResult(_as_text(future.result())[:MAX_RESULT_CHARACTERS])
  except (Exception, SystemExit) as error:
    # A tool that takes no arguments cannot have been given bad ones, unless it was given any.
    has_arguments = call.arguments or inspect.signature(tool).parameters
    is_refusal = has_arguments and isinstance(error, _BAD_ARGUMENTS)
    cause = f"{type(error).__name__}: {error}"
    return ToolResult.of_error(cause, "refused" if is_refusal else "failed")


def _as_text(result: Any) -> str:
  text = (
    json.dumps(result, ensure_ascii=False, default=str)
    if isinstance(result, dict | list)
    else str(result)
  )
  return text.encode(errors="replace").decode()  # JSON can spell half of a character.
