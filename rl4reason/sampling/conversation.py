"""Plays a rollout of several turns, which tools and an environment answer."""

import dataclasses
import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from rl4reason.data.example import Example, Turn
from rl4reason.rollouts.groups import Group, Rollout
from rl4reason.rollouts.responses import Ending
from rl4reason.runtime.user_code import UserCode
from rl4reason.sampling.decoding.requests import check_fits, closed, next_call
from rl4reason.sampling.environments import Episode
from rl4reason.sampling.plays import Seat
from rl4reason.sampling.tools import run_calls

if TYPE_CHECKING:
  from rl4reason.sampling.prompts import Prompter

# Is given a row whose turn has ended. What it returns is sampled on if it has no `finish`.
Answer = Callable[[Rollout], Awaitable[Rollout]]


async def take_turns(seat: Seat, start: Group, answer: Answer) -> Rollout:
  """Samples and answers the seat's row of `start` in turn, and returns it without the prompt."""
  request, context = dataclasses.replace(seat.request, group=start), seat.model.decoder.arch.context
  row, drawn = closed(start.rollouts[seat.index], seat.model.tokenizer.stop_ids), 0
  ended, row = row, await answer(row) if row.finish else row
  while not row.finish:
    call = next_call(request, seat.index, row, drawn, context, seat.config)
    if call.room < 1:  # A reply that leaves no room for a turn is dropped.
      return dataclasses.replace(ended, finish="length")
    turn = await seat.sample(call)
    drawn, ended = drawn + len(turn.tokens), row.then(turn)
    row = ended if ended.finish == "length" else await answer(ended)
  return row


def with_prompt(start: Group, row: Rollout) -> Rollout:
  """Returns a row with its prompt's tokens in front, as a `Partner` must."""
  prompt = dataclasses.replace(start, rollouts=(Rollout.given(),)).with_prompts()[0]
  own = {name: getattr(row, name) for name in ("environment", "prefill", "ending")}
  return dataclasses.replace(prompt.then(row), turn_start=len(start.prompt) + row.turn_start, **own)


async def converse(prompter: "Prompter", example: Example, is_graded: bool, seat: Seat) -> Rollout:
  """Is the `Partner` of a group with tools or an environment.

  Unless `is_graded`, the row is an expert's whole trace, and only its prompt is needed.
  """
  given = seat.request.group
  async with Episode(prompter.environment, example, seat.config.call_seconds) as episode:
    start = prompter.opened(example, episode.opening, given.rollouts, given.script)
    row = closed(start.rollouts[seat.index], prompter.tokenizer.stop_ids)
    if not is_graded:
      return with_prompt(start, row)
    check_fits(start, seat.model, -math.inf)  # A prompt that fills the context ends the rollout.
    talk = _Talk(prompter, episode)
    await talk.replay(row)
    return with_prompt(
      start, await talk.finish(await take_turns(seat, start, talk.answer), example)
    )


async def replayed(prompter: "Prompter", example: Example, row: Rollout, seconds: float) -> Rollout:
  """Returns an expert's whole row as a reward would see it, after its turns were played again."""
  async with Episode(prompter.environment, example, seconds) as episode:
    talk = _Talk(prompter, episode)
    await talk.replay(row)
    return await talk.finish(await talk.answer(row), example)


class _Talk:
  """Answers one row's turns. Tools take those that call them, and the environment the others."""

  def __init__(self, prompter: "Prompter", episode: Episode) -> None:
    self._prompter, self._episode = prompter, episode
    self._own = episode.session.tools if episode.session else {}
    self._tools = {tool.__name__: tool for tool in prompter.config.tools} | dict(self._own)

  async def replay(self, row: Rollout) -> None:
    """Brings the environment to where a hint's turns have left it."""
    for turn in row.turns:
      if turn.replied_by == "user":
        await self._episode.step(turn.text)
      elif calls := [call for call in turn.tool_calls if call.name in self._own]:
        await run_calls(self._own, calls, self._episode.caller, has_state=True)

  async def answer(self, row: Rollout) -> Rollout:
    prompter, episode = self._prompter, self._episode
    text = prompter.last_turn(row)
    if calls := prompter.calls_in(text):
      results = await run_calls(self._tools, calls, episode.caller, has_state=bool(self._own))
      if episode.session and episode.session.is_over:
        return row
      return prompter.answered(row, Turn(text, tuple(results), tuple(calls), "tool"))
    reply = await episode.step(text)
    return row if reply is None else prompter.answered(row, Turn(text, reply))

  async def finish(self, row: Rollout, example: Example) -> Rollout:
    """Returns the row with the environment and its reward, which is read before it is closed."""
    episode, session, reward = self._episode, self._episode.session, None
    if session and (value := await episode.call(session.reward)) is not None:
      with UserCode("environment", example):
        reward = float(value)
    shown = session.shown if session else episode.environment
    return dataclasses.replace(row, environment=shown, ending=Ending(episode.opening or (), reward))
