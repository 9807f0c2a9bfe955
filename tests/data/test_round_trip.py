"""What a library writes as a valid file reads back exactly."""

import csv
import gzip
import json
import random

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from rl4reason import UserError, load_examples

BITS = ["$5", "$x$", "$$", "\n", "\n", "\t", " ", "  ", "\\frac{1}{2}", "\\", '"', '""', "'", ","]
BITS += [";", "|", "007", "e)", "u", "e^x", "not", "an", "op", "eq", "eq 1", "é", "語", "🙂", "\f"]
BITS += ["\ufeff", "\u2028", "\x85", "angle", "ho", "sum", "3.0", "%", "{", "}", "[", "page", "\r "]
CHAT = [{"role": "user", "content": "6 x 4?"}]


def write_table(delimiter, **options):
  def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
      table = csv.DictWriter(file, list(rows[0]), delimiter=delimiter, **options)
      table.writeheader()
      table.writerows(rows)

  return write


def write_arrow(path, rows):
  table = pyarrow.Table.from_pylist(rows)
  with pyarrow.ipc.new_stream(path, table.schema) as stream:
    stream.write_table(table)


def lines(rows, **options):
  return "".join(json.dumps(row, **options) + "\n" for row in rows).encode()


WRITERS = {
  "a.jsonl": lambda path, rows: path.write_bytes(lines(rows)),
  "b.jsonl": lambda path, rows: path.write_bytes(lines(rows, ensure_ascii=False)),
  "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(lines(rows))),
  "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
  "a.parquet": lambda path, rows: pyarrow.parquet.write_table(
    pyarrow.Table.from_pylist(rows), path
  ),
  "a.arrow": write_arrow,
  "a.csv": write_table(","),
  "b.csv": write_table(";", quoting=csv.QUOTE_ALL),
  "a.tsv": write_table("\t"),
}


def read(tmp_path, name, rows):
  WRITERS[name](tmp_path / name, rows)
  return load_examples(tmp_path / name)


@pytest.mark.parametrize("name", WRITERS)
def test_random_rows_read_back_exactly(tmp_path, name):
  rng = random.Random(0)

  def text():
    return "".join(rng.choices(BITS, k=12))

  rows = [
    {"question": f"{rng.choice(['Q', '    x'])}{text()}\n?", "answer": f"{rng.randrange(1000):04}"}
    | {"note": f"{text()}\n{text()}"}
    for _ in range(3000)
  ]
  rows += [{"question": "Total", "answer": "#### Title", "note": "5"}]
  found = read(tmp_path, name, rows)
  assert [{"question": x.question, "answer": x.answer, **x.extra} for x in found] == rows


def test_only_certain_latex_is_restored_and_each_repair_is_logged(tmp_path, caplog):
  (path := tmp_path / "a.jsonl").write_text(
    r'{"question": "\frac12 \times $$\ne^2$$", "answer": 1}'
  )
  assert load_examples(path)[0].question == "\\frac12 \\times $$\ne^2$$"
  assert "line 1: restored \\frac, \\times" in caplog.text


@pytest.mark.parametrize(
  ("encoding", "text"),
  [("cp1251", "Сколько яблок?"), ("gb18030", "小明有五个苹果"), ("cp949", "사과가 몇 개입니까?")],
)
def test_other_code_pages_are_read(tmp_path, encoding, text):
  (path := tmp_path / "a.csv").write_bytes(f"question,answer\n{text},1\n".encode(encoding))
  assert load_examples(path)[0].question == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
  text = "question,answer\n" + "What is the sum of one and two?,3\n" * 20_000 + "Zoë?,1\n"
  (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
  assert load_examples(path)[-1].question == "Zoë?"


def test_a_row_of_totals_is_left_out(tmp_path):
  rows = [{"question": x, "answer": n} for x, n in (("a", 2), ("b", 5), ("Total", 7))]
  assert [x.question for x in read(tmp_path, "a.csv", rows)] == ["a", "b"]


def test_a_float32_gold_keeps_its_digits(tmp_path):
  golds = pyarrow.array([{"ground_truth": 0.1}], pyarrow.struct([("ground_truth", "float32")]))
  table = pyarrow.table({"question": ["1/10?"], "reward_model": golds})
  pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
  assert load_examples(tmp_path / "a.parquet")[0].answer == "0.1"


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_tool_calls_keep_their_own_arguments(tmp_path, name):
  def row(tool, **arguments):
    call = {
      "role": "assistant",
      "tool_calls": [{"function": {"name": tool, "arguments": arguments}}],
    }
    ending = [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "7"}]
    return {"messages": [*CHAT, {"content": ""} | call, *ending]}

  found = read(tmp_path, name, [row("add", a=2), row("search", query="x")])
  assert [x.earlier_turns[0].tool_calls[0].arguments for x in found] == [{"a": 2}, {"query": "x"}]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_chat_in_a_cell_is_a_chat(tmp_path, spell):
  row = {"prompt": spell(CHAT), "reward_model": spell({"ground_truth": "24"})}
  (example,) = read(tmp_path, "a.csv", [row | {"answer": ""}])
  assert (example.question, example.answer) == ("6 x 4?", "24")
  with pytest.raises(UserError, match="not valid JSON"):
    load_examples([{"prompt": '[{"role": "user", "content": "a"b"}]', "answer": 1}])


@pytest.mark.parametrize(
  "message",
  [
    *({key: "Six fours.", "content": "24"} for key in ("thinking", "reasoning", "thought")),
    {"content": [{"type": "thinking", "thinking": "Six fours."}, {"type": "text", "text": "24"}]},
  ],
)
def test_a_thought_is_kept_wherever_it_lies(message):
  (example,) = load_examples([{"messages": [*CHAT, {"role": "assistant"} | message]}])
  assert example.solution == "<think>\nSix fours.\n</think>\n\n24"


def test_a_list_of_booleans_is_never_a_choice_of_answers():
  row = {"prompt": CHAT, "solution": [True, False]}
  gold = {"solution_text_format": "(1) Ann is a knight"}
  rows = [row | {"reward_model": {"ground_truth": x}} for x in (gold, {"unknown": "?"})]
  rows.append({"question": "q", "answer": [True, False]})
  answers = [load_examples([x])[0].answer for x in rows]
  assert answers == ["(1) Ann is a knight", "", "(True, False)"]
