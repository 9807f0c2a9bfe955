"""Requests to an OpenAI-compatible server: its address, its key, and what is worth a retry."""

import contextlib
import dataclasses
import email.utils
import functools
import json
import logging
import os
import re
import threading
import time
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rl4reason import __version__
from rl4reason.runtime.defaults import auto
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural, Positive, digest

T = TypeVar("T")

MAX_REPLY_BYTES = 2**26
_LONGEST_WAIT, _LISTING_SECONDS = 60.0, 10.0
_OPENAI = "https://api.openai.com/"
_HOW_TO_SEND_A_KEY = " Name the variable that holds its key, as in --api-key-env=OPENAI_API_KEY."
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class ServerConfig:
  """The address of a server, and the limits on requests to it."""

  url: str | None = None  # Such as http://localhost:8000/v1.
  # The variable that holds the key. None sends no key, except OPENAI_API_KEY to OpenAI itself.
  api_key_env: str | None = None
  concurrency: Count = 16
  # Seconds to wait for a reply before asking again. The default grows with the token limit.
  timeout: Positive = auto(600.0)
  retries: Natural = 6
  first_wait: Positive = 1.0  # Seconds before the first retry. Each later wait is twice as long.

  def base_url(self) -> str:
    """Returns the URL up to its /v1, and refuses one that is malformed or holds a secret."""
    try:
      parts = urllib.parse.urlsplit(self.url or "")
      valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
      valid = False
    if not valid or "@" in parts.netloc or parts.query:
      raise UserError(
        "The server's URL must look like http://localhost:8000/v1, with no key or password in it."
      )
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/")) or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"

  def key(self) -> str:
    """Returns the key that this server may be sent, or nothing."""
    is_openai = self.base_url().startswith(_OPENAI)
    variable = self.api_key_env or ("OPENAI_API_KEY" if is_openai else "")
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
      raise UserError(f"{variable} holds characters that no key has.")
    return key


class Outage(UserError):
  """The server failed in a way that may pass, and went on doing so through every retry."""


@dataclasses.dataclass
class Refusal(Exception):
  """The server answered with an error."""

  status: int
  text: str
  wait: float = 0.0  # The seconds that it asks for before another try.

  def __str__(self) -> str:
    return f"status {self.status}: {self.text!r:.300}"

  @property
  def is_about_the_request(self) -> bool:
    """Whether another prompt or other settings might be accepted."""
    return self.status in (400, 413, 422)

  @property
  def may_pass(self) -> bool:
    """Whether it is worth a retry. A spent quota comes with 429 too, and is not."""
    is_passing = self.status >= 500 or self.status in (408, 409, 429)
    return is_passing and "insufficient_quota" not in self.text


def server_digests(server: ServerConfig, model: str) -> dict[str, str]:
  """Returns digests of the address with the model's name, and of what /models says of the model.

  The second is left out if the server is down or lists nothing.
  """
  import httpx

  digests = {"server": digest([server.base_url(), model])}
  with contextlib.suppress(httpx.HTTPError, Refusal, *_MALFORMED):
    listed = exchange(server, "/models", None, min(server.timeout, _LISTING_SECONDS))["data"]
    # llama.cpp answers to any name. vLLM's `root` is the path of the weights.
    own = [entry for entry in listed if entry["id"] == model] or listed
    digests["served_model"] = digest([[x.get(key) for key in ("id", "root", "meta")] for x in own])
  return digests


def exchange(server: ServerConfig, path: str, body: Any, timeout: float) -> Any:
  """Posts JSON, or gets it if `body` is None. Returns the reply, or raises its `Refusal`."""
  key, data = server.key(), bytearray()
  headers = {"Content-Type": "application/json"} | (
    {"Authorization": f"Bearer {key}"} if key else {}
  )
  method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
  request = _client(os.getpid()).stream(
    method, server.base_url() + path, content=content, headers=headers, timeout=timeout
  )
  with request as reply:
    for chunk in reply.iter_bytes():
      data += chunk
      if len(data) > MAX_REPLY_BYTES:
        break

  def without_key(text: str) -> str:
    return (text.replace(key, "[key]") if key else text)[:2000]

  if not reply.is_success:
    text = without_key(data.decode(errors="replace"))
    raise Refusal(reply.status_code, text, asked_wait(reply.headers))
  if error := (parsed := json.loads(data)).get("error"):  # Some proxies send it with status 200.
    code = error.get("code") if isinstance(error, dict) else None
    raise Refusal(
      code if isinstance(code, int) and code >= 400 else 500, without_key(json.dumps(error))
    )
  return parsed


def with_retries(server: ServerConfig, ask: Callable[[], T], ended: threading.Event) -> T:
  """Calls `ask`, and again after each failure that may pass, until `ended` is set.

  Raises:
    Refusal: if it is about the request.
    Outage: if the last retry fails too.
    UserError: for any other refusal, such as of the key.
  """
  import httpx
  import tenacity

  url = server.base_url()
  backoff = tenacity.wait_exponential(server.first_wait, _LONGEST_WAIT)

  def may_pass(error: BaseException) -> bool:
    is_broken = isinstance(error, (httpx.RequestError, *_MALFORMED))
    return error.may_pass if isinstance(error, Refusal) else is_broken

  def cause(state: Any) -> str:
    error = state.outcome.exception()
    if isinstance(error, _MALFORMED):
      return "a reply that is no completion"
    return str(error) if isinstance(error, Refusal) else f"{error!r:.200}"

  def wait(state: Any) -> float:
    return min(max(backoff(state), getattr(state.outcome.exception(), "wait", 0)), _LONGEST_WAIT)

  def give_up(state: Any) -> None:
    tries = f"failed {state.attempt_number} time(s), last with {cause(state)}"
    raise Outage(f"{url} {tries}. The same command resumes.")

  retrying = tenacity.Retrying(
    retry=tenacity.retry_if_exception(may_pass),
    stop=tenacity.stop_after_attempt(server.retries + 1) | tenacity.stop_when_event_set(ended),
    wait=wait,
    sleep=tenacity.sleep_using_event(ended),
    before_sleep=lambda x: _log.warning(
      "%s failed with %s. Trying again in %.3g s.", url, cause(x), x.upcoming_sleep
    ),
    retry_error_callback=give_up,
  )
  try:
    return retrying(ask)
  except Refusal as refusal:
    if refusal.is_about_the_request:
      raise
    fix = f" Put its key in {server.api_key_env}." if server.api_key_env else _HOW_TO_SEND_A_KEY
    fix *= refusal.status in (401, 403)
    raise UserError(f"{url} refused the request with {refusal}.{fix}") from None


def asked_wait(headers: Mapping[str, str]) -> float:
  """Returns the seconds that a reply's headers ask a client to wait, or 0."""
  for name, unit in (("Retry-After-Ms", 1e-3), ("Retry-After", 1)):
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text := headers.get(name, "").strip()):
      return float(text) * unit
  date = email.utils.parsedate_tz(headers.get("Retry-After", ""))
  return email.utils.mktime_tz(date) - time.time() if date else 0.0


@functools.cache
def _client(pid: int) -> Any:
  """Returns the client of the process `pid`. It follows no redirect, which could leak the key."""
  import httpx

  limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
  return httpx.Client(headers={"User-Agent": f"rl4reason/{__version__}"}, limits=limits)
