import json
import subprocess
import sys

import pytest

import rl4reason


def lines(text):
  return [json.loads(line) for line in text.splitlines()]


def test_inspect(run, tmp_path):
  path = tmp_path / "my data.csv"
  path.write_text("Ask,Answer,Level\nq1,27.0,1\nq2,,4\nq3,x,5\n")
  status, out, err = run("inspect", f"--data={path}", "--question_field=ask", "--where", "level<5")
  asked = [{"prompt": [{"role": "user", "content": x}], "question": x} for x in ("q1", "q2")]
  assert (status, lines(out)) == (
    0,
    [
      asked[0] | {"answer": "27", "solution": None, "level": 1},
      asked[1] | {"answer": "", "solution": None, "level": 4},
    ],
  )
  assert "2 of 3 rows" in err and "line 3 ('q2') has an empty answer" in err


def test_inspect_shows_the_prompt_and_what_is_amiss(run, tmp_path):
  path = tmp_path / "rows.csv"
  rows = ["question,answer,solution,unit", r"12,1/2,\boxed{0.5},kg", r"1 2,3,\boxed{4},kg"]
  path.write_text("\n".join([*rows, "7,8,Add.,"]))
  _, out, err = run("inspect", f"--data={path}", "--config=grpo_tiny", "--config.prompt.prefill=0")
  assert lines(out)[0]["prompt"] == "<s><q>12<a>0"
  assert [row["trace"] for row in lines(out)] == ["right", "wrong", "unstated"]
  assert "1 with a trace that ends in another" in err and "1 with a question that an" in err
  assert "do not reach the prompt, but a reward can read them: unit." in err


def test_select_keeps_problems_by_pass_rate_with_their_shortest_right_response(run, tmp_path):
  samples = {"easy": ["1", "1"], "hard": ["0", "0"], "fair": ["so, 1", "0", "1", "it is 1"]}
  rows = [{"question": q, "answer": 1, "response": x} for q, own in samples.items() for x in own]
  rows[6]["finish_reason"] = "length"
  (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows[::2] + rows[1::2])))
  command = "select", f"--responses={tmp_path}/a.jsonl", f"--output={tmp_path}/b.jsonl"
  flags = "--pass-rate=0.1:0.9", "--solution=shortest", "--answer-format=last-number"
  assert "No problem meets" in run(*command, "--pass-rate=0.1:0.2", flags[2])[2]
  assert json.loads(run(*command, *flags)[1])["left_out"] == {"outside_pass_rate": 2}
  (example,) = rl4reason.load_examples(tmp_path / "b.jsonl")
  assert (example.question, example.answer, example.solution) == ("fair", "1", "so, 1")
  assert example.extra["pass_rate"] == 0.75 and "does not exist yet" in run(*command, *flags)[2]


def test_grade_reads_a_pipe_in_order_without_loading_jax():
  rows = [
    (r"\boxed{\sqrt8}", r"2\sqrt2"),
    (r"\boxed{3}", 4),
    ("", 0),
    (r"\boxed{1}", ""),
    (r"\boxed{2}", [1, 2]),
  ]
  text = "".join(
    json.dumps({"response": response, "answer": gold}) + "\n" for response, gold in rows
  )
  code = "import sys; sys.modules['jax'] = None; import rl4reason.cli.main as m; sys.exit(m.main())"
  command = [sys.executable, "-c", code, "grade", "--input=-"]
  out = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
  assert [(row["correct"], row["status"]) for row in lines(out)] == [
    (True, "right"),
    (False, "wrong"),
    (False, "no_answer"),
    (False, "ungradable_answer"),
    (True, "right"),
  ]


@pytest.mark.parametrize(
  ("args", "message"),
  [
    (["inspect", "--data=rows.jsonl"], "rows.jsonl, line 2 is not valid JSON"),
    (["inspect", "--data=word_problem:test"], "Did you mean 'word_problems:test'"),
    (["grade", "--input=rows.jsonl"], "rows.jsonl, line"),
    (["grade", "--input=missing.jsonl"], "Cannot read missing.jsonl"),
    (["grade", "--input=rows.jsonl", "--answer-format="], "not blank"),
    (["eval"], "Give --model-path and --eval-dataset, or --responses"),
    (["eval", "--responses=rows.jsonl", "--temp=1"], "--temp has no meaning"),
    (["eval", "--responses=rows.jsonl", "--plot=x.doc"], "must end in .png"),
    (["eval", "--model-path=m", "--eval-dataset=echo:test", "--template=maths"], "A template is"),
    (["eval", "--model-path=m", "--eval-dataset=echo:test", "--use-gpus=a"], "such as 0,1"),
    (["eval", "--model-path=m", "--eval-dataset=echo:test", "--against=x"], "no file or workdir x"),
  ],
)
def test_a_mistake_gets_a_short_message_and_no_half_result(
  run, tmp_path, monkeypatch, args, message
):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "rows.jsonl").write_text('{"question": "q", "answer": 1}\n{"quest')
  status, out, err = run(*args)
  assert (status, out) == (1, "") and message in err and err.count("\n") == 1
