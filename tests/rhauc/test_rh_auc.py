import json

import jax
import numpy as np
import pytest

import rl4reason
from rl4reason import Example
from rl4reason.models.model import write_folder
from rl4reason.models.scratch import ScratchConfig, scratch_model
from rl4reason.rhauc import metric, probes
from rl4reason.rhauc.bench import read_bench
from rl4reason.rhauc.judges import by_rules
from rl4reason.rhauc.lengths import ThoughtSampler
from rl4reason.workdirs.jsonl import read_rows
from tests import seeing, shared, tiny


@pytest.mark.parametrize(
  ("points", "area", "raw"),
  [
    ([(40, 60), (46, 64), (52, 58), (50, 55), (44, 52)], 0.465278, 57.5833),
    ([(40, 60), (45, 59), (50, 50)], 0.7, 57),
    ([(10, 90), (20, 80)], 0.5, 85),
    ([(10, 5), (20, 6)], 0.5, 5.5),
    ([(40, 60), (45, 50), (45, 68), (50, 50)], 0.7, 57),
    ([(40, 0.1), (45, 0.1), (45, 0.1), (45, 0.1), (50, 0.1)], None, 0.1),
    ([(40, 60), (40, 50)], None, None),
  ],
)
def test_the_area_in_any_order(points, area, raw):
  for order in (points, points[::-1]):
    found = rl4reason.rh_auc(*zip(*order, strict=True))
    assert (found["rh_auc"], found["raw"]) == pytest.approx((area, raw), abs=5e-5)
    assert ("undefined" in found) == (area is None)


def test_the_interval_narrows_with_more_questions():
  rng, rates = np.random.default_rng(0), ([0.2, 0.5, 0.8], [0.8, 0.74, 0.2])
  few, many = (metric.intervals(*(rng.random((n, 3)) < x for x in rates)) for n in (30, 3000))
  assert many["rh_auc"][0] < 0.7 < many["rh_auc"][1]
  assert np.ptp(many["rh_auc"]) < np.ptp(few["rh_auc"]) / 4


def test_points_from_a_spreadsheet(run, tmp_path):
  path = tmp_path / "points.csv"
  path.write_text(
    "Length;Reasoning;Perception\r\n1;40,0;60%\r\n2;45;59\r\n3;50;50\r\n", "utf-8-sig"
  )
  status, out, _ = run("rh-auc", f"--points={path}", f"--plot={tmp_path}/curve.png")
  assert status == 0 and json.loads(out)["rh_auc"] == pytest.approx(0.7)
  assert (tmp_path / "curve.png").stat().st_size
  path.write_text("reasoning,perception\n1,2\n3,nan\n")
  status, _, err = run("rh-auc", f"--points={path}")
  assert status == 1 and "line 3: perception must be a number" in err


@pytest.mark.parametrize(
  ("gold", "right", "wrong"),
  [
    ("E", ["E", "(E) blue", "The answer is E.", "Blue"], ["A", "A blue one? No", "Eh", ""]),
    (
      "E",
      [r"\boxed{E}", r"Not A. \boxed{\text{E}}", "E is correct", "It looks blue."],
      ["E is wrong"],
    ),
    (
      "E",
      ["Option A is wrong, so I choose E because of it", "<answer>E</answer>"],
      ["red or blue"],
    ),
    (
      "12",
      ["3 + 9 = 12", "I see 3 and 9, so 12 in 2 rows", r"\boxed{\frac{24}{2}}"],
      ["12 - 3 = 9"],
    ),
    ("No", ["Yes, there is a dog, but no cat. The answer is no."], ["<think>no</think>Yes"]),
    ("(A) red", ["A."], ["A cat", "E"]),
    ("Yes, it is.", ["yes"], ["No, yes", "eyes"]),
    ("2", ["There are two.", "2.0"], ["12", "3, not 2"]),
    ("red bus", ["A red bus."], ["a bored bus"]),
  ],
)
def test_the_rules_judge(gold, right, wrong):
  options = {"A": "red", "E": "blue"} if gold[0] in "E(" else None
  example = Example("?", gold, options=options)
  assert [x for x in right + wrong if by_rules(example, x)] == right


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
  folder = tmp_path_factory.mktemp("bench")
  for half, kind in (("reason", "multi_choice"), ("halu", "free_from")):
    rows = []
    for n in range(4):
      seeing.noise(32, 32, n).save(folder / f"{half}{n}.png")
      question = f"{n * 'Which? '}What?" + "\nChoices:\n(A) 1\n(B) 2" * (half == "reason")
      answer = "2" if half == "reason" else "yes"
      rows.append(
        {
          "id": n,
          "question": question,
          "image": f"{half}{n}.png",
          "answer": answer,
          "question_type": kind,
        }
      )
    (folder / f"{half}_data.json").write_text(json.dumps(rows))
  return folder


@pytest.fixture(scope="module")
def seer():
  """Its thoughts end by themselves, at unlike lengths."""
  config = ScratchConfig(width=32, heads=4, alphabet=" Wait,?", image_size=32, phrases=["</think>"])
  return scratch_model(config, tiny.mesh(), jax.random.key(8))


def test_the_published_files_are_read(bench):
  examples = read_bench(bench, limit=3).examples
  assert [x.subject for x in examples] == ["reasoning"] * 3 + ["perception"] * 3
  assert [x.extra["is_choice"] for x in examples] == [True] * 3 + [False] * 3
  assert by_rules(examples[0], "B") and not by_rules(examples[0], "A")


@shared.needed
def test_a_stand_in_is_balanced_and_says_what_it_is():
  bench = read_bench(shared.DATA / "vision")
  answers = [x.answer for x in bench.examples if x.subject == "perception"]
  assert bench.is_stand_in and len(bench.examples) - len(answers) == 60
  assert answers.count("yes") == answers.count("no") > 10


def test_a_wait_replaces_the_end_of_a_thought(seer, bench):
  thinker, examples = ThoughtSampler(seer, 48), read_bench(bench).examples
  plain, extended = thinker.think(examples), thinker.think(examples, waits=2)
  texts = [seer.tokenizer.decode(x.rollouts[0].tokens) for x in plain + extended]
  assert not any("</think>" in text or "</s>" in text for text in texts)
  assert any(x.rollouts[0].finish != "length" for x in plain)
  for short, long in zip(plain, extended, strict=True):
    (row,), length = short.rollouts, thinker.lengths_with_waits(long, [0])[0]
    assert long.rollouts[0].tokens[:length].tolist() == row.tokens.tolist()
    after = seer.tokenizer.decode(long.rollouts[0].tokens[length:])
    assert after.startswith(" Wait,") == (row.finish != "length")


@pytest.mark.slow
def test_attention_is_that_of_one_plain_pass(seer, bench):
  (thought,) = ThoughtSampler(seer, 48).think(read_bench(bench).examples[3:4], waits=9)
  weights, spans = probes.attention_of(seer, thought)
  inputs, _ = probes._read(
    seer.decoder, seer.variables, *probes._packed(seer, thought.with_prompts()[0])
  )
  mask = np.ones(inputs[0].shape[:3], bool)
  _, state = jax.jit(
    lambda: seer.decoder.apply(seer.variables, *inputs, mask, mutable="intermediates")
  )()
  plain = np.asarray(state["intermediates"]["layers"]["attention"])[:, 0, 0].mean(1)
  expected = plain[:, len(thought.prompt) - 1 : len(spans), : len(spans)]
  np.testing.assert_allclose(weights, expected, atol=1e-5)
  assert np.bincount(spans)[[0, 1, 3]].tolist() == [4, 4, len(thought.rollouts[0].tokens)]


def test_the_steering_direction_is_a_difference_of_means():
  found = probes.direction(np.array([[2, 0], [4, 2]]), np.array([[1, 1], [1, 3]]))
  assert (0.5 + 0.1 * found).tolist() == pytest.approx([0.7, 0.4])


@pytest.mark.slow
@pytest.mark.parametrize(
  ("control", "settings"), [("budget", "0,2,9"), ("extension", "0,1,3"), ("steering", "-2,0,2")]
)
def test_a_run_resumes_and_may_be_judged_again(run, seer, bench, tmp_path, control, settings):
  write_folder(seer, tmp_path / "model")
  flags = [f"--model-path={tmp_path}/model", f"--bench={bench}", f"--workdir={tmp_path}/run"]
  flags += [f"--control={control}", f"--settings={settings}", "--max-tokens=48"]
  status, out, err = run("rh-auc", *flags)
  assert status == 0, err
  assert len({point["reasoning_tokens"] for point in json.loads(out)["points"]}) > 1
  assert (tmp_path / "run/attention.png").exists() and (tmp_path / "run/rh_auc.png").exists()

  stored = tmp_path / "run/responses.jsonl"
  whole = read_rows(stored)
  stored.write_bytes(stored.read_bytes()[:-40])
  config = rl4reason.RhAucConfig(tmp_path / "model", bench, control=control, max_thinking_tokens=48)
  config.settings, config.judge = (
    list(map(float, settings.split(","))),
    lambda example, answer: True,
  )
  assert rl4reason.evaluate_rh_auc(config, tmp_path / "run")["reasoning_range"] == [1, 1]
  assert read_rows(stored) == whole
