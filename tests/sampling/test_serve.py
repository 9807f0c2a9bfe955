"""`rl4reason serve`, in a process of its own, against the real `openai` client."""

import concurrent.futures
import json
import signal
import subprocess
import sys

import httpx
import numpy as np
import openai
import pytest
import scipy.special

import rl4reason
from rl4reason.cli.main import main
from tests import talking, tiny
from tests.sampling.test_agents import ADD

KEY = "open-sesame"
CHAT = {"model": "any", "messages": [{"role": "user", "content": "012"}], "max_tokens": 24}
TOOLS = [{"type": "function", "function": ADD}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
  rl4reason.export(talking.model(), path := tmp_path_factory.mktemp("served") / "model")
  return path


@pytest.fixture(scope="module")
def client(folder):
  flags = [f"--model-path={folder}", "--port=0", "--max-rows=8", "--api-key-env=SERVED_KEY"]
  with pytest.MonkeyPatch.context() as patch:
    patch.setenv("SERVED_KEY", KEY)
    patch.setenv("JAX_NUM_CPU_DEVICES", "1")
    patch.delenv("XLA_FLAGS", raising=False)
    process = subprocess.Popen(
      [sys.executable, "-m", "rl4reason", "serve", *flags], stdout=subprocess.PIPE, text=True
    )
    try:
      yield openai.OpenAI(
        base_url=process.stdout.readline().strip(), api_key=KEY, max_retries=0, timeout=100
      )
    finally:
      process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 128 + signal.SIGTERM


def test_greedy_text_is_that_of_generate(client, folder):
  assert [x.id for x in client.models.list()] == [str(folder)]
  reply = client.chat.completions.create(**CHAT, temperature=0)
  model = rl4reason.load_model(folder, tiny.mesh())
  assert (
    reply.choices[0].message.content == rl4reason.generate(model, ["012"], max_new_tokens=24)[0]
  )
  assert reply.usage.prompt_tokens == 6  # With three special tokens.


def test_a_seed_decides_the_choices_whatever_shares_the_batch(client):
  def texts(settings):
    reply = client.chat.completions.create(**CHAT, n=3, seed=7, **settings)
    return [choice.message.content for choice in reply.choices]

  mixed = [{}, {"temperature": 0}, {"top_p": 0.5}, {"temperature": 3, "extra_body": {"top_k": 2}}]
  alone = list(map(texts, mixed))
  with concurrent.futures.ThreadPoolExecutor(12) as pool:
    assert list(pool.map(texts, mixed * 3)) == alone * 3
  assert len(set(alone[0])) == 3 and len(set(alone[1])) == 1


@pytest.mark.parametrize("options", [{"stop": ["12", "300"]}, {"tools": TOOLS}])
def test_a_stream_adds_up_to_the_whole_reply(client, options):
  request = CHAT | {"n": 16, "seed": 1, "logprobs": True, "top_logprobs": 2} | options
  whole = client.chat.completions.create(**request)
  chunks = list(
    client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
  )
  assert chunks[-1].usage == whole.usage and len(chunks) > 17
  for choice in whole.choices:
    own = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
    assert "".join(x.delta.content or "" for x in own) == (choice.message.content or "")
    assert [y for x in own for y in x.logprobs.content] == choice.logprobs.content
    assert own[-1].finish_reason == choice.finish_reason
    calls = (own[-1].delta.tool_calls or (), choice.message.tool_calls or ())
    assert len({str([(x.id, x.function.arguments) for x in y]) for y in calls}) == 1
    assert not any(
      x in (choice.message.content or "") for x in options.get("stop", ["<tool_call>"])
    )
  assert ("tool_calls" in {x.finish_reason for x in whole.choices}) == ("tools" in options)


def test_log_probabilities_of_the_prompt_and_the_choice_are_those_of_a_forward_pass(client, folder):
  model, ids = rl4reason.load_model(folder, tiny.mesh()), [1, 5, 6, 7, 8, 6]
  reply = client.completions.create(
    model="",
    prompt=[ids, ids[:2]],
    max_tokens=5,
    logprobs=3,
    echo=True,
    extra_body={"ignore_eos": True},
  )
  listed = reply.choices[0].logprobs
  tokens = np.array([model.tokenizer.hf.convert_tokens_to_ids(listed.tokens)])
  assert tokens[0, :6].tolist() == ids and "".join(listed.tokens) == reply.choices[0].text
  expected = scipy.special.log_softmax(
    tiny.plain_logits(model.decoder, model.variables, tokens)[
      0, :, : model.decoder.arch.known_tokens
    ],
    -1,
  )
  assert listed.token_logprobs[0] is None and len(reply.choices[1].logprobs.tokens) == 7
  np.testing.assert_allclose(
    listed.token_logprobs[1:], expected[np.arange(10), tokens[0, 1:]], atol=1e-4
  )
  top = [sorted(x.values())[-3:] for x in listed.top_logprobs[1:]]
  np.testing.assert_allclose(top, np.sort(expected[:-1])[:, -3:], atol=1e-4)
  only_scored = client.completions.create(model="", prompt=ids, max_tokens=0, logprobs=0, echo=True)
  assert only_scored.choices[0].logprobs.token_logprobs == listed.token_logprobs[:6]


def test_extreme_settings_decode_greedily(client):
  settings = [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 1e-60}]
  replies = [client.chat.completions.create(**CHAT, **x, logprobs=True) for x in settings]
  assert len({reply.choices[0].message.content for reply in replies}) == 1


def test_a_client_that_leaves_frees_its_rows(client):
  # Each of these would hold all the slots for minutes.
  endless = {
    "model": "",
    "prompt": "0",
    "n": 256,
    "max_tokens": 30_000,
    "extra_body": {"ignore_eos": True},
  }
  with client.completions.create(**endless, stream=True) as stream:
    next(stream)
  with pytest.raises(openai.APITimeoutError):
    client.completions.create(**endless, timeout=0.5)
  assert client.chat.completions.create(**CHAT).choices


@pytest.mark.parametrize(
  ("content", "status", "words"),
  [
    ("{", 400, "Invalid JSON"),
    ('{"a":' * 10**5, 400, "recursion"),
    ("[]", 400, "object"),
    (" " * 2**25, 413, "16 MiB"),
    ({"messages": []}, 400, "messages"),
    ({"temperature": -1}, 400, "temperature"),
    ({"n": 10**6}, 400, "n:"),
    ({"stop": [""]}, 400, "stop"),
    ({"temprature": 1}, 400, "temprature"),
    ({"frequency_penalty": 1}, 400, "not supported"),
    ({"tool_choice": "required"}, 400, "tool_choice"),
    ({"chat_template_kwargs": {"x7": 1}}, 400, "never reads"),
    ({"chat_template_kwargs": {"messages": 1}}, 400, "messages"),
    ({"messages": [{"role": "user", "content": "0" * 10**6}]}, 400, "maximum context length"),
    (
      {
        "messages": [
          {"role": "user", "content": [{"type": "image_url", "image_url": {"url": __file__}}]}
        ]
      },
      400,
      "url",
    ),
    ({"prompt": [10**6]}, 400, "vocabulary"),
    ({"prompt": ""}, 400, "empty"),
  ],
  ids=lambda x: str(x)[:30],
)
def test_a_bad_request_gets_openais_form_of_error(client, content, status, words):
  is_chat = not (isinstance(content, dict) and "prompt" in content)
  body = content if isinstance(content, str) else json.dumps((CHAT if is_chat else {}) | content)
  headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
  reply = httpx.post(
    f"{client.base_url}{'chat/' * is_chat}completions", content=body, headers=headers, timeout=60
  )
  assert reply.status_code == status and words in reply.json()["error"]["message"]


def test_a_key_is_checked_and_is_needed_beyond_loopback(client, folder, capsys):
  with pytest.raises(openai.AuthenticationError):
    client.with_options(api_key="wrong").models.list()
  with pytest.raises(openai.NotFoundError, match="The routes are"):
    client.embeddings.create(model="", input="0")
  assert main(["serve", f"--model-path={folder}", "--host=0.0.0.0"]) == 1
  assert "needs a key" in capsys.readouterr().err


def test_eval_gets_the_same_responses_from_the_server_as_from_the_model(client, folder, tmp_path):
  (data := tmp_path / "sums.jsonl").write_text(
    '{"question": "12", "answer": "3"}\n{"question": "0", "answer": "0"}'
  )
  flags = [
    "eval",
    f"--model-path={folder}",
    f"--eval-dataset={data}",
    "--temp=0",
    "--max-tokens=9",
    "--answer-format=last-number",
  ]
  served = [f"--server-url={client.base_url}", "--api-key-env=SERVED_KEY"]
  assert (
    main([*flags, f"--workdir={tmp_path}/a"])
    == main([*flags, *served, f"--workdir={tmp_path}/b"])
    == 0
  )
  local, remote = (
    [
      json.loads(x)["responses"]
      for x in (tmp_path / y / "responses.jsonl").read_text().splitlines()
    ]
    for y in "ab"
  )
  assert local == remote
