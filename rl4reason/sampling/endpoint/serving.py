"""Serves one model until it is stopped."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import ipaddress
import itertools
import secrets
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from typing import NoReturn

import numpy as np

from rl4reason.models.model import Model
from rl4reason.rollouts.config import SamplingConfig
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.decoding.rows import Call, Drawn
from rl4reason.sampling.endpoint.app import listen
from rl4reason.sampling.endpoint.bodies import Body, Refusal
from rl4reason.sampling.endpoint.policy import Policy, Prompt
from rl4reason.sampling.endpoint.scoring import score_prompt
from rl4reason.sampling.sampler import Sampler

MAX_OPEN_CHOICES = 4096  # Running or queued. Further requests get the status 429.
_USUAL_TOKENS = 1024  # Pages are sized for responses of about this length.


def is_loopback(host: str) -> bool:
  """Returns whether a host name or an address can only mean this machine."""
  with contextlib.suppress(ValueError):
    return ipaddress.ip_address(host).is_loopback
  return host == "localhost"


def check_address(host: str, key: str | None) -> None:
  """Refuses to let other machines use the model without a key."""
  if not key and not is_loopback(host):
    raise UserError(
      f"Other machines can reach {host or 'every address'}, so it needs a key. Put one in an "
      "environment variable, and name that with --api-key-env."
    )


def serve(
  model: Model,
  name: str,
  host: str,
  port: int,
  key: str | None,
  max_rows: int,
  announce: Callable[[str], None],
) -> NoReturn:
  """Answers requests, and decodes on this thread until an exception, such as a signal's, ends it.

  Args:
    model: the policy.
    name: what /v1/models lists. A request may name any model.
    host: the address to listen on.
    port: its port, or 0 for any free one.
    key: the API key that requests must have, if any.
    max_rows: the most rows that a data shard decodes at once.
    announce: is given the base URL, once the server listens.
  """
  check_address(host, key)
  with Sampler(SamplingConfig(_USUAL_TOKENS, max_rows=max_rows)).set_weights(model) as sampler:
    policy = _Served(model, name, sampler)

    def admit(given: str, asked_host: str) -> Policy:
      if key and not secrets.compare_digest(given.encode(), key.encode()):
        raise Refusal("The API key is missing or wrong.", 401, "invalid_api_key")
      if not key and not is_loopback(
        asked_host
      ):  # A web page's own name may point at this machine.
        raise Refusal("Without a key, the server answers only to localhost.", 403)
      return policy

    url, stop = listen(admit, host, port)
    try:
      announce(url)
      while True:
        sampler.advance(listens=True, waits=not policy.to_score)
        if policy.to_score:
          tokens, future = policy.to_score.popleft()
          if future.set_running_or_notify_cancel():
            future.set_result(score_prompt(model, tokens))
    finally:
      stop()


class _Served(Policy):
  def __init__(self, model: Model, name: str, sampler: Sampler) -> None:
    super().__init__(model, name, model.trained_with.get("prompt.template_kwargs"))
    self._mailbox, self._groups, self._open = sampler.mailbox, itertools.count(), 0
    self.to_score = collections.deque[tuple[np.ndarray, Future[Drawn]]]()

  def choices(self, prompt: Prompt, body: Body) -> list[AsyncGenerator[Drawn]]:
    if self._open + len(self.to_score) + body.n > MAX_OPEN_CHOICES:
      raise Refusal("The server is full. Try again later.", 429, "rate_limit_exceeded")
    seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
    config = SamplingConfig(
      1, body.temperature, max(0, body.top_k), body.top_p, body.stop, body.ignore_eos
    )
    call = Call(
      prompt.tokens,
      self.room_after(len(prompt.tokens), body),
      config,
      np.array(divmod(seed, 2**32), np.uint32),
      (0, 0, 0),
      (body.n == 1 and prompt.preamble) or len(prompt.tokens) - 1,
      {image.key: image for image in prompt.images},
      lists_alternatives=bool(body.alternatives),
    )
    stream = functools.partial(self._stream, group=next(self._groups), streams=body.stream)
    return [stream(dataclasses.replace(call, counters=(0, i, 0))) for i in range(body.n)]

  async def score(self, prompt: Prompt) -> Drawn:
    self.to_score.append((prompt.tokens, future := Future[Drawn]()))
    self._mailbox.wake()
    return await asyncio.wrap_future(future)

  async def _stream(self, call: Call, group: int, streams: bool) -> AsyncGenerator[Drawn]:
    self._open += 1
    try:
      async with contextlib.aclosing(self._mailbox.stream(call, group, streams=streams)) as stream:
        async for drawn in stream:
          yield drawn
    finally:
      self._open -= 1
