"""Tool calls are read in the form that each family's chat template writes."""

import pytest

from rl4reason.data.chats import ToolCall
from rl4reason.sampling.call_formats import MALFORMED, parse_calls
from rl4reason.sampling.tools import schema_of


def find(text: str, most: int, exact: bool):
  """Looks a text up."""


CALL = ToolCall("find", '{"text": "12", "most": 3, "exact": true}')
IN_TAGS = (
  "<tool_call>\n<function=find>\n<parameter=text>\n12\n</parameter>\n<parameter=most>\n3\n"
  "</parameter>\n<parameter=exact>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
IN_JSON = f'{{"name": "find", "arguments": {CALL.arguments_json}, "id": "a1b2c3d4e"}}'
IN_PYTHON = 'find(text="12", most=3, exact=true)'


@pytest.mark.parametrize(
  ("marker", "text"),
  [
    ("<tool_call>", f"{IN_TAGS}\n{IN_TAGS}"),
    ("<function_calls>", f"<function_calls>{IN_PYTHON}\n{IN_PYTHON}</function_calls>"),
    ("[TOOL_CALLS]", f"[TOOL_CALLS] [{IN_JSON}, {IN_JSON}]"),
    ("[TOOL_CALLS]", f"[TOOL_CALLS]find[ARGS]{CALL.arguments_json}" * 2),
  ],
)
def test_two_calls_are_read_with_their_types(marker, text):
  assert parse_calls(f"Let me look. {text}", marker, [schema_of(find)]) == [CALL] * 2
  assert parse_calls(f"<think>{text}</think>No.", marker, [schema_of(find)]) == []
  assert parse_calls(text[:30], marker, [schema_of(find)]) == [MALFORMED]


@pytest.mark.parametrize(
  "code",
  ["find(text=open('x', 'w'))", "find('12')", "import os", "a.b(c=1)", "f(**x)", "(" * 999, ""],
)
def test_a_call_in_python_is_never_run(code, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  assert parse_calls(f"<function_calls>{code}", "<function_calls>") == [MALFORMED]
  assert not list(tmp_path.iterdir())
