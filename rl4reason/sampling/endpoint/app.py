"""The HTTP routes of the endpoint, and the server that listens for them."""

import asyncio
import contextlib
import dataclasses
import json
import socket
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from rl4reason.rollouts.groups import Rollout
from rl4reason.runtime import threads
from rl4reason.runtime.errors import UserError
from rl4reason.sampling.decoding.rows import Drawn
from rl4reason.sampling.endpoint.bodies import (
  MAX_BODY_BYTES,
  Body,
  ChatBody,
  CompletionBody,
  Refusal,
)
from rl4reason.sampling.endpoint.policy import Policy
from rl4reason.sampling.endpoint.replies import Choice

_NOTHING = Drawn(dataclasses.replace(Rollout.given(), finish="length"), [])
_KEEP_ALIVE_SECONDS = 3600  # A connection that closed just as it was reused would fail a call.

# Is given a request's key and its host name. Returns the policy to use, or raises a `Refusal`.
Admit = Callable[[str, str], Policy]


def listen(admit: Admit, host: str, port: int) -> tuple[str, Callable[[], None]]:
  """Starts the server on the library's loop, and returns its base URL and a function to stop it."""
  try:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=4096)
  except (OSError, OverflowError) as error:
    raise UserError(f"Cannot listen on {host}, port {port}: {error}") from None
  listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
  config = uvicorn.Config(
    _application(admit), log_config=None, access_log=False, lifespan="off", ws="none",
    backlog=4096, timeout_keep_alive=_KEEP_ALIVE_SECONDS, timeout_graceful_shutdown=1,
  )  # fmt: skip
  server, port = uvicorn.Server(config), listener.getsockname()[1]
  serving = asyncio.run_coroutine_threadsafe(server.serve([listener]), threads.loop_of("library"))

  def stop() -> None:
    server.should_exit = True
    serving.result()

  return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", stop


def _application(admit: Admit) -> Starlette:
  def policy_of(request: Request) -> Policy:
    key = request.headers.get("authorization", "").removeprefix("Bearer ")
    return admit(key, request.url.hostname or "")

  async def models(request: Request) -> Response:
    policy = policy_of(request)
    model = {"id": policy.name, "object": "model", "created": 0, "owned_by": "rl4reason"}
    model["max_model_len"] = policy.model.decoder.arch.context
    return JSONResponse({"object": "list", "data": [model]})

  def route(path: str, kind: type[Body]) -> Route:
    async def complete(request: Request) -> Response:
      return await _complete(request, policy_of(request), kind)

    return Route(path, complete, methods=["POST"])

  routes = [route("/v1/completions", CompletionBody), route("/v1/chat/completions", ChatBody)]
  handled = (Refusal, UserError, HTTPException, ClientDisconnect, Exception)
  return Starlette(
    routes=[Route("/v1/models", models), *routes],
    exception_handlers=dict.fromkeys(handled, _refuse),
  )


async def _refuse(request: Request, error: Exception) -> Response:
  if isinstance(error, HTTPException):
    known = "The routes are GET /v1/models, POST /v1/completions and POST /v1/chat/completions."
    error = Refusal(f"{error.detail}. {known}", error.status_code)
  elif not isinstance(error, Refusal):
    is_ours = not isinstance(error, UserError | ClientDisconnect)
    error = Refusal("The server failed; see its log.", 500) if is_ours else Refusal(str(error))
  return JSONResponse(error.as_json(), error.status)


async def _complete(request: Request, policy: Policy, kind: type[Body]) -> Response:
  body = kind.read(await _content(request))
  choices, streams = list[Choice](), list[Any]()
  for prompt in policy.prompts_of(body):
    own = policy.choices(prompt, body)
    is_scored = getattr(body, "echo", False) and body.alternatives is not None
    echoed = await policy.score(prompt) if is_scored else None
    streams += own if body.max_tokens != 0 else [_nothing() for _ in own]
    choices += [
      Choice(len(choices) + i, prompt, body, policy.model.tokenizer, echoed) for i in range(body.n)
    ]
  name = "text_completion" if kind is CompletionBody else "chat.completion" + ".chunk" * body.stream
  head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": name, "created": int(time.time())}
  head["model"] = policy.name

  def usage() -> dict[str, int]:
    read, written = (
      sum(len(x.prompt.tokens) for x in choices[:: body.n]),
      sum(x.tokens for x in choices),
    )
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

  async def events() -> AsyncGenerator[str]:
    async with contextlib.aclosing(_pieces(choices, streams)) as pieces:
      async for piece in pieces:
        yield f"data: {json.dumps(head | {'choices': [piece]})}\n\n"
    if body.stream_options.include_usage:
      yield f"data: {json.dumps(head | {'choices': [], 'usage': usage()})}\n\n"
    yield "data: [DONE]\n\n"

  async def whole() -> Response:
    pieces = sorted([x async for x in _pieces(choices, streams)], key=lambda x: x["index"])
    return JSONResponse(head | {"choices": pieces, "usage": usage()})

  if body.stream:
    return _Events(events())
  # After the body, the only message that can come is that the client has left.
  answering, leaving = asyncio.ensure_future(whole()), asyncio.ensure_future(request.receive())
  try:
    await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
    return answering.result() if answering.done() else Response(status_code=499)
  finally:
    answering.cancel()
    leaving.cancel()


class _Events(StreamingResponse):
  """Server-sent events, whose source is closed at once if the client leaves."""

  def __init__(self, events: AsyncGenerator[str]) -> None:
    super().__init__(events, media_type="text/event-stream")
    self._events = events

  async def __call__(self, *args: Any) -> None:
    async with contextlib.aclosing(self._events):
      await super().__call__(*args)


async def _content(request: Request) -> bytes:
  # A web page can send other types to a local port without the browser asking first.
  if not request.headers.get("content-type", "").startswith("application/json"):
    raise Refusal("The Content-Type must be application/json.", 415)
  content, stated = bytearray(), int(request.headers.get("content-length", 0))
  if stated <= MAX_BODY_BYTES:
    async for part in request.stream():
      content += part
      if len(content) > MAX_BODY_BYTES:
        break
  if max(stated, len(content)) > MAX_BODY_BYTES:
    raise Refusal(f"A request may have {MAX_BODY_BYTES >> 20} MiB.", 413, "request_too_large")
  return bytes(content)


async def _nothing() -> AsyncGenerator[Drawn]:
  yield _NOTHING


async def _pieces(
  choices: Sequence[Choice], streams: Sequence[AsyncGenerator[Drawn]]
) -> AsyncGenerator[dict[str, Any]]:
  """Yields the pieces of all the choices as they come. Closing it frees their rows."""
  ready = asyncio.Queue[Any](len(choices))

  async def follow(choice: Choice, stream: AsyncGenerator[Drawn]) -> None:
    try:
      async with contextlib.aclosing(stream):
        async for drawn in stream:
          if piece := choice.piece(drawn):
            await ready.put(piece)
    except Exception as error:
      await ready.put(error)

  tasks, left = list(map(asyncio.ensure_future, map(follow, choices, streams))), len(choices)
  try:
    while left:
      if isinstance(piece := await ready.get(), Exception):
        raise piece
      left -= piece["finish_reason"] is not None
      yield piece
  finally:
    for task in tasks:
      task.cancel()
