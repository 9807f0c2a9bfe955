"""Our graders prove themselves on the user's rows, and refuse no sound file."""

import dataclasses
import json

import pytest

import rl4reason
from rl4reason import CorrectAnswer, Example, UnitTests, UserError, load_examples
from rl4reason.rewards.self_check import check_reward
from rl4reason.sandbox.programs import sandbox_obstacle
from tests import shared, tiny

needs_sandbox = pytest.mark.skipif(bool(sandbox_obstacle()), reason="It needs bubblewrap.")
SOUND = [Example(f"{n} + 1?", str(n + 1), rf"It is \boxed{{{n + 1}}}.") for n in range(20)]
# The gold is read from a column of row numbers.
MISREAD = [dataclasses.replace(x, answer=str(100 + n)) for n, x in enumerate(SOUND)]


def write(path, examples):
  path.write_text("".join(json.dumps(x.row()) + "\n" for x in examples))
  return path


@pytest.mark.parametrize(
  "examples",
  [
    SOUND,
    [*SOUND, *MISREAD[:2]],
    [*SOUND[:5], *(Example(f"Prove {n}.", "proof") for n in range(20))],
    [Example(str(n), x) for n, x in enumerate(["1/2", "0.5", r"50\%", r"\frac{2}{4}"] * 3)],
    [Example(str(n), "yes" if n % 2 else "no") for n in range(20)],
    [Example(str(n), str(n), alternatives=tuple(map(str, range(20)))) for n in range(20)],
  ],
  ids=["plain", "a few slips", "proofs", "one value", "yes or no", "any will do"],
)
def test_a_sound_file_passes(examples):
  findings = check_reward(CorrectAnswer(), examples)
  assert findings.rows and not findings.are_many and len(findings.failures) <= 2


@pytest.mark.parametrize(
  ("reward", "examples", "cause"),
  [
    (CorrectAnswer(), MISREAD, "its own solution"),
    (
      CorrectAnswer("last-number"),
      [Example(str(n), f"x+{n}") for n in range(9)],
      "cannot be graded",
    ),
    (rl4reason.PartialCredit(), [Example(str(n), f"0.00{n}") for n in range(9)], "another row's"),
  ],
)
def test_a_misread_file_fails(reward, examples, cause):
  findings = check_reward([rl4reason.TagFormat(), reward], examples)
  assert findings.are_many and cause in str(findings)


def test_a_users_reward_and_a_judge_are_called_only_if_asked():
  calls = []

  def constant(example, response):
    return calls.append(example) or 1

  assert check_reward([constant, rl4reason.Judge("http://127.0.0.1:1/v1", "m")], SOUND).rows == 0
  assert not calls and check_reward(constant, SOUND, "all").are_many
  assert not check_reward(lambda x, y: y.text == x.answer, SOUND, "all").failures


def test_train_inspect_and_doctor_show_the_same_failure(run, tmp_path):
  data = f"--config.data.train={write(tmp_path / 'rows.jsonl', MISREAD)}"
  flags = ["--config=grpo_tiny", data]
  status, _, err = run("train", *flags, f"--workdir={tmp_path}/run")
  assert status == 1 and "20 of 20 sampled rows" in err and "rows.jsonl, line" in err
  assert not (tmp_path / "run/config.json").exists()
  finding = err[err.index("The reward fails") : err.index(" See how")]
  assert finding in run("inspect", *flags)[2]
  status, out, _ = run("doctor", *flags, f"--workdir={tmp_path}/run")
  assert status == 1 and finding in json.loads(out)["checks"]["reward"]["detail"]


def test_the_check_can_be_turned_off(model):
  config = tiny.config(data__train=MISREAD, data__check_reward="none")
  assert len(rl4reason.training_examples(config, model)) == 20


@needs_sandbox
@pytest.mark.parametrize("idle", [1, 4])
def test_tests_that_prove_nothing_are_left_out_or_stop_the_run(model, idle):
  tests = ["print(f(1) == 1)"] * idle + ["assert f(1) == 1"] * 3
  rows = [{"question": str(n), "test": x} for n, x in enumerate(tests)]
  config = tiny.config(data__train=rows, data__eval=None, reward=UnitTests())
  if idle == 1:
    assert [x.question for x in rl4reason.training_examples(config, model)] == ["1", "2", "3"]
  else:
    with pytest.raises(UserError, match=r"4 of 7 .* does nothing passes"):
      rl4reason.training_examples(config, model)


def test_the_built_in_tasks_pass_their_own_rewards():
  pairs = {
    "expressions:dev": rl4reason.ExpressionAnswer(),
    "countdown:test": rl4reason.Countdown(),
    "parity:dev": rl4reason.Parity(),
    "stories:dev": rl4reason.PartialCredit(),
    "word_problems:dev": CorrectAnswer("last-number"),
  }
  found = [check_reward(reward, load_examples(name)) for name, reward in pairs.items()]
  assert [(x.rows, x.failures) for x in found] == [(64, [])] * len(pairs)


@pytest.mark.parametrize("name", ["math500/test.jsonl", "aqua/test.jsonl", "gsm8k/test.jsonl"])
def test_real_sets_pass(name):
  findings = check_reward(CorrectAnswer(), load_examples(shared.path(f"math/{name}")))
  assert findings.rows == 64 and len(findings.failures) <= 2
