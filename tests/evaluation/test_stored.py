import json

import pytest

import rl4reason
from rl4reason import CorrectAnswer, UserError, evaluate_stored


def store(path, *problems, **fields):
  """A problem is a string of one-character answers, of which 1 is right and _ is none."""
  rows = [
    {"question": f"{path.parent.name} {n}", "answer": 1, "level": n % 2, **fields}
    | {
      "responses": [
        x if x == "_" else rf"A: 1\n\boxed{{{x}}}".replace("\\n", "\n") for x in answers
      ]
    }
    for n, answers in enumerate(problems)
  ]
  path.parent.mkdir(exist_ok=True)
  path.write_text("".join(json.dumps(row) + "\n" for row in rows))
  return path


def test_the_figures(tmp_path):
  path = store(tmp_path / "a.jsonl", "2234", "122_", "1111")
  results = evaluate_stored(path)
  expected = {
    "pass@1": 5 / 12,
    "pass@2": 0.5,
    "pass@4": 2 / 3,
    "mean@4": 5 / 12,
    "majority@4": 1 / 3,
  }
  expected |= {"no_answer": 1 / 12, "problems": 3, "n": 4, "truncated": None}
  assert {name: results[name] for name in expected} == pytest.approx(expected)
  assert results["curve"]["pass_at_k"][2] == pytest.approx(1.75 / 3)
  assert results["by_level"]["1"] == {"problems": 1, "pass@1": 0.25, "pass@2": 0.5, "pass@4": 1}
  assert results["intervals"]["pass@1"] == [0, 1] and results == evaluate_stored(path)
  assert evaluate_stored(path, CorrectAnswer("A:"))["pass@1"] == pytest.approx(11 / 12)
  assert "pass@4" not in evaluate_stored(path, k=3)
  with pytest.raises(UserError, match="pass@5 needs 5 responses a problem, but one has only 4"):
    evaluate_stored(path, k=5)


def test_benchmarks_count_equally_and_out_of_domain_ones_apart(tmp_path):
  paths = [
    store(tmp_path / "a/test.jsonl", "11", "11", "11"),
    store(tmp_path / "b/test.jsonl", "22"),
    store(tmp_path / "c/test.jsonl", "112", out_of_domain=True),
  ]
  results = evaluate_stored(paths)
  assert [figures["n"] for figures in results["benchmarks"].values()] == [2, 2, 3]
  assert list(results["benchmarks"]) == ["a", "b", "c"]
  assert results["pass@1"] == pytest.approx(5 / 9)
  assert [x["pass@1"] for x in results["means"].values()] == pytest.approx([0.5, 2 / 3])


def test_problems_gained_and_lost_and_the_plot(tmp_path):
  ours = store(tmp_path / "$ours_$.jsonl", "12", "12", "12", "22", "22")
  theirs = store(tmp_path / "theirs.jsonl", "22", "22", "11", "21", "33", "11")
  found = evaluate_stored(ours, against=[theirs], plot=tmp_path / "plot.png")["against"]["theirs"]
  assert [found[name] for name in ("problems", "gained", "lost", "both", "neither")] == [
    5,
    2,
    1,
    1,
    1,
  ]
  assert found["lost_questions"] == [f"{tmp_path.name} 3"]
  assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_what_cannot_be_graded_is_counted_and_shown(tmp_path, caplog):
  path = store(tmp_path / "a.jsonl", "1", "")
  path.write_text(path.read_text() + '{"question": "odd", "answer": "", "responses": ["x"]}')
  results = evaluate_stored(path)
  assert (results["pass@1"], list(results["left_out"].values())) == (1, [1, 1])
  assert "line 3 ('odd')" in caplog.text and "line 2" in caplog.text


@pytest.mark.parametrize(
  ("fields", "message"),
  [
    ({"responses": "x"}, "line 1 needs 'responses'"),
    ({"responses": ["x"], "format_version": 2}, "Upgrade"),
  ],
)
def test_a_bad_row_is_named(tmp_path, fields, message):
  (tmp_path / "a.jsonl").write_text(json.dumps({"question": "q", "answer": "1", **fields}))
  with pytest.raises(UserError, match=message):
    evaluate_stored(tmp_path / "a.jsonl")


def test_subjects_are_one_whatever_their_case_and_accents(tmp_path):
  subjects = ["Algebra", "ALGEBRA", "G\u00e9om\u00e9trie", "Ge\u0301ome\u0301trie"]
  rows = [{"question": x, "answer": 1, "subject": x, "responses": ["2"]} for x in subjects]
  (tmp_path / "a.json").write_text(json.dumps(rows))
  found = rl4reason.evaluate_stored(tmp_path / "a.json")["by_subject"]
  assert {name: x["problems"] for name, x in found.items()} == {subjects[0]: 2, subjects[2]: 2}


def test_neither_the_default_format_nor_more_samples_decide_a_result(tmp_path):
  for name, responses in {"few": ["0"], "many": ["0", "1"]}.items():
    (tmp_path / name).write_text(json.dumps({"question": "q", "answer": 1, "responses": responses}))
  with pytest.raises(rl4reason.UserError, match="some are right in the format 'last-number'"):
    rl4reason.evaluate_stored(tmp_path / "many")
  reward = rl4reason.CorrectAnswer("last-number")
  found = rl4reason.evaluate_stored(tmp_path / "many", reward, against=[tmp_path / "few"])
  assert found["against"]["few"]["neither"] == 1
