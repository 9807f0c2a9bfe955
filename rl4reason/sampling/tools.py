"""Describes Python functions to a model, and runs its calls of them."""

import asyncio
import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from rl4reason.data.chats import ToolCall
from rl4reason.runtime import threads
from rl4reason.runtime.calls import Caller
from rl4reason.runtime.user_code import OutOfTime, UserCode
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


async def run_calls(
  tools: Mapping[str, Callable[..., Any]],
  calls: Sequence[ToolCall],
  caller: Caller,
  has_state: bool = False,
) -> list[ToolResult]:
  """Returns each call's result as text, or else what went wrong, for the model to read.

  A turn's blocking calls run in order, and its `async def` calls at the same time.

  Args:
    tools: the functions, by name.
    calls: those of one turn.
    caller: makes them, under its time limit.
    has_state: whether the tools are an environment's, and so may refuse any call.
  """
  in_order = asyncio.Lock()

  async def run(call: ToolCall) -> ToolResult:
    if call.name not in tools:
      unknown = f"there is no tool {call.name!r:.60}. The tools are: {', '.join(tools)}."
      malformed = 'a call must have a "name" and named arguments, in the form that was described.'
      return ToolResult.of_error(malformed if call == MALFORMED else unknown)
    tool = tools[call.name]
    async with contextlib.nullcontext() if threads.is_async(tool) else in_order:
      with UserCode("tool") as watch:  # It reports a call that hangs.
        try:
          bound = functools.partial(tool, **_checked(tool, call.arguments))
          result = await caller.call(bound, watch=watch)
          return ToolResult(as_text(result)[:MAX_RESULT_CHARACTERS])
        except OutOfTime as error:
          return ToolResult.of_error(f"the tool {error}.", "failed")
        except Exception as error:
          # A tool that takes no arguments cannot have been given bad ones, unless it was given any.
          may_refuse = has_state or call.arguments or inspect.signature(tool).parameters
          is_refusal = may_refuse and isinstance(error, _BAD_ARGUMENTS)
          cause = f"{type(error).__name__}: {error}"
          return ToolResult.of_error(cause, "refused" if is_refusal else "failed")

  too_many = ToolResult.of_error(f"a turn may make {MAX_CALLS} calls.")
  return await asyncio.gather(*map(run, calls[:MAX_CALLS])) + [too_many] * (len(calls) > MAX_CALLS)


def as_text(result: Any) -> str:
  """Returns a result as the model reads it. A dict or a list becomes JSON."""
  text = (
    json.dumps(result, ensure_ascii=False, default=str)
    if isinstance(result, dict | list)
    else str(result)
  )
  return text.encode(errors="replace").decode()  # JSON can spell half of a character.


def _checked(tool: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
  """Returns the arguments as the tool's annotations describe them, or raises a `TypeError`."""
  import pydantic

  checked, types = dict(arguments), _types_of(getattr(tool, "__func__", tool))
  for name in arguments.keys() & types.keys():
    try:
      checked[name] = types[name].validate_json(json.dumps(arguments[name]), strict=True)
    except pydantic.ValidationError as error:
      raise TypeError(f"{name}: {error.errors()[0]['msg']}") from None
  return checked


@functools.lru_cache(256)
def _types_of(function: Callable[..., Any]) -> dict[str, Any]:
  """Returns a validator for each parameter whose annotation says what JSON it can take."""
  import pydantic

  types = {}
  with contextlib.suppress(NameError):  # An annotation may name what only a type checker imports.
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
      if (hint := parameter.annotation) is not parameter.empty:
        with contextlib.suppress(pydantic.PydanticUserError):
          types[name] = pydantic.TypeAdapter(hint if parameter.default is not None else hint | None)
  return types
