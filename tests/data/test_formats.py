import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from rl4reason import Dataset, UserError, load_examples
from rl4reason.data.formats import json_rows, tables

ROWS = [
  {"question": 'Zoë has 2; "Al" has 3,\nso how many?', "answer": "5", "solution": "2 + 3 = 5"},
  {"question": "Half of 5 €?", "answer": "2.5", "solution": "It is 2.5."},
]
EXPECTED = [tuple(row.values()) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer", "solution"), **options):
  text = io.StringIO()
  csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(
    [header, *EXPECTED]
  )
  return text.getvalue()


def parquet():
  data = io.BytesIO()
  pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), data)
  return data.getvalue()


def read(tmp_path, data, name="rows", **options):
  path = tmp_path / name
  path.write_bytes(data if isinstance(data, bytes) else data.encode())
  return [(e.question, e.answer, e.solution) for e in load_examples(Dataset(path, **options))]


TEXTS = {
  "jsonl": LINES,
  "spaced jsonl": "\n" + LINES.replace("\n", "\n  \n").rstrip(),
  "typed jsonl": LINES.replace('"question"', '" Question"').replace(
    '"answer": "5"', '"ANSWER": 5.0'
  ),
  "json": json.dumps(ROWS, ensure_ascii=False),
  "indented json": json.dumps(ROWS, indent=2),
  "wrapped json": json.dumps({"version": 1, "data": ROWS}, indent=2),
  "columns": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
  "csv": table(),
  "quoted csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "').replace('"\n', '" \n'),
  "tsv": table("\t"),
  "semicolons": "sep=;\n" + table(";").replace(";2.5;", ";2,5;"),
  "header": table(header=(" QUESTION ", "Final Answer", "Solution")),
  "title": "Question bank, with answers\nAnswer,,\n,,\n\n" + table() + ",,\n\n",
  "pandas": table()
  .replace("question", ",question")
  .replace('"Zo', '0,"Zo')
  .replace("Half", "1,Half"),
}


@pytest.mark.parametrize("form", TEXTS)
def test_files_as_people_save_them_read_the_same(tmp_path, form):
  for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
    for ending in ("\n", "\r\n", "\r"):
      data = TEXTS[form].replace("\n", ending).encode(encoding)
      assert read(tmp_path, data) == read(tmp_path, gzip.compress(data)) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("question", ["£{}+£5", "€{} + €7", "{}° - 45°", r"$\{{[({}^2)]\}}$ é"])
def test_text_that_is_mostly_symbols_reads_the_same(tmp_path, question, encoding):
  questions = [question.format(n) for n in range(20)]
  data = "question,answer\n" + "".join(f"{x},1\n" for x in questions)
  assert [row[0] for row in read(tmp_path, data.encode(encoding))] == questions


@pytest.mark.parametrize("delimiter", ";\t")
def test_a_comma_in_a_columns_name_is_not_the_delimiter(tmp_path, delimiter):
  data = "question;answer;Price, EUR\nq;1;2\n".replace(";", delimiter)
  assert read(tmp_path, data)[0][:2] == ("q", "1")


def test_an_array_is_read_a_row_at_a_time_and_may_hold_nan(tmp_path, monkeypatch):
  monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 2**17)
  rows = [row | {"score": float("nan")} for row in ROWS] * 2000
  assert read(tmp_path, json.dumps(rows, indent=0)) == EXPECTED * 2000


def test_parquet_reads_the_same(tmp_path):
  assert read(tmp_path, parquet()) == read(tmp_path, gzip.compress(parquet())) == EXPECTED


def test_joined_files_and_long_lines_lose_nothing(tmp_path):
  assert read(tmp_path, table().encode("utf-8-sig") * 2) == EXPECTED * 2
  assert read(tmp_path, LINES.encode("utf-8-sig") * 2) == EXPECTED * 2
  assert read(tmp_path, json.dumps(ROWS * 10_000, ensure_ascii=False)) == EXPECTED * 10_000
  assert read(tmp_path, "question,answer\n" + "é" * 2**21 + ",1")[0][0] == "é" * 2**21


def test_a_comma_that_may_part_thousands_is_not_guessed_in_silence(tmp_path, caplog):
  data = "question;answer\nq;1,200\n"
  assert read(tmp_path, data)[0][1] == "1,200" and "line 2: 1,200 is read as 1200" in caplog.text
  assert read(tmp_path, data, decimal=",")[0][1] == "1.200"
  assert read(tmp_path, "question;answer\nq;1.234,5\n")[0][1] == "1234.5"


@pytest.mark.parametrize(("other", "expected"), [("2,5", "1200"), ("2.5", "1.200")])
def test_the_other_numbers_of_a_file_settle_its_decimal_mark(tmp_path, other, expected):
  data = "question;answer\nq;1.200\n" + "q;7\n" * 2000 + f"q;{other}\n"
  answers = [row[1] for row in read(tmp_path, data)]
  assert (answers[0], answers[-1]) == (expected, "2.5")


@pytest.mark.parametrize(
  ("data", "message"),
  [
    ("", "holds no examples"),
    ("question,answer\n", "holds no examples"),
    (LINES + '{"question": "cut', "line 3 is not valid JSON"),
    (LINES + '{"question": "q"\n' + LINES, "line 3 is not valid JSON.*noticed on line 4"),
    (LINES + "1", "line 3 is not a JSON object"),
    (json.dumps(ROWS)[:-1], "item 2 is followed by no , or ]"),
    ('{"question": "q", "answer": 1, "answer": 2}', "line 1: the key 'answer' occurs twice"),
    ('{"question": "q", "problem": "p", "answer": 1}', "could each be the question"),
    ('{"question": "q", "answer": 1, "Final answer": 2}', "could each be the answer"),
    ('{"question": {"q": 1}, "answer": 1}', "neither text nor a number"),
    ('{"question": "\\ud83d", "answer": 1}', "half of a character"),
    ('{"x": ' + "[" * 100_000, "nested more than 100 deep"),
    ('{"x": ' + "[" * 101 + "]" * 101 + "}", "nested more than 100 deep"),
    ("q,a\n1,2\n", "no header that names a question"),
    ("question,answer,answer\nq,1,2\n", "two columns named 'answer'"),
    ("question,answer\nq,1\nq, and more,2\n", "line 3 has more cells"),
    (b"question,answer\nq\0,4\n", "line 2 holds a zero byte"),
    ("question,answer\nq,1\n,2\n", "line 3: the question is empty"),
    ('question,answer\nq,1\n"q,2\nq,3\n', "line 3 has a quoted cell that is not closed"),
    ("question,answer\né,1\n".encode() + "é,2\n".encode("cp1252"), "line 3 mixes UTF-8"),
    (b"\x89PNG\r\n\x1a\n\0\0", "not text"),
    (b"PK\x03\x04...", "workbook"),
    (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    (parquet()[:-20], "damaged or cut short"),
    (gzip.compress(LINES.encode())[:-12], "damaged gzip"),
  ],
  ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_broken_file_is_explained(tmp_path, data, message):
  with pytest.raises(UserError, match=f"rows.*{message}"):
    read(tmp_path, data)


@pytest.mark.parametrize(
  ("module", "start"), [(json_rows, '{"x": "'), (tables, "question,answer\n")]
)
def test_an_endless_row_is_refused(tmp_path, monkeypatch, module, start):
  monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 2**21)
  with pytest.raises(UserError, match="over 2,097,152 characters"):
    read(tmp_path, start + "x" * 2**22)


def test_damaged_files_give_examples_or_a_message_and_never_a_crash(tmp_path):
  rng, outcomes = random.Random(0), set()
  chat = {"prompt": [{"role": "user", "content": "q"}], "options": ["A) 1", "B) 2"], "answer": "B"}
  samples = [*(text.encode() for text in TEXTS.values()), json.dumps(chat).encode(), parquet()]
  for _ in range(3000):
    data = bytearray(rng.choice(samples))
    for _ in range(rng.randint(1, 3)):
      at = rng.randrange(len(data))
      data[at : at + rng.randint(0, 6)] = rng.choice(
        b'" , ; [ ] { } [] {} null \\ \xff \r 1'.split(b" ")
      )
    try:
      outcomes.add(bool(read(tmp_path, bytes(data))))
    except UserError:
      outcomes.add(False)
  assert outcomes == {True, False}
