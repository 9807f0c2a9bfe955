"""Plays rollouts on a running OpenEnv server, over its WebSocket protocol."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import json
import time
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import httpx

from rl4reason.data.example import Example
from rl4reason.runtime import hosts, threads
from rl4reason.runtime.errors import TaskError, UserError, needs_extra
from rl4reason.sampling.environments import Adapter, Episode, Session
from rl4reason.sampling.tools import as_text
from rl4reason.workdirs.identity import data_digest

_MAX_MESSAGE_BYTES = 2**26
_CONNECT_SECONDS, _RETRY_SECONDS = 30.0, 0.02
_NOT_SHOWN = ("metadata", "reward", "done")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

# By URL: the sessions that this process has, and whose turn it is to wait for one of a full server.
_held = collections.Counter[str]()
_turns = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)


@dataclasses.dataclass(frozen=True)
class OpenEnv(Adapter):
  """A running OpenEnv server, with a session for each rollout. Its steps' rewards are summed.

  Attributes:
    url: the server's, such as http://127.0.0.1:8000.
    reset: gives the arguments of `reset` for an example. By default that is a `seed`: the row's
      own, or else one made from the example, so that a group's rollouts play the same episode.
    action: turns the model's text into an action, or raises a `ValueError` for the model to read.
      By default, an MCP server's tools are offered as tools, an action with one text field gets
      the whole turn, and any other is read from JSON.
    observation: turns an observation's fields into a message. By default, a single text field is
      shown as it is, and anything else as JSON.
    headers: are sent to the server, such as an `Authorization`.
  """

  url: str
  reset: Callable[[Example], Mapping[str, Any]] | None = None
  action: Callable[[str], Mapping[str, Any]] | None = None
  observation: Callable[[dict[str, Any]], Any] | None = None
  headers: Mapping[str, str] | None = None

  @property
  def has_reward(self) -> bool:
    return True

  def schemas(self, example: Example) -> Sequence[dict[str, Any]]:
    return self._description[1]

  async def open(self, example: Example, episode: Episode) -> None:
    await self._connect(episode, *self._description)

  @functools.cached_property
  def _description(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The JSON schema of an action, and those of the tools if the server has MCP tools."""
    return hosts.on_primary(self._describe)

  def _describe(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    with needs_extra("openenv", "OpenEnv"):
      import websockets  # noqa: F401
    try:
      reply = httpx.get(
        f"{self.url.rstrip('/')}/schema",
        headers=self.headers,
        timeout=_CONNECT_SECONDS,
        trust_env=not self.is_local,
      )
      action = reply.raise_for_status().json()["action"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
      raise UserError(f"No OpenEnv server answers at {self.url}: {error!r:.200}") from None
    if self.action or "tool_name" not in action.get("properties", {}):
      return action, []

    async def listed() -> Any:
      episode = Episode(None, Example(""), _CONNECT_SECONDS)
      try:
        await self._connect(episode, action, [])
        return await episode.call(episode.environment.request, "step", {"type": "list_tools"})
      finally:
        await episode.__aexit__(None)

    functions = [
      {"name": x["name"], "description": x["description"], "parameters": x["input_schema"]}
      for x in threads.wait_for(listed())["observation"]["tools"]
    ]
    return action, [{"type": "function", "function": x} for x in functions]

  @property
  def is_local(self) -> bool:
    """Whether the server is on this machine, so that no proxy should be used."""
    return urllib.parse.urlsplit(self.url).hostname in _LOOPBACK

  async def _connect(self, episode: Episode, action: dict[str, Any], tools: Sequence[Any]) -> None:
    """Takes a session. If the server is full, rollouts queue until one of theirs has ended."""
    session = episode.environment = _OpenEnvSession(self, action, tools)
    if not _turns[self.url].locked() and await episode.call(session.connect):
      return
    async with _turns[self.url]:
      since = time.monotonic()
      while not await episode.call(session.connect):
        since = time.monotonic() if _held[self.url] else since
        if time.monotonic() - since > episode.seconds:
          raise TaskError(f"Other clients have all the sessions of {self.url}. Free some.")
        await asyncio.sleep(_RETRY_SECONDS)


class _ServerError(Exception):
  def __init__(self, data: Mapping[str, Any]) -> None:
    faults = [f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in data.get("errors", ())]
    super().__init__("; ".join(faults) or data.get("message"))
    self.code = data.get("code")


@dataclasses.dataclass
class OpenEnvEpisode:
  """What a reward finds in `response.environment`."""

  observation: dict[str, Any] = dataclasses.field(default_factory=dict)  # The last one.
  rewards: list[float] = dataclasses.field(default_factory=list)  # Of each step.
  done: bool = False


class _OpenEnvSession(Session):
  def __init__(self, server: OpenEnv, action: dict[str, Any], tools: Sequence[Any]) -> None:
    self._server, self._schema = server, action
    self._socket: Any = None
    self._in_order, self.shown = asyncio.Lock(), OpenEnvEpisode()
    names = [tool["function"]["name"] for tool in tools]
    self.tools = {name: functools.partial(self._call_tool, name) for name in names}
    fields = {k: x for k, x in action.get("properties", {}).items() if k != "metadata"}
    needed = action.get("required") or list(fields)
    is_text = len(needed) == 1 and fields[needed[0]].get("type") == "string"
    self._text_field = needed[0] if is_text else None

  async def connect(self) -> bool:
    """Opens the session, and returns false if the server has none to spare."""
    from websockets.asyncio.client import connect

    server = self._server
    self._socket = await connect(
      f"ws{server.url.rstrip('/').removeprefix('http')}/ws",
      additional_headers=server.headers,
      proxy=None if server.is_local else True,
      open_timeout=_CONNECT_SECONDS,
      close_timeout=1,
      ping_timeout=None,  # A server may be busy for as long as a call may take.
      max_size=_MAX_MESSAGE_BYTES,
    )
    _held[server.url] += 1
    try:
      await self.request("state")
    except _ServerError as error:
      if error.code == "CAPACITY_REACHED":
        await self.close()
        return False
      if error.code != "EXECUTION_ERROR":  # An environment need have no state before its reset.
        raise
    return True

  async def request(self, kind: str, data: Any = None) -> Any:
    """Sends a message, and returns the data of its reply."""
    from websockets.exceptions import ConnectionClosed

    async with self._in_order:
      # A server that has closed the session says why, in a message that can still be read.
      with contextlib.suppress(ConnectionClosed):
        await self._socket.send(
          json.dumps({"type": kind} | ({} if data is None else {"data": data}))
        )
      try:
        reply = json.loads(await self._socket.recv())
      except asyncio.CancelledError:  # Its late reply would be taken for the next request's.
        self._socket.transport.abort()
        raise
    if reply["type"] == "error":
      raise _ServerError(reply["data"])
    return reply["data"]

  async def reset(self, example: Example) -> Any:
    own = example.row().get("seed")
    seed = (
      int(data_digest([example.question, example.row()]), 16) % 2**31 if own is None else int(own)
    )
    arguments = self._server.reset(example) if self._server.reset else {"seed": seed}
    self.shown.observation = (await self.request("reset", dict(arguments)))["observation"]
    parts = [x for x in (*example.message(), *self._message()) if x and x != "{}"]
    if not (self._server.action or self._text_field or self.tools):
      parts.append(f"Reply with one action, as JSON of this form: {json.dumps(self._form())}")
    return [x for part in parts for x in (part, "\n\n")][:-1]

  async def step(self, turn: str) -> Any:
    if self.tools:  # A turn without a call is the model's last.
      return None
    try:
      action = self._action_in(turn)
    except ValueError as error:
      return f"Error: {error}"
    try:
      await self._act(action)
    except _ServerError as error:
      if error.code != "VALIDATION_ERROR":
        raise
      return f"Error: {error}"
    return None if self.shown.done else self._message()

  async def reward(self) -> float:
    return sum(self.shown.rewards)

  async def close(self) -> None:
    if socket := self._socket:
      self._socket = None
      _held[self._server.url] -= 1
      await socket.close()

  async def _call_tool(self, name: str, /, **arguments: Any) -> Any:
    await self._act({"type": "call_tool", "tool_name": name, "arguments": arguments})
    observation, self.is_over = self.shown.observation, self.shown.done
    if error := observation.get("error"):
      is_the_servers = error["error_type"] in ("transport_error", "timeout")
      raise (ConnectionError if is_the_servers else ValueError)(error["message"])
    result = observation.get("result")
    blocks = result.get("content") if isinstance(result, dict) else None
    return "\n".join(x.get("text", "") for x in blocks) if isinstance(blocks, list) else result

  async def _act(self, action: Mapping[str, Any]) -> None:
    result, episode = await self.request("step", dict(action)), self.shown
    episode.observation, episode.done = result["observation"], bool(result.get("done"))
    episode.rewards.append(float(result.get("reward") or 0))

  def _action_in(self, turn: str) -> Mapping[str, Any]:
    if self._server.action:
      return self._server.action(turn)
    turn = turn.rpartition("</think>")[2].strip()
    if self._text_field:
      return {self._text_field: turn}
    try:
      return dict(json.loads(turn[turn.index("{") : turn.rindex("}") + 1]))
    except (ValueError, RecursionError):
      raise ValueError("write the action as one JSON object.") from None

  def _form(self) -> dict[str, Any]:
    fields = {k: x for k, x in self._schema.get("properties", {}).items() if k != "metadata"}
    return {"properties": fields} | {
      x: self._schema[x] for x in ("required", "$defs") if x in self._schema
    }

  def _message(self) -> list[Any]:
    if self._server.observation:
      message = self._server.observation(self.shown.observation)
      return list(message) if isinstance(message, list | tuple) else [message]
    fields = {k: x for k, x in self.shown.observation.items() if k not in _NOT_SHOWN}
    return [as_text(next(iter(fields.values())) if len(fields) == 1 else fields)]
