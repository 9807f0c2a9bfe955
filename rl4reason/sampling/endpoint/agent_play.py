"""Plays an agent's rollout: it serves the agent's requests, and records the tokens of each."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
import secrets
import socket
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import openai

from rl4reason.data.example import Example, Turn
from rl4reason.models.attention.packing import common_length
from rl4reason.rollouts.groups import Rollout, TokenSource
from rl4reason.rollouts.responses import Ending
from rl4reason.runtime import threads
from rl4reason.runtime.calls import Caller
from rl4reason.runtime.errors import where_raised
from rl4reason.runtime.user_code import OutOfTime, UserCode
from rl4reason.sampling.decoding.rows import Call, Drawn
from rl4reason.sampling.endpoint.app import listen
from rl4reason.sampling.endpoint.bodies import Body, Refusal
from rl4reason.sampling.endpoint.policy import Policy, Prompt
from rl4reason.sampling.endpoint.replies import read_turn
from rl4reason.sampling.plays import Seat
from rl4reason.sampling.tools import as_text

# No response of the model explains these, or an error of an HTTP client, so they stop the run.
_BREAKDOWNS = (
  ConnectionError,
  TimeoutError,
  socket.gaierror,
  ImportError,
  MemoryError,
  openai.APIError,
)
_HTTP_CLIENTS = ("http", "urllib", "requests", "aiohttp")  # How their packages' names begin.
_CHOSEN_BY_THE_RUN = ("temperature", "top_p", "top_k")

_open: dict[str, "_Recorder"] = {}  # By API key.
_errors = itertools.count(1)
_log = logging.getLogger(__name__)


async def play_agent(
  agent: Callable[..., Any], example: Example, template_kwargs: dict[str, Any] | None, seat: Seat
) -> Rollout:
  """Is the `Partner` of an agent's group.

  An agent that raises after the model has spoken was probably tripped by what it wrote. Its
  rollout is graded with an empty text, and the error is counted.
  """
  key, caller = secrets.token_urlsafe(), Caller(None)
  recorder = _open[key] = _Recorder(seat, template_kwargs)
  run = functools.partial(_run, agent, example, _base_url(os.getpid()), key)
  running = asyncio.ensure_future(caller.call(run, is_async=threads.is_async(agent)))
  try:
    await recorder.wait_for(running)
  except OutOfTime:
    with UserCode("agent", example):
      raise
  finally:
    del _open[key]
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    caller.close()
  if recorder.is_spent or (recorder.was_too_long and running.exception()):
    return dataclasses.replace(recorder.rollout(Ending(result="")), finish="length")
  if (error := running.exception()) and recorder.exchanges and not _is_breakdown(error):
    if (count := next(_errors)).bit_count() == 1:  # The first, second, fourth and so on.
      _log.warning(
        "The agent has raised %d time(s), and got no credit: %.300s", count, where_raised(error)
      )
    return recorder.rollout(Ending(result="", error=where_raised(error)))
  with UserCode("agent", example):
    result = running.result()
  return recorder.rollout(Ending(result="" if result is None else as_text(result)))


def _is_breakdown(error: BaseException) -> bool:
  """Returns whether an exception, or one that a framework has wrapped in it, is an outage."""
  inner = [*getattr(error, "exceptions", ()), *filter(None, [error.__cause__])]
  is_own = isinstance(error, _BREAKDOWNS) or type(error).__module__.startswith(_HTTP_CLIENTS)
  return is_own or any(map(_is_breakdown, inner))


def _run(agent: Callable[..., Any], example: Example, url: str, key: str) -> Any:
  """Calls the agent with a client of its own, which it may close."""
  # Plain HTTP on loopback needs no proxy, and no certificates, which are slow to load.
  transport: dict[str, Any] = {"verify": False, "trust_env": False}
  settings: dict[str, Any] = {"base_url": url, "api_key": key, "timeout": None, "max_retries": 0}

  async def run() -> Any:
    http = openai.DefaultAsyncHttpxClient(**transport)
    async with openai.AsyncOpenAI(**settings, http_client=http) as client:
      return await agent(example, client)

  if threads.is_async(agent):
    return run()
  with openai.OpenAI(**settings, http_client=openai.DefaultHttpxClient(**transport)) as client:
    return agent(example, client)


@functools.cache
def _base_url(pid: int) -> str:
  """Starts the process's one server for agents. A rollout's key tells its requests apart."""

  def admit(key: str, host: str) -> Policy:
    if key not in _open:
      raise Refusal(
        "Use the api_key of the client that the agent was given.", 401, "invalid_api_key"
      )
    return _open[key]

  return listen(admit, "127.0.0.1", 0)[0]


class _Exchange(NamedTuple):
  """A request's prompt, the call that it became, and one choice that was sampled."""

  prompt: Prompt
  call: Call
  turn: Rollout
  text: str  # Of the prompt and the turn.
  said: Turn


class _Recorder(Policy):
  """The policy of one rollout. It samples as the run's config says, within its limits."""

  def __init__(self, seat: Seat, template_kwargs: dict[str, Any] | None) -> None:
    super().__init__(seat.model, "policy", template_kwargs)
    self._seat, self._asked = seat, collections.Counter[bytes]()
    self._under_way, self._last_active, self._spent = 0, time.monotonic(), asyncio.Event()
    self.exchanges: list[_Exchange] = []
    self.was_too_long = False  # Whether the last request did not fit in the context.

  @property
  def is_spent(self) -> bool:
    """Whether the agent has asked for more tokens than a rollout may have."""
    return self._spent.is_set()

  async def wait_for(self, agent: "asyncio.Future[Any]") -> None:
    """Waits until the agent ends or has spent its tokens. Only its own time counts as a hang."""
    limit, spent = self._seat.config.call_seconds, asyncio.ensure_future(self._spent.wait())
    try:
      while not (agent.done() or spent.done()):
        if (idle := 0 if self._under_way else time.monotonic() - self._last_active) >= limit:
          raise OutOfTime(limit)
        await asyncio.wait(
          [agent, spent], timeout=limit - idle, return_when=asyncio.FIRST_COMPLETED
        )
    finally:
      spent.cancel()

  def too_long(self, size: str) -> Refusal:
    self.was_too_long = True
    return super().too_long(size)

  def choices(self, prompt: Prompt, body: Body) -> list[AsyncGenerator[Drawn]]:
    seat, config = self._seat, self._seat.config
    for name in body.model_fields_set.intersection(_CHOSEN_BY_THE_RUN):
      if getattr(body, name) != getattr(config, name):
        _log_replaced(name)
    tokens = self._continued(prompt)
    room = self.room_after(len(tokens), body)
    self.was_too_long = False
    if (left := config.max_new_tokens - sum(len(x.turn.tokens) for x in self.exchanges)) < 1:
      self._spent.set()
      raise Refusal("This rollout has used all of sampling.max_new_tokens.")
    # The prompt decides the random numbers, since the order of an agent's requests may vary.
    digest = hashlib.blake2b(seat.request.key.tobytes() + tokens.tobytes(), digest_size=8).digest()
    first = self._asked[digest]
    self._asked[digest] += body.n
    call = Call(
      tokens,
      min(room, -(-left // body.n), config.max_turn_tokens or room),
      dataclasses.replace(config, stop=[*config.stop, *body.stop]),
      np.frombuffer(digest, np.uint32),
      (seat.request.number, seat.index, 0),
      len(tokens) - 1,
      {image.key: image for image in prompt.images},
      member=seat.request.member,
      lists_alternatives=bool(body.alternatives),
    )
    # Each repeat of a prompt gets a range of places of its own.
    places = (config.max_new_tokens * (first + i) % 2**31 for i in range(body.n))
    calls = (dataclasses.replace(call, counters=(*call.counters[:2], x)) for x in places)
    return [self._stream(prompt, x, body) for x in calls]

  def rollout(self, ending: Ending) -> Rollout:
    """Returns all that was sampled, as branches. An exchange extends one whose tokens it has."""
    exchanges = sorted(
      self.exchanges, key=lambda x: (len(x.call.tokens), x.call.tokens.tobytes(), x.call.counters)
    )
    branches: list[Rollout] = []
    for exchange in exchanges:
      given = dataclasses.replace(
        Rollout.given(exchange.call.tokens, TokenSource.PROMPT), images=exchange.call.images
      )
      extended = [x for x in branches if common_length(x.tokens, given.tokens) == len(x.tokens)]
      if earlier := max(extended, key=lambda x: len(x.tokens), default=None):
        more = Rollout.given(given.tokens[len(earlier.tokens) :], TokenSource.OBSERVATION)
        branches.remove(earlier)
        given = earlier.then(dataclasses.replace(more, images=given.images))
      branches.append(given.then(exchange.turn))
    whole = branches[0] if branches else Rollout.given()
    for branch in branches[1:]:
      whole = whole.then(dataclasses.replace(branch, breaks=(0,)))
    finish = self.exchanges[-1].turn.finish if exchanges else "stop_token"
    return dataclasses.replace(whole, turns=_turns_of(self.exchanges), finish=finish, ending=ending)

  def _continued(self, prompt: Prompt) -> np.ndarray:
    """Returns a prompt's ids. As far as it repeats an exchange, they are the very ones sampled."""
    repeated = [
      x
      for x in self.exchanges
      if x.prompt.text
      and prompt.text.startswith(x.text)
      and list(prompt.images[: len(x.prompt.images)]) == list(x.prompt.images)
    ]
    if not repeated:
      return prompt.tokens
    last = max(repeated, key=lambda x: (len(x.text), x.turn.tokens.tobytes()))
    rest = self.encode(prompt.text[len(last.text) :], prompt.images[len(last.prompt.images) :])
    return np.concatenate([last.call.tokens, last.turn.tokens, rest])

  async def _stream(self, prompt: Prompt, call: Call, body: Body) -> AsyncGenerator[Drawn]:
    tokenizer, turn = self.model.tokenizer, None
    self._under_way += 1
    try:
      # A streamed turn comes in one piece, or where the agent cut it off would depend on timing.
      async with contextlib.aclosing(self._seat.stream(call)) as stream:
        turn = (drawn := await anext(stream)).turn
    finally:
      self._under_way, self._last_active = self._under_way - 1, time.monotonic()
    text = tokenizer.decode(turn.tokens)
    content, calls = read_turn(turn.tokens, turn.finish, prompt, body, tokenizer)
    own = prompt.forced + tokenizer.decode(
      turn.tokens[: -1 if turn.finish == "stop_token" else None]
    )
    said = Turn(own if calls else content, tool_calls=tuple(calls))
    self.exchanges.append(_Exchange(prompt, call, turn, prompt.text + text, said))
    yield drawn


def _turns_of(exchanges: Sequence[_Exchange]) -> tuple[Turn, ...]:
  """Returns each turn, with the messages that end the next request as its reply."""
  turns = [exchange.said for exchange in exchanges]
  for index, following in enumerate(exchanges[1:]):
    messages = following.prompt.messages
    start = max((i + 1 for i, x in enumerate(messages) if x.role == "assistant"), default=0)
    if replies := [x for x in messages[start:] if x.role != "system"]:
      role: Any = "tool" if replies[0].role == "tool" else "user"
      reply = tuple(part for message in replies for part in message.parts)
      turns[index] = dataclasses.replace(turns[index], reply=reply, replied_by=role)
  return tuple(turns)


@functools.cache
def _log_replaced(name: str) -> None:
  _log.warning(
    "The agent asks for a %s of its own. The run's sampling.%s is used, as the loss needs.",
    name,
    name,
  )
