"""Rows wait together, their samples do not depend on when replies come, and sessions are closed."""

import asyncio
import dataclasses
import enum
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import jax
import pytest

import rl4reason
from rl4reason import Example, SamplingConfig, ToolCall, UserError
from rl4reason.runtime import threads
from rl4reason.runtime.calls import Caller
from rl4reason.sampling.decoding.sizes import tuning_for
from rl4reason.sampling.prompts import Prompter
from rl4reason.sampling.sampler import sample
from rl4reason.sampling.tools import run_calls
from tests import tiny
from tests.sampling.test_turns import assert_scored_as_in_one_pass

KEY = jax.random.key(0)
SAMPLING = SamplingConfig(60, 3.0, stop=list("0123"), max_rows=4)
EXAMPLES = [Example(str(n) * n) for n in (4, 5, 6)]


class Echo(rl4reason.Environment):
  """Answers three turns, after a delay of up to `seconds`."""

  def __init__(self, seconds=0.0):
    self.seconds, self.turns = seconds, 0

  def step(self, turn):
    time.sleep(random.random() * self.seconds)
    return self.reply(turn)

  def reply(self, turn):
    self.turns += 1
    return None if self.turns == 3 else "9" * (len(turn) % 7)


class AsyncEcho(Echo):
  async def step(self, turn):
    await asyncio.sleep(random.random() * self.seconds)
    return self.reply(turn)


def play(model, environment, n=4, **limits):
  sampling = dataclasses.replace(SAMPLING, **limits)
  return rl4reason.rollout(
    model, EXAMPLES, n=n, key=KEY, sampling=sampling, environment=environment
  )


def tokens(groups):
  return [row.tokens.tolist() for group in groups for row in group.with_prompts()]


def test_samples_do_not_depend_on_when_replies_arrive(model):
  instant = play(model, Echo)
  assert max(len(row.turns) for group in instant for row in group.rollouts) == 2
  assert tokens(play(model, Echo(0.05))) == tokens(instant)
  assert tokens(play(model, lambda: AsyncEcho(0.05), max_concurrent=5)) == tokens(instant)

  # Waiting rows hold most of this cache, and have to give it up.
  prompter = Prompter(model.tokenizer, rl4reason.PromptConfig(), Echo(0.02))
  starts = [prompter.start(x, [()] * 4) for x in EXAMPLES]
  small = dataclasses.replace(tuning_for(model, 60), page_size=8, cache_bytes=2**16)
  cramped, roomy = (sample(model, starts, SAMPLING, KEY, x) for x in (small, None))
  assert cramped.stats.evictions and tokens(cramped.groups) == tokens(roomy.groups)
  assert_scored_as_in_one_pass(model, roomy.groups, 3.0)


@pytest.mark.parametrize("is_async", [False, True])
def test_all_rows_wait_at_once_though_there_are_fewer_slots(model, is_async):
  barrier = (asyncio if is_async else threading).Barrier(12)

  class Meeting(rl4reason.Environment):
    def step(self, turn):
      barrier.wait()

  class AsyncMeeting(rl4reason.Environment):
    async def step(self, turn):
      await barrier.wait()

  groups = play(model, AsyncMeeting if is_async else Meeting, call_seconds=60)
  assert all(row.finish != "length" for group in groups for row in group.rollouts)


def test_a_slow_row_holds_no_other_up_and_no_more_than_the_limit_are_open(model):
  opened, closed, others_are_done = [], [], threading.Event()

  class OneSlow(Echo):
    def reset(self, example):
      opened.append(self)
      self.others = len(opened) - len(closed)
      self.database = sqlite3.connect(":memory:")  # It refuses any other thread.

    def step(self, turn):
      self.database.execute("select 1")
      assert self is not opened[0] or others_are_done.wait(60)
      return self.reply(turn)

    def close(self):
      self.database.close()
      closed.append(self)
      if len(closed) == 11:
        others_are_done.set()

  play(model, OneSlow, max_concurrent=3)
  assert closed[-1] is opened[0] and max(x.others for x in opened) <= 3


def test_rollouts_of_a_group_may_begin_differently(model):
  class Dice(Echo):
    def reset(self, example):
      self.opening = f"77{random.getrandbits(40)}"
      return self.opening

  groups = play(model, Dice, temperature=1.0)
  assert_scored_as_in_one_pass(model, groups)
  for row, response in zip(groups[0].with_prompts(), groups[0].responses, strict=True):
    assert model.tokenizer.decode(row.tokens).startswith(f"<s><q>{response.environment.opening}<a>")
    assert model.tokenizer.decode(response.tokens).startswith(response.turns[0].text)


@pytest.mark.parametrize(
  ("fault", "message"),
  [
    (lambda: 1 / 0, r"raised ZeroDivisionError.*test_environments\.py"),
    (sys.exit, "SystemExit"),
    (lambda: threading.Event().wait(), "gave no answer in 0.5 s.*call_seconds"),
    (lambda: asyncio.Event().wait(), "gave no answer in 0.5 s"),
  ],
)
@pytest.mark.parametrize("place", ["reset", "step"])
def test_every_environment_is_closed_after_a_fault(model, place, fault, message):
  made, closed = [], []

  class Faulty(Echo):
    def __init__(self):
      super().__init__(0.05)
      made.append(self)

    def close(self):
      closed.append(self)

  sound = getattr(Faulty, place)
  setattr(Faulty, place, lambda self, x: fault() if self is made[0] else sound(self, x))
  with pytest.raises(UserError, match=message):
    play(model, Faulty, call_seconds=0.5)
  assert sorted(map(id, closed)) == sorted(map(id, made))


def test_an_object_that_is_no_environment_is_refused(model):
  with pytest.raises(UserError, match="trl_environment"):
    play(model, dict)


def test_a_tools_arguments_are_checked_and_its_time_is_limited():
  Colour = enum.Enum("Colour", {"RED": "red"})

  def paint(colour: Colour, coats: list[int], note: str = None, anything=0):  # noqa: RUF013
    return f"{colour.name} {sum(coats)}"

  def hang():
    threading.Event().wait()

  good = '"colour": "red", "coats": [1, 2]'
  bodies = [good, f'{good}, "note": null, "anything": []', '"colour": "red", "coats": ["1"]']
  calls = [ToolCall("hang"), *(ToolCall("paint", f"{{{body}}}") for body in bodies)]
  results = threads.wait_for(run_calls({"paint": paint, "hang": hang}, calls, Caller(0.5)))
  assert [(x[:38], x.outcome) for x in results] == [
    ("Error: the tool gave no answer in 0.5 ", "failed"),
    *[("RED 3", "ok")] * 2,
    ("Error: TypeError: coats: Input should ", "refused"),
  ]


CONFIG = """
import os, pathlib, time, rl4reason

class Counted(rl4reason.Environment):
  def reset(self, example):
    self.file = pathlib.Path(os.environ["SESSIONS"], str(id(self)))
    self.file.touch()

  def step(self, turn):
    while os.getenv("SLOW") and not os.path.exists(os.environ["SLOW"]):
      pathlib.Path(os.environ["SLOW"] + ".waiting").touch()
      time.sleep(0.05)

  def close(self):
    self.file.unlink()

def get_config():
  config = rl4reason.load_config("grpo_tiny")
  config.environment, config.steps, config.data.eval = Counted, 2, None
  config.sampling.stop, config.logging.pictures = list("0123456789"), False
  config.mesh.fsdp = 1
  return config
"""


def test_sigterm_closes_every_session_and_the_run_resumes(tmp_path, monkeypatch):
  (sessions := tmp_path / "sessions").mkdir()
  (config := tmp_path / "counted.py").write_text(CONFIG)
  monkeypatch.setenv("SESSIONS", str(sessions))
  monkeypatch.setenv("SLOW", str(gate := tmp_path / "gate"))
  command = [sys.executable, "-m", "rl4reason", "train", f"--config={config}"]
  with subprocess.Popen([*command, f"--workdir={tmp_path}/run"]) as process:
    while not gate.with_suffix(".waiting").exists():
      assert process.poll() is None
      time.sleep(0.05)
    assert list(sessions.iterdir())
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 128 + signal.SIGTERM
  assert not list(sessions.iterdir())
  gate.touch()
  rl4reason.train(rl4reason.load_config(str(config)), tmp_path / "run")
  assert len(tiny.metrics(tmp_path / "run")) == 2 and not list(sessions.iterdir())
