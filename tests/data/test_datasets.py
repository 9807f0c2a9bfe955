import collections
import json
import sys

import numpy as np
import pytest

from rl4reason import CorrectAnswer, Dataset, Example, Response, UserError, load_examples
from rl4reason.data import dataset
from tests import shared


def write(path, *rows):
  path.parent.mkdir(exist_ok=True)
  path.write_text("".join(json.dumps(row) + "\n" for row in rows))
  return path


def chat(**turns):
  return [{"role": role, "content": text} for role, text in turns.items()]


@pytest.mark.parametrize(
  ("row", "fields"),
  [
    (
      {"question": "q", "answer": "so\n#### 1,200"},
      {"answer": "1200", "solution": "so\n#### 1,200"},
    ),
    ({"problem": "q", "solution": r"so \boxed{\{1\}}"}, {"question": "q", "answer": r"\{1\}"}),
    ({"problem": "q", "answer": ["1\n", "2", "1"]}, {"answer": "1", "alternatives": ("2",)}),
    (
      {"problem": "q", "answer": 0, "level": "Level 3", "type": "t"},
      {"answer": "0", "level": 3, "subject": "t"},
    ),
    ({"problem": "q", "answer": None, "id": 7}, {"answer": "", "extra": {"answer": None, "id": 7}}),
    (
      {"Body": "He has 2", "Question": "So?", "Answer": 1e-20},
      {"question": "He has 2. So?", "answer": "1e-20"},
    ),
    ({"context": "c", "target": "98", "numbers": [1]}, {"question": "c", "answer": "98"}),
    (
      {
        "prompt": chat(system="s", user="q"),
        "target": chat(assistant="trace"),
        "reward_model": {"ground_truth": "4"},
      },
      {"question": "q", "answer": "4", "solution": "trace"},
    ),
    (
      {"messages": chat(user="q", assistant=r"\boxed{4}")},
      {"answer": "4", "solution": r"\boxed{4}"},
    ),
    (
      {"question": "q", "options": ["A)x", "B)y"], "correct": "B"},
      {"question": "q\n\nA) x\nB) y", "answer": "B"},
    ),
    ({"question": "q", "choices": ["x", "y"], "answer": 0}, {"answer": "A"}),
    ({"question": "q", "choices": "['x', 'y']", "answer": "y"}, {"answer": "B"}),
    (
      {"question": "q", "choices": {"label": ["1", "2"], "text": ["x", "y"]}, "answerKey": "2"},
      {"answer": "2"},
    ),
    (
      {"question": "q", "A": "x", "B": 2, "answer": "b"},
      {"options": {"A": "x", "B": "2"}, "answer": "B"},
    ),
    (
      {"question": "q\nA) x\nB) y", "answer": "A"},
      {"question": "q\nA) x\nB) y", "options": {"A": "x", "B": "y"}},
    ),
  ],
)
def test_fields_are_found_without_flags(tmp_path, row, fields):
  (example,) = load_examples(write(tmp_path / "rows.jsonl", row))
  assert {name: getattr(example, name) for name in fields} == fields


def test_names_override_and_reach_into_nested_objects(tmp_path):
  path = write(
    tmp_path / "rows.jsonl", {"question": "no", "Ask Me": "q", "answer": 0, "x": {"y": 1}}
  )
  (example,) = load_examples(Dataset(path, question_field="ask me", answer_field="x.y"))
  assert (example.question, example.answer) == ("q", "1")
  with pytest.raises(UserError, match="line 1: there is no field 'z'"):
    load_examples(Dataset(path, answer_field="z"))


@pytest.fixture
def levels(tmp_path):
  rows = [
    {"question": f"q{n}", "answer": n, "level": f"Level {n or '?'}", "odd": n % 2 == 1}
    for n in range(6)
  ]
  return write(tmp_path / "levels.jsonl", *rows)


def answers(source):
  return "".join(example.answer for example in load_examples(source))


@pytest.mark.parametrize(
  ("where", "kept"),
  [
    ("level=3-5", "345"),
    ("level>=4", "45"),
    ("Level=Level 1,2", "12"),
    (["level!=1", "odd=true"], "35"),
  ],
)
def test_rows_are_filtered_by_field(levels, where, kept):
  assert answers(Dataset(levels, where=where)) == kept


@pytest.mark.parametrize(
  ("where", "message"),
  [
    ("level", "no condition"),
    ("level>x", "one number"),
    ("lvl!=1", "no field 'lvl'"),
    ("level=9", "None of the 6"),
  ],
)
def test_a_filter_that_cannot_be_meant_is_refused(levels, where, message):
  with pytest.raises(UserError, match=message):
    load_examples(Dataset(levels, where=where))


def test_a_shuffle_is_the_same_in_every_release(levels):
  assert answers(Dataset(levels, shuffle=0)) == "354021"
  assert answers(Dataset(levels, shuffle=0, limit=2)) == "354021"[:2]
  assert answers(Dataset(levels, shuffle=1)) != "354021"


def test_a_mix_keeps_every_row_in_the_shares_asked_for(levels):
  low, high = (Dataset(levels, where=where) for where in ("level=1", "level>1"))
  assert answers([low, high, Example("q", "9")]) == "123459"
  low.weight = 2
  with pytest.raises(UserError, match="to every data set"):
    load_examples([low, high])
  high.weight = 1
  assert collections.Counter(answers([low, high])) == {"1": 8, "2": 1, "3": 1, "4": 1, "5": 1}


def test_a_folders_training_split_is_never_mixed_with_the_rest(tmp_path):
  for number, name in enumerate(["train-00000-of-00002", "train-00001-of-00002", "test"]):
    write(tmp_path / "data" / f"{name}.jsonl", {"question": "q", "answer": number})
  assert answers(Dataset(tmp_path, split="train")) == "01"
  with pytest.raises(UserError, match="has the splits test, train"):
    load_examples(tmp_path)
  with pytest.raises(UserError, match="Did you mean 'test'"):
    load_examples(Dataset(tmp_path, split="tests"))


def test_a_missing_tfds_is_named(monkeypatch):
  monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
  with pytest.raises(UserError, match="pip install tensorflow-datasets"):
    load_examples("tfds:gsm8k")


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_tfds_is_read_by_name_or_folder(tmp_path, monkeypatch, file_format):
  import tensorflow_datasets as tfds
  from tensorflow_datasets.core.utils import gcs_utils

  monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
  monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
  rows = [{"question": f"Zoë {n}", "answer": n} for n in range(3)]

  class Sums(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
      features = tfds.features.FeaturesDict({"question": tfds.features.Text(), "answer": np.int64})
      return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, manager):
      return {"test": self._generate_examples()}

    def _generate_examples(self):
      return enumerate(rows)

  builder = Sums(data_dir=tmp_path, file_format="array_record")
  builder.download_and_prepare()
  if file_format == "tfrecord":  # Which TFDS cannot write without TensorFlow.
    folder = tmp_path / "sums/1.0.0"
    records = map(builder.info.features.serialize_example, rows)
    data = b"".join(len(x).to_bytes(8, "little") + b"...." + x + b"...." for x in records)
    (folder / "sums-test.tfrecord-00000-of-00001").write_bytes(data)
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
  for source in ("tfds:sums", tmp_path / "sums", Dataset(tmp_path / "sums/1.0.0", split="test")):
    found = [(example.question, example.answer) for example in load_examples(source)]
    assert found == [(f"Zoë {n}", str(n)) for n in range(3)]


@shared.needed
@pytest.mark.parametrize(
  ("name", "count", "solutions", "levels", "options", "ungradable"),
  [
    ("gsm8k/train.jsonl", 7473, 7473, 0, 0, 0),
    ("math500", 500, 500, 500, 0, 0),
    ("math_train", 7500, 7500, 7500, 0, 2),
    ("aime24", 30, 30, 0, 0, 0),
    ("amc23", 40, 0, 0, 0, 0),
    ("minerva_math", 272, 272, 0, 0, 0),
    ("olympiadbench", 675, 675, 0, 0, 0),
    ("aqua", 254, 254, 0, 254, 0),
    ("svamp", 1000, 1000, 0, 0, 0),
    ("luffy/valid.parquet", 2019, 0, 0, 0, 0),
    ("luffy/valid.arc_c.parquet", 1172, 0, 0, 1172, 0),
    ("evaluation_suite", 1560, 0, 613, 0, 0),
    ("evaluation_suite/minerva", 272, 0, 0, 0, 0),
  ],
)
def test_real_sets_are_read_without_flags(name, count, solutions, levels, options, ungradable):
  examples = load_examples(shared.DATA / "math" / name)
  having = [sum(bool(getattr(e, x)) for e in examples) for x in ("solution", "level", "options")]
  assert [len(examples), *having] == [count, solutions, levels, options]
  assert count - sum(map(CorrectAnswer().can_grade, examples)) == ungradable


@shared.needed
def test_math_levels_three_to_five():
  assert len(load_examples(Dataset(shared.DATA / "math/math_train", where="level=3-5"))) == 5586


@shared.needed
def test_every_gsm8k_solution_earns_its_own_reward():
  examples = load_examples(shared.DATA / "math/gsm8k/train.jsonl")
  for reward in (CorrectAnswer("last-number"), CorrectAnswer("####")):
    assert sum(reward(e, Response(e.solution)) for e in examples) == 7473


def test_each_epoch_is_a_new_shuffle_of_every_example():
  drawn = [i for position in range(0, 30, 3) for i in dataset.draw(10, 0, position, 3)]
  epochs = [tuple(drawn[i : i + 10]) for i in (0, 10, 20)]
  assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and len(set(epochs)) == 3
  assert drawn == dataset.draw(10, 0, 0, 30) != dataset.draw(10, 1, 0, 30)


def test_a_split_with_missing_shards_is_refused(tmp_path):
  for number in range(3):
    (tmp_path / f"train-0000{number}-of-00003.jsonl").write_text('{"question": "q", "answer": 1}')
    if number == 1:
      with pytest.raises(UserError, match=r"has 2 file.* should have 3"):
        load_examples(tmp_path)
  assert len(load_examples(tmp_path)) == 3
