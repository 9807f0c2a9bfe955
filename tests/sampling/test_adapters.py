"""TRL's environments as they are, and a real OpenEnv server on loopback."""

import functools
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import jax
import pytest

import rl4reason
from rl4reason import Example, SamplingConfig, UserError
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample
from tests import talking, tiny

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def talker():
  return talking.model()


class Tally:
  """An environment as TRL's documentation shows them."""

  def reset(self, target, **kwargs) -> str:
    self.total, self.target = 0, target
    return str(target)

  def add(self, amount: int) -> int:
    """Adds to the total.

    Args:
      amount: What to add.
    """
    self.total += amount
    return self.total

  def get_reward(self) -> float:
    return float(self.total == self.target)


class Silent:
  async def reset(self, **kwargs):
    return "33"


def totals(environments, **kwargs):
  return [x.total for x in environments]


def test_a_trl_environment_has_its_tools_its_state_and_its_rewards(talker):
  rows = [{"question": "0", "target": 2, "environment": name} for name in ("tally", "silent")]
  examples = rl4reason.load_examples(rows, keep_unanswered=True)
  environment = rl4reason.trl_environment({"tally": lambda: Tally(), "silent": Silent})
  groups = rl4reason.rollout(
    talker, examples, n=16, key=KEY, sampling=SamplingConfig(32), environment=environment
  )
  prompts = [talker.tokenizer.decode(group.prompt) for group in groups]
  assert prompts[0].endswith("<q>02<a>") and prompts[1] == "<s><q>033<a>"

  (scored,) = rl4reason.score(
    [rl4reason.trl_reward(totals), rl4reason.EnvironmentReward()], groups[:1]
  )
  answered = [[x for x in response.turns if x.reply] for response in scored.responses]
  added = [
    sum(x.arguments.get("amount", 0) for y in turns for x in y.tool_calls) for turns in answered
  ]
  assert len(set(added)) > 2 and scored.scores.terms["totals"].tolist() == added
  assert scored.scores.terms["environment_reward"].tolist() == [x == 2 for x in added]


def test_an_environments_reward_replaces_the_default_and_joins_a_chosen_one(tmp_path):
  config = talking.config(environment=rl4reason.trl_environment(Tally))
  config.reward = rl4reason.CorrectAnswer()
  assert rl4reason.resolve_config(config).reward == rl4reason.EnvironmentReward()
  assert not rl4reason.resolve_config(config).prompt.instruction
  config.reward = rl4reason.trl_reward(totals)
  rl4reason.train(config, tmp_path)
  last = tiny.metrics(tmp_path)[-1]
  assert last["reward"] == last["reward/totals"] + last["reward/environment_reward"] > 0
  assert last["tool_calls"] and last["grad_norm"] and last["logprob_gap"] < 1e-5


@pytest.fixture(scope="module")
def server():
  with socket.create_server(("127.0.0.1", 0)) as listener:
    command = [
      sys.executable,
      Path(__file__).with_name("open_env_server.py"),
      str(listener.fileno()),
    ]
    process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
  httpx.get(f"{url}/sessions", timeout=200)
  yield url
  process.kill()
  process.wait()


def wait_for_sessions(server, are_open):
  for _ in range(1200):
    if bool((sessions := httpx.get(f"{server}/sessions").json())["open"]) == are_open:
      return sessions
    time.sleep(0.05)
  raise AssertionError(sessions)


def test_a_run_shares_a_servers_few_sessions_and_takes_its_rewards(server, tmp_path):
  config = talking.config(environment=rl4reason.OpenEnv(f"{server}/text"))
  config.reward, config.sampling.stop = rl4reason.CorrectAnswer(), list("0123")
  rl4reason.train(config, tmp_path)
  assert wait_for_sessions(server, False)["most"] == 3
  rollouts = [x for x in rl4reason.read_rollouts(tmp_path) if x["finish"] != "length"]
  assert len({x["reward"] for x in rollouts}) > 1
  for rollout in rollouts:
    assert rollout["reward"] == sum(len(turn["text"].strip()) % 2 for turn in rollout["turns"])


def test_a_json_action_that_is_wrong_goes_back_to_the_model(server):
  model = rl4reason.init_model(rl4reason.ModelConfig(), tiny.mesh())
  prompter = Prompter(
    model.tokenizer, rl4reason.PromptConfig("raw"), rl4reason.OpenEnv(f"{server}/json")
  )
  assert '"amount"' in prompter.render("?")
  for turn, reply in [
    ("no", "Error: write"),
    ('{"amount": "x"}', "Error: amount"),
    ('So {"amount": 7}', "3"),
  ]:
    script = model.tokenizer.encode(f"{turn}</s>")
    start = prompter.start(Example("?"), script=script)
    (group,) = sample(model, [start], SamplingConfig(len(script) + 1), KEY).groups
    assert group.rollouts[0].turns[0].reply[0].startswith(reply)
  assert group.rollouts[0].ending.reward == 1


def test_an_mcp_servers_tools_are_offered_and_keep_their_state(server, talker):
  environment = rl4reason.OpenEnv(f"{server}/mcp")
  assert (
    Prompter(talker.tokenizer, rl4reason.PromptConfig(), environment)
    .render("0")
    .endswith("<q>0<a>")
  )
  assert [x["function"]["name"] for x in environment.schemas(Example(""))] == ["add"]
  (group,) = rl4reason.rollout(
    talker, [Example("0")], n=8, key=KEY, sampling=SamplingConfig(32), environment=environment
  )
  assert max(sum(len(x.reply) for x in response.turns) for response in group.responses) > 1
  for response in group.responses:
    total = 0
    for turn in response.turns:
      for call, reply in zip(turn.tool_calls, turn.reply, strict=True):
        assert reply == str(total := total + call.arguments["amount"])


def test_a_call_that_hangs_and_kill_9_leave_no_session(server, model):
  slow = rl4reason.OpenEnv(f"{server}/text", reset=lambda _: {"seed": 0, "pause": 2})
  sampling = SamplingConfig(32, stop=list("0123456789"), call_seconds=0.5)
  with pytest.raises(UserError, match="gave no answer"):
    rl4reason.rollout(model, [Example("0")], n=4, key=KEY, sampling=sampling, environment=slow)
  wait_for_sessions(server, False)

  script = f"""
import asyncio, rl4reason
from rl4reason.runtime import threads
from rl4reason.sampling.environments import Episode
server, example = rl4reason.OpenEnv("{server}/text"), rl4reason.Example("")
async def hold():
  async with Episode(server, example, 60):
    await asyncio.sleep(600)
server.schemas(example)
threads.wait_for(hold())
"""
  with subprocess.Popen([sys.executable, "-c", script]) as process:
    wait_for_sessions(server, True)
    process.kill()
  wait_for_sessions(server, False)


def test_a_missing_server_is_named(server, model):
  rollout = functools.partial(rl4reason.rollout, model, [Example("0")], n=1, key=KEY)
  with pytest.raises(UserError, match="No OpenEnv server answers"):
    rollout(environment=rl4reason.OpenEnv(f"{server}/nothing"))
