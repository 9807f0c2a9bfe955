"""The layouts of public data sets and of other trainers are read with no flags."""

import json
from pathlib import Path

import pytest

import rl4reason
from rl4reason import (
  CorrectAnswer,
  Dataset,
  Example,
  PromptConfig,
  Response,
  UserError,
  load_examples,
)
from rl4reason.data.images import data_url
from rl4reason.models.scratch import ScratchConfig
from rl4reason.models.tokenizer import scratch_tokenizer
from rl4reason.sampling.prompts import Prompter
from rl4reason.training.config import stage_configs
from rl4reason.training.datasets import Problems
from tests import shared, tiny

FAULTS = shared.DATA.parent / "faults"
has_faults = pytest.mark.skipif(not FAULTS.exists(), reason="its files are not beside the checkout")


def said(*turns):
  """Messages from texts that start with their role's first letter."""
  roles = {role[0]: role for role in ("system", "user", "assistant", "tool")}
  return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


@pytest.fixture(scope="module")
def render():
  tokenizer = scratch_tokenizer(ScratchConfig().alphabet)
  return lambda example, **prompt: Prompter(tokenizer, PromptConfig(**prompt)).render(example)


def earns(example, answer):
  return bool(CorrectAnswer()(example, Response(f"\\boxed{{{answer}}}")))


CHATML = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\nSo"


@pytest.mark.parametrize(
  ("row", "prompt", "answer", "solution"),
  [
    ({"prompt": said("s S", "u 1", "a 2", "u q"), "answer": 3}, "S<q>1<a>2</s><q>q<a>", "3", None),
    ({"messages": said("u 1", "a 2", "u q", "a #### 3")}, "<q>1<a>2</s><q>q<a>", "3", "#### 3"),
    ({"prompt": said("u q", "a So\n"), "answer": 3}, "<q>q<a>So\n", "3", None),
    ({"prompt": said("s S", "u q!"), "problem": "q", "answer": 3}, "S<q>q!<a>", "3", None),
    ({"prompt": said("u q"), "solution": "$3$"}, "<q>q<a>", "$3$", "$3$"),
    ({"prompt": said("u q"), "completion": said("a #### 3")}, "<q>q<a>", "3", "#### 3"),
    ({"prompt": CHATML, "answer": 3}, "S<q>q<a>So", "3", None),
    (
      {"instruction": "q", "output": "3", "history": [["1", "2"]], "system": "S"},
      "S<q>1<a>2</s><q>q<a>",
      "3",
      "3",
    ),
    (
      {"question": "q", "table": [["a", 1], ["b", 2]], "hint": "h", "answer": 3},
      "<q>a | 1\nb | 2\n\nHint: h\n\nq<a>",
      "3",
      None,
    ),
    ({"query": "q", "response": "So. The answer is: 3"}, "<q>q<a>", "3", "So. The answer is: 3"),
    (
      {
        "prompt": "q",
        "answer": "<answer>1+2</answer>",
        "reward_model": {"ground_truth": {"target": 3}},
      },
      "<q>q<a>",
      "3",
      "<answer>1+2</answer>",
    ),
    (
      {"prompt": "q", "completion": "It is a long way to the shop."},
      "<q>q<a>",
      "",
      "It is a long way to the shop.",
    ),
    (
      {"question": "q", "options": "(A) 1 (B) 2, or C) 3", "answer": "B"},
      "<q>q\n\nA) 1\nB) 2, or C) 3<a>",
      "B",
      None,
    ),
    ({"input": "q\n(A) x\n(B) y", "target": "(B)"}, "<q>q\n(A) x\n(B) y<a>", "B", None),
  ],
)
def test_all_of_a_row_reaches_the_prompt(render, row, prompt, answer, solution):
  (example,) = load_examples([row])
  assert (render(example), example.answer, example.solution) == (f"<s>{prompt}", answer, solution)
  assert example.row() == row


def test_the_prompts_own_system_message_and_template_win(render):
  example = Example(said("s S", "u q"))
  assert (
    render(example, system="T") == "<s>T<q>q<a>" and render(example, template="raw") == "S\n\nq"
  )
  assert render(Example(CHATML), template="raw") == CHATML
  with pytest.raises(UserError, match="has earlier turns"):
    render(Example(said("u 1", "a 2", "u q")), template="math")


def test_one_question_after_two_histories_is_two_problems():
  a, b = (Example(said(f"u {n}", "a 2", "u Double it.")) for n in (1, 2))
  (stored,) = load_examples([{"question": a.question} | a.details()])
  assert stored.fingerprint() == a.fingerprint() != b.fingerprint()


@pytest.mark.parametrize(
  "text",
  [
    '[[{"from": "human", "value": "q"}, {"from": "assistant", "ground_truth": {"value": "3"}}]]',
    '[{"role": "user", "content": "q"}, {"role": "assistant", "content": "#### 3"}]\n',
    '{"98": {"question": "q", "choices": null, "answer": "3"}}',
    '{"content": "q", "answer": "3"}',
  ],
)
def test_rows_in_other_containers(tmp_path, text):
  (tmp_path / "a.json").write_text(text)
  assert [(x.question, x.answer) for x in load_examples(tmp_path / "a.json")] == [("q", "3")]


def choices(*answers, options=("2", "3", "4", "5")):
  return [{"question": "q", "options": list(options), "answer": x} for x in answers]


@pytest.mark.parametrize(
  ("rows", "labels"),
  [
    (choices(3, 0, 2), "DAC"),
    (choices(3, 1, 4), "CAD"),
    (choices(3, 5), "BD"),
    (choices("A", "x", options="xAy"), "BA"),
    (choices("2.0", options=["0.5", "1.0", "2.0"]) + choices("y", options="xy"), "CB"),
    (choices(*[2] * 1500, 0), "C" * 1500 + "A"),
  ],
  ids=lambda _: "",
)
def test_a_files_answers_name_options_in_one_way(rows, labels):
  assert "".join(example.answer for example in load_examples(rows)) == labels


def test_answers_that_fit_several_ways_are_refused_whatever_the_limit(tmp_path):
  path = tmp_path / "a.json"
  path.write_text(json.dumps(choices(3, 2)))
  with pytest.raises(UserError, match="style is text or from_0 or from_1"):
    load_examples(path)
  assert load_examples(Dataset(path, answer_style="text"))[0].answer == "B"
  path.write_text(json.dumps(choices(1, 2, 3, 4)))
  assert load_examples(Dataset(path, limit=1))[0].answer == "A"


@pytest.mark.parametrize("gold", ["AD", ["D", "A"], "A, D"])
def test_several_right_options_are_all_needed(gold):
  (example,) = load_examples(choices(gold))
  responses = ("AD", r"\text{D and A}", "(A), (D)", "A", "ABD")
  assert [earns(example, x) for x in responses] == [True, True, True, False, False]


def test_the_right_answer_is_shuffled_among_the_wrong_ones():
  wrong = {f"Incorrect Answer {n}": f"no {n}" for n in (1, 2, 3)}
  examples = load_examples(
    [{"Question": f"q{n}", "Correct Answer": "yes"} | wrong for n in range(40)]
  )
  assert {x.answer for x in examples} == {*"ABCD"}
  assert all(x.options[x.answer] == "yes" and "no 3" in x.question for x in examples)


def test_a_field_beside_the_answer_never_stands_in_for_it():
  rows = [{"question": "q", "answer": x, "label": "maths"} for x in ("1", "")]
  assert [example.answer for example in load_examples(rows)] == ["1", ""]


def test_a_row_without_an_answer_is_left_out_unless_it_needs_none(caplog):
  rows = [
    {"problem": f"q{n}", "solution": x} for n, x in enumerate(["#### 1", "A proof.", "#### 2"])
  ]
  assert len(load_examples(rows)) == 2 and "1 row(s) have no answer" in caplog.text
  config = tiny.config(method="sft", data__train=rows, reward=lambda example, response: 0)
  assert len(Problems.read(config, stage_configs(config)).train[""]) == 3


def test_a_trace_is_a_sample_that_is_right(tmp_path):
  rows = [{"question": "q", "answer": 3, "responses": x} for x in (["2", "so 3"], ["2", "4"])]
  (tmp_path / "a.json").write_text(json.dumps(rows))
  found = load_examples(Dataset(tmp_path / "a.json", solution_field="responses"))
  assert [example.solution for example in found] == ["so 3", None]
  with pytest.raises(UserError, match="is for GSM8K's form"):
    load_examples(Dataset(tmp_path / "a.json", solution_field="responses", rewrite="programs"))


def test_images_inside_messages_numbered_columns_and_base64():
  from PIL import Image

  small, large = (data_url(Image.new("RGB", (side, side))) for side in (2, 3))
  parts = [{"type": "text", "text": "q"}, {"type": "image_url", "image_url": {"url": small}}]
  rows = [
    {"prompt": [{"role": "user", "content": [*parts, {"type": "image", "image": large}]}]},
    {"question": "q", "image_1": small.partition(",")[2], "image_2": large, "image_3": None},
  ]
  for example in load_examples(rows):
    assert [image.size[0] for image in example.images] == [2, 3]


@pytest.mark.parametrize(("weight", "tokens"), [(0, 4 * 2), (1, 4 * (5 + 2))])
def test_sft_trains_on_each_turn_that_has_weight(tmp_path, weight, tokens):
  chats = [said(f"u 12{n}", "a 9999", "u 0", f"a {n}") for n in range(4)]
  for chat in chats:
    chat[1]["weight"] = weight
  config = tiny.config(method="sft", steps=1, prompts_per_step=4, data__eval=None)
  config.data.train = [{"messages": chat} for chat in chats]
  rl4reason.train(config, tmp_path)
  assert tiny.metrics(tmp_path)[0]["trained_tokens"] == tokens


def test_a_prefill_starts_each_response_and_is_not_trained_on(model):
  examples = [Example(said("u 1", "a 77")), Example("2")]
  sampling = rl4reason.SamplingConfig(2)
  first, second = rl4reason.rollout(
    model, examples, n=4, key=rl4reason.step_key(0, 0), sampling=sampling
  )
  assert model.tokenizer.decode(first.prompt).endswith("<a>77")
  assert all(x.text.startswith("77") and len(x.tokens) <= 2 for x in first.responses)
  assert {x.prefill for x in second.responses} == {""}
  options = {"max_new_tokens": 3}
  assert rl4reason.generate(model, [said("u 1")], **options) == rl4reason.generate(
    model, ["1"], **options
  )


def test_hugging_face_datasets(tmp_path, monkeypatch):
  import datasets

  monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
  monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
  rows = [{"prompt": said("s S", f"u q{n}"), "answer": str(n)} for n in range(3)]
  dataset = datasets.Dataset.from_list(rows).with_format("numpy")
  (tmp_path / "set").mkdir()
  dataset.to_parquet(tmp_path / "set/test.parquet")
  expected = load_examples(rows)
  assert load_examples(dataset) == load_examples(f"hf:{tmp_path}/set") == expected
  config = tiny.config(data__train=dataset, data__eval=dataset.select([0]))
  assert Problems.read(config, stage_configs(config)).held_out == expected[:1]
  with pytest.raises(UserError, match="has the splits train"):
    load_examples(datasets.DatasetDict(train=dataset))


def test_the_tfds_config_trains_from_tfds_own_builder(tmp_path, monkeypatch):
  from rl4reason.data.formats.tfds import offline_tfds

  def download(manager, urls):
    for split in urls:
      row = {"question": f"What is 1 + 1 in {split}?", "answer": "1 + 1 = 2\n#### 2"}
      (tmp_path / split).write_text(json.dumps(row))
    return {split: tmp_path / split for split in urls}

  monkeypatch.setattr(offline_tfds().download.DownloadManager, "download_and_extract", download)
  monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
  config = tiny.config(steps=1, data=rl4reason.load_config("grpo_gsm8k_tfds").data)
  (example,) = load_examples(config.data.train)
  assert (example.answer, example.solution) == ("2", "1 + 1 = 2\n#### 2")
  assert rl4reason.train(config, tmp_path / "run")["eval_problems"] == 1


@has_faults
def test_the_public_layouts(render):
  for name, rows in json.loads((FAULTS / "files/expected.json").read_text()).items():
    examples = load_examples(FAULTS / "files" / name)
    assert len(examples) == len(rows), name
    for example, (text, answer) in zip(examples, rows, strict=True):
      assert text in render(example) and earns(example, answer) and not earns(example, "999"), name


@has_faults
def test_the_layouts_from_the_field():
  for name, case in json.loads((FAULTS / "field/expected.json").read_text()).items():
    if Path(name).suffix and case["check"] not in ("served", "sft"):
      examples = load_examples(FAULTS / "field" / name)
      for example, row in zip(examples, case.get("rows", ()), strict=False):
        assert example.answer == row["answer"] and row.get("in_question", "") in example.question
        assert [x.size[0] for x in example.images] == row.get("image_sides", [])
        assert row.get("solution", example.solution) == example.solution
      if case["check"] == "reward":
        assert [earns(examples[0], x) for x in case["right"] + case["wrong"]] == [1, 1, 1, 0]
      elif case["check"] == "option_text":
        assert [x.options[x.answer] for x in examples] == case["right"]
      elif case["check"] == "option_index":
        assert [list(x.options).index(x.answer) for x in examples] == case["right"]
