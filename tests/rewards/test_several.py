"""Lists of rewards, asynchronous ones, TRL's, and a served judge."""

import asyncio
import json
import sys

import jax
import numpy as np
import pytest

import rl4reason
from benchmarks.speed.judge_server import serving
from rl4reason import CorrectAnswer, Example, Judge, Response, TagFormat, UserError, trl_reward
from rl4reason.rewards.scoring import score_group, start_scoring
from tests import tiny

EXAMPLE = Example("q", "1")
RESPONSES = [Response(r"\boxed{1}"), Response("<think></think><answer></answer>")]


def brief(example, response):
  return -0.01 * len(response.text)


def test_a_list_is_summed_and_logged_by_name_and_keeps_the_verifiers_verdict():
  scores = score_group([TagFormat(), CorrectAnswer(), brief, brief], EXAMPLE, RESPONSES)
  assert list(scores.terms) == ["tag_format", "correct_answer", "brief", "brief_4"]
  np.testing.assert_allclose(scores.total, [1 - 0.18, 1 - 0.64])
  assert scores.right.tolist() == [True, False]
  assert not score_group([TagFormat(), TagFormat(["x"])], EXAMPLE, RESPONSES).has_verdicts


def test_a_trl_function_gets_the_rows_own_columns_and_none_has_no_advantage(model):
  chat, calls = [{"role": "user", "content": "1"}], []

  def accuracy_reward(prompts, completions, solution, **columns):
    calls.append((prompts, completions, solution, columns["level"]))
    return [1.0, None, 0.0, 0.0]

  async def length_reward(completion_ids):
    return [None] * len(completion_ids)

  examples = rl4reason.load_examples(
    [{"prompt": chat, "solution": "so #### 1", "level": "Level 2"}]
  )
  groups = rl4reason.rollout(
    model, examples, n=4, key=jax.random.key(0), sampling=rl4reason.SamplingConfig(2)
  )
  scored = rl4reason.score([trl_reward(accuracy_reward, 0.5), trl_reward(length_reward)], groups)
  texts = [model.tokenizer.hf.decode(x.tokens, True) for x in groups[0].responses]
  assert texts != [x.text for x in groups[0].responses]  # One has sampled a special token.
  completions = [[{"role": "assistant", "content": text}] for text in texts]
  assert calls == [([chat] * 4, completions, ["so #### 1"] * 4, ["Level 2"] * 4)]
  assert scored[0].scores.right.tolist() == [True, False, False, False]
  learner = rl4reason.make_learner(model, rl4reason.Objective.named("trl"), tiny.optax.identity())
  advantages = [x.advantages[:1].sum() for x in learner.make_batch(scored).sequences]
  expected = np.array([2, 0, -1, -1]) / 6 / (np.std([0.5, 0, 0], ddof=1) + 1e-4)
  np.testing.assert_allclose(advantages, expected, rtol=1e-6)


@pytest.mark.parametrize("objective", ["grpo", "dapo"])
def test_an_async_reward_runs_a_whole_step_at_once_and_changes_no_result(model, objective):
  config = tiny.config(objective=objective, prompts_per_step=8, sampling__max_rows=8)
  examples, waiting, everyone = rl4reason.load_examples("echo:train")[:24], [], asyncio.Event()
  plain = tiny.collect(model, config, examples)

  async def reward(example, response):
    waiting.append(response)
    if len(waiting) == 64:
      everyone.set()
    await asyncio.wait_for(everyone.wait(), 60)  # Groups finish one by one, in 8 slots.
    return CorrectAnswer("last-number")(example, response)

  config.reward = reward
  found = tiny.collect(model, config, examples)
  assert [x.rewards.tolist() for x in found] == [x.rewards.tolist() for x in plain]
  assert (len(waiting) > 64) == (objective == "dapo")


@pytest.mark.parametrize("fault", [lambda: {}["key"], lambda: sys.exit(0)])
def test_an_async_rewards_fault_is_never_a_wrong_answer(fault):
  async def reward(example, response):
    return fault()

  with pytest.raises(UserError, match="The reward raised"):
    start_scoring(reward, [(EXAMPLE, RESPONSES)])()


@pytest.mark.parametrize(
  ("rubric", "reply", "value", "errors"),
  [
    (None, "They agree.\n**Verdict: Yes**", 1, 0),
    (None, "It says 'Verdict: yes'.\nVerdict: no", 0, 0),
    (None, "It says\nVerdict: yes\nbut I am not sure.", 0, 1),
    ("Be kind.", "<think>Score: 9</think>Score: 7/10", 0.7, 0),
    ("Be kind.", "Score: 70", 0, 1),
    (None, "They agree. **Final Verdict:** yes", 1, 0),
    (None, "Verdict:\nNo.", 0, 0),
    (None, "It says 'Verdict: yes'", 0, 1),
    ("Be kind.", "Overall score: 7 out of 10.", 0.7, 0),
    ("Be kind.", "Score: 4 out of 5", 0, 1),
  ],
)
def test_a_judge_counts_only_its_last_line(monkeypatch, rubric, reply, value, errors):
  monkeypatch.setenv("OPENAI_API_KEY", "secret")
  with serving(reply) as (url, requests):
    scores = score_group(Judge(url, "judge", rubric), EXAMPLE, [Response('<think>2</think>"1"')])
  assert (scores.total[0], scores.errors, scores.counts[0]) == (value, errors, not errors)
  ((headers, body),) = requests
  case = json.loads(body["messages"][1]["content"])
  assert (case["response"], case["reference_answer"]) == ('"1"', "1") and "secret" not in str(
    headers
  )


CONFIG = """
import os
import rl4reason

class Twice(rl4reason.Environment):
  turns = 0

  def step(self, turn):
    self.turns += 1
    return "0" if self.turns == 1 else None

def correct(example, response):
  return len(response.turns) == 2 and example.extra["odd"]

async def shaped(example, response):
  return 0.25

def get_config():
  config = rl4reason.load_config("grpo_tiny")
  config.steps, config.mesh.fsdp, config.evaluation.k = 0, 1, 2
  config.data.eval = [{"question": str(n), "odd": n % 2} for n in range(4)]
  config.environment, config.reward = Twice(), [correct, shaped]
  config.sampling.max_new_tokens, config.sampling.stop = 8, list("0123456789\\n<")
  return config
"""


def test_evaluation_takes_any_reward_and_environment(run, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "mine.py").write_text(CONFIG)
  results = rl4reason.train(rl4reason.load_config("mine.py"), "run")["pass_at_k"]
  command = "eval", "--config=mine.py", "--model-path=run", "--k=2", "--workdir=samples"
  for found in (
    results,
    json.loads(run(*command)[1]),
    json.loads(run("eval", "--responses=samples")[1]),
  ):
    assert (found["pass@2"], found["reward"], found["reward/shaped"]) == (0.5, 0.75, 0.25)
  (tmp_path / "mine.py").write_text(CONFIG.replace("[correct, shaped]", "shaped"))
  assert "the reward have changed" in run(*command)[2]
  alone = json.loads(run(*command[:-1], "--limit=2")[1])
  assert (alone["reward"], alone["problems"]) == (0.25, 2) and "pass@1" not in alone


@pytest.mark.parametrize("call", ['<tool_call>\n{"name": "f"}\n</tool_call>', '{"name": "f"}'])
def test_a_trl_function_gets_tool_calls_apart_from_the_content(call):
  seen, thought = [], "<think>Hm.</think>"
  turn = rl4reason.Turn(f"{thought}\n{call}", ("7",), (rl4reason.ToolCall("f"),), "tool")
  (example,) = rl4reason.load_examples([{"prompt": [{"role": "user", "content": "1"}]}])
  reward = trl_reward(lambda completions: seen.extend(completions[0]) or [0])
  reward(example, [Response("", turns=(turn, rl4reason.Turn("7")))])
  assert [x["content"] for x in seen] == [thought, "7", "7"]
  assert seen[0]["tool_calls"][0]["function"]["name"] == seen[1]["name"] == "f"
