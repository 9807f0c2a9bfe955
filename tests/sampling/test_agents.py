"""Agents that use the real `openai` client are trained on the very tokens that were sampled."""

import asyncio
import itertools
import json
import random
import threading

import jax
import numpy as np
import openai
import optax
import pytest

import rl4reason
from rl4reason import Example, SamplingConfig, UserError
from rl4reason.cli.main import main
from rl4reason.data.images import data_url
from tests import seeing, talking, tiny

KEY = jax.random.key(0)
ADD = {
  "name": "add",
  "parameters": {"type": "object", "properties": {"amount": {"type": "integer"}}},
}


@pytest.fixture(scope="module")
def talker():
  return talking.model()


async def forgetful(example, client):
  """Calls tools, then replaces its history by a summary, and then asks three things at once."""
  messages, total = [{"role": "user", "content": example.question}], 0

  async def ask(messages, **options):
    await asyncio.sleep(random.random() / 50)
    reply = await client.chat.completions.create(
      model="policy", messages=messages, max_tokens=8, **options
    )
    return reply.choices[0].message

  for _ in range(2):
    messages.append(said := await ask(messages, tools=[{"type": "function", "function": ADD}]))
    for call in said.tool_calls or ():
      total += json.loads(call.function.arguments)["amount"]
      messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total % 4)})
    messages += [] if said.tool_calls else [{"role": "user", "content": "1"}]
  summaries = [[{"role": "user", "content": text}] for text in (str(total % 4), "22", "22")]
  await asyncio.gather(*map(ask, summaries))
  return str(total)


def play(model, agent, n=4, **limits):
  sampling = SamplingConfig(**{"max_new_tokens": 64, "temperature": 1.5} | limits)
  examples = [Example("0"), Example("11")]
  return rl4reason.rollout(model, examples, n=n, key=KEY, sampling=sampling, agent=agent)


def test_the_trainer_sees_what_the_sampler_did_in_every_branch(talker):
  groups = play(talker, forgetful)
  rows = [row for group in groups for row in group.with_prompts()]
  assert all(len(row.turns) == 5 and len(row.breaks) >= 3 for row in rows)
  assert any(turn.tool_calls and turn.replied_by == "tool" for row in rows for turn in row.turns)
  for row, found in zip(rows, itertools.chain(*rl4reason.logprobs(talker, groups)), strict=True):
    np.testing.assert_allclose(found, row.logprobs[row.sampled], atol=1e-5)
  again = [row for group in play(talker, forgetful, max_rows=3) for row in group.with_prompts()]
  assert [x.tokens.tolist() for x in again] == [x.tokens.tolist() for x in rows]

  # Each branch has its rollout's advantage, and a plain forward pass gives the same gradient.
  advantages = np.arange(8.0) - 3
  objective = rl4reason.Objective(normalisation="token")
  learner = rl4reason.make_learner(talker, objective, optax.identity(), micro_batch_tokens=512)
  batch = learner.make_batch(groups, advantages.reshape(2, 4))
  branches = [
    (tokens, sampled * advantage)
    for row, advantage in zip(rows, advantages, strict=True)
    for tokens, sampled in zip(
      *(np.split(x, row.breaks) for x in (row.tokens, row.sampled)), strict=True
    )
  ]
  width = max(len(tokens) for tokens, _ in branches)
  tokens, weights = (
    np.array([np.pad(x, (0, width - len(x))) for x in own]) for own in zip(*branches, strict=True)
  )

  def loss_fn(params):
    logprobs, _ = tiny.plain_logprobs(talker.decoder, {"params": params}, tokens, 1.5)
    return -(logprobs * weights[:, 1:]).sum() / sum(row.sampled.sum() for row in rows)

  expected = jax.grad(loss_fn)(talker.variables["params"])
  tiny.assert_trees_close(learner.grads(learner.init(talker), batch)["params"], expected)


def test_a_conversation_that_only_grows_is_one_branch_of_the_sampled_tokens(talker):
  def blocking(example, client):
    text = "0"
    for _ in range(3):
      text += client.completions.create(model="x", prompt=text, max_tokens=4).choices[0].text + "1"
    return text

  sampling = SamplingConfig(64, ignore_stop_tokens=True)
  (group,) = rl4reason.rollout(
    talker, [Example("")], n=4, key=KEY, sampling=sampling, agent=blocking
  )
  for row, response in zip(group.with_prompts(), group.responses, strict=True):
    assert not row.breaks and row.sampled.sum() == 12
    assert talker.tokenizer.decode(row.tokens) + "1" == response.text


async def ask(client, text="0", **options):
  return await client.chat.completions.create(
    model="policy", messages=[{"role": "user", "content": text}], **options
  )


def test_an_agent_that_never_stops_is_ended_at_the_token_limit(talker):
  ended = []

  async def endless(example, client):
    try:
      while True:
        try:
          await ask(client)
        except openai.BadRequestError:
          await asyncio.sleep(0.01)
    finally:
      ended.append(example)

  rows = [row for group in play(talker, endless, max_new_tokens=20) for row in group.rollouts]
  assert {(row.finish, row.sampled.sum()) for row in rows} == {("length", 20)} and len(ended) == 8


def test_an_error_that_the_model_may_have_caused_is_counted_and_others_stop_the_run(talker):
  async def tripped(example, client):
    return json.loads("{" + (await ask(client)).choices[0].message.content)

  response = play(talker, tripped)[0].responses[0]
  assert response.text == "" and "JSONDecodeError" in response.ending.error

  async def cut_off(example, client):
    await ask(client)
    raise RuntimeError("The search failed.") from ConnectionResetError()

  async def hanging(example, client):
    await asyncio.Event().wait()

  for agent, message in [
    (cut_off, "The search failed"),
    (lambda example, client: example.mistyped, "AttributeError"),
    (lambda example, client: threading.Event().wait(1), "gave no answer in 0.3 s"),
    (hanging, "gave no answer in 0.3 s"),
  ]:
    with pytest.raises(UserError, match=message):
      play(talker, agent, call_seconds=0.3 if "answer" in message else 60)


CONFIG = """
import agents
from tests import talking

agents.set_tracing_disabled(True)

async def agent(example, client):
  total = 0

  @agents.function_tool
  def add(amount: int) -> int:
    "Adds to the total."
    nonlocal total
    total += amount
    return total

  own = agents.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key)
  model = agents.OpenAIChatCompletionsModel("policy", own)
  adder = agents.Agent("adder", tools=[add], model=model)
  await agents.Runner.run(adder, example.question, max_turns=3)
  return str(total)

def get_config():
  return talking.config(agent=agent, reward=lambda x, response: response.text == "0")
"""


def test_an_agent_of_a_public_framework_trains_resumes_and_is_evaluated(tmp_path, capsys):
  (path := tmp_path / "adder.py").write_text(CONFIG)
  config = rl4reason.load_config(str(path))
  rl4reason.train(config, tmp_path / "whole")
  for config.steps in (1, 2):
    rl4reason.train(config, tmp_path / "parts")
  whole, parts = (
    list(map(tiny.without_scheduling, tiny.metrics(tmp_path / x))) for x in ("whole", "parts")
  )
  # Timing decides which rows share a batch, which shows in the last digits.
  assert whole == [pytest.approx(x, rel=1e-4, abs=1e-5) for x in parts]
  assert any(x["grad_norm"] for x in whole)
  assert all(x.get("logprob_gap", 0) < 1e-5 for x in whole)

  flags = [f"--config={path}", f"--model-path={tmp_path}/whole", f"--workdir={tmp_path}/eval"]
  assert main(["eval", *flags, "--k=8", "--temp=1"]) == 0
  assert 0 < json.loads(capsys.readouterr().out)["pass@1"] < 1


def test_what_an_agent_cannot_go_with_is_refused(tmp_path):
  for changes, message in [
    ({"guide": "r3"}, "no guide"),
    ({"environment": rl4reason.Environment()}, "not both"),
    ({"agent": lambda example, client: "1"}, "never called the policy"),
  ]:
    with pytest.raises(UserError, match=message):
      rl4reason.train(
        talking.config(**{"agent": forgetful, "data__eval": None} | changes), tmp_path / message
      )


def test_a_call_can_be_demanded_and_a_damaged_image_is_refused(tmp_path):
  seer = rl4reason.load_model(seeing.save_random(tmp_path, "qwen2_5_vl"), tiny.mesh())
  whole = data_url(seeing.noise(16, 16))

  async def looking(example, client):
    def shown(url):
      return [{"type": "image_url", "image_url": {"url": url}}]

    with pytest.raises(openai.BadRequestError):
      await ask(client, shown(whole[:162]))
    await ask(client, shown(whole), max_tokens=3)

  groups = play(seer, looking, n=2)
  assert groups[0].images
  for row, found in zip(groups[0].rollouts, rl4reason.logprobs(seer, groups)[0], strict=True):
    np.testing.assert_allclose(found, row.logprobs[row.sampled], atol=1e-4)

  model = rl4reason.init_model(rl4reason.ModelConfig(), tiny.mesh())
  tools = [{"type": "function", "function": ADD | {"name": name}} for name in ("add", "subtract")]

  async def demanding(example, client):
    await ask(
      client,
      tools=tools,
      tool_choice={"type": "function", "function": {"name": "add"}},
      max_tokens=1,
    )

  prompt = model.tokenizer.decode(play(model, demanding, n=1)[0].prompt)
  assert prompt.endswith('<a><tool_call>\n{"name": "add", "arguments": {')
