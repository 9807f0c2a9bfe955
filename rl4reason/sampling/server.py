"""An OpenAI-compatible server, such as vLLM or llama.cpp, as a `Generator`."""

import dataclasses
import email.message
import email.utils
import http.client
import itertools
import json
import logging
import os
import re
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from typing import Any

from rl4reason.data.example import Example
from rl4reason.data.images import Picture, data_url
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural, Positive, digest
from rl4reason.runtime.threads import in_parallel
from rl4reason.sampling.generator import SamplingConfig
from rl4reason.sampling.responses import Response
from rl4reason.sampling.templates import PromptConfig

MAX_REPLY_BYTES = 2**26
_LONGEST_WAIT = 60.0
_OFF = {"top_k": -1, "min_p": 0, "top_p": 1}
_TOO_LONG = re.compile(r"(?i)context.(size|length|window)|maximum model length")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class ServerConfig:
  url: str | None = None  # Such as http://localhost:8000/v1.
  api_key_env: str = "OPENAI_API_KEY"  # The variable that holds the key, if one is needed.
  concurrency: Count = 16
  timeout: Positive = 600.0  # Seconds of silence after which a request is tried again.
  retries: Natural = 6
  first_wait: Positive = 1.0  # Seconds before the first retry. Each later wait is twice as long.


class _NoRedirects(urllib.request.HTTPRedirectHandler):
  """A redirect would carry the key to another host."""

  def redirect_request(self, *args: Any) -> None:
    return None


@dataclasses.dataclass
class _Refusal(Exception):
  status: int
  text: str
  wait: float  # The seconds that the server asks for.


class ServerGenerator:
  """Sends one request a sample, since not every server takes `n`."""

  def __init__(
    self, server: ServerConfig, model: str, prompt: PromptConfig, sampling: SamplingConfig
  ) -> None:
    prompt.check()
    self._server, self._model, self._prompt, self._sampling = server, model, prompt, sampling
    self._chat = prompt.template == "chat"
    if self._chat and prompt.prefill:
      raise UserError("A server's chat endpoint takes no prefill. Write out the template instead.")
    self._url = _base(server.url or "") + ("/chat/completions" if self._chat else "/completions")
    self._key = os.environ.get(server.api_key_env, "").strip()
    if not (self._key.isascii() and self._key.isprintable()):
      raise UserError(f"{server.api_key_env} holds characters that no key has.")
    self._renamed: dict[str, str | None] = {}
    self._opener = urllib.request.build_opener(_NoRedirects)

  def generate(
    self, examples: Sequence[Example], n: int, seed: int, start: int = 0
  ) -> Iterator[list[Response]]:
    ended = threading.Event()

    def one(job: tuple[int, int]) -> Response | None:
      return self._complete(examples[job[0]], int(digest([seed, *job]), 16) % 2**31, ended)

    jobs = ((place, draw) for place in range(start, len(examples)) for draw in range(n))
    responses = in_parallel(one, jobs, self._server.concurrency)
    try:
      while group := list(itertools.islice(responses, n)):
        yield [] if None in group else group
    finally:
      ended.set()
      responses.close()

  def _complete(self, example: Example, seed: int, ended: threading.Event) -> Response | None:
    """None if the server says that the prompt is too long."""
    server = self._server
    for attempt in range(server.retries + 1):
      wait = server.first_wait * 2 ** min(attempt, 30)
      try:
        return self._post(self._body(example, seed))
      except _Refusal as refusal:
        status, cause = refusal.status, f"status {refusal.status}: {refusal.text!r:.300}"
        if status == 400 and _TOO_LONG.search(refusal.text):
          _log.warning("The server refused a prompt as too long (%s).", cause)
          return None
        if (status < 500 and status not in (408, 409, 429)) or "insufficient_quota" in refusal.text:
          mend = f" Put its key in {server.api_key_env}." if status in (401, 403) else ""
          raise UserError(f"{self._url} refused the request with {cause}.{mend}") from None
        wait = max(wait, refusal.wait)
      except (OSError, http.client.HTTPException) as error:
        cause = f"{getattr(error, 'reason', error)!r:.200}"
      except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        cause = "a reply that is no completion"
      if attempt == server.retries or ended.wait(min(wait, _LONGEST_WAIT)):
        break
    raise UserError(
      f"{self._url} failed {attempt + 1} time(s), last with {cause}. The same command resumes."
    )

  def _post(self, body: dict[str, Any]) -> Response:
    """A field that this server turns down is renamed or left out, now and from now on."""
    headers = {"Content-Type": "application/json"}
    if self._key:
      headers["Authorization"] = f"Bearer {self._key}"
    while True:
      sent = {name: x for key, x in body.items() if (name := self._renamed.get(key, key))}
      request = urllib.request.Request(self._url, json.dumps(sent).encode(), headers)
      try:
        with self._opener.open(request, timeout=self._server.timeout) as reply:
          return self._response(json.loads(reply.read(MAX_REPLY_BYTES)))
      except urllib.error.HTTPError as error:
        with error:
          text = self._without_key(error.read(2000))
        if error.code not in (400, 422) or not (changes := _dialect(sent, text)):
          raise _Refusal(error.code, text, _asked_wait(error.headers)) from None
        if "seed" in changes.keys() - self._renamed:
          _log.warning("The server takes no seed, so its samples cannot be repeated.")
        self._renamed |= changes

  def _body(self, example: Example, seed: int) -> dict[str, Any]:
    prompt, sampling = self._prompt, self._sampling
    body: dict[str, Any] = {
      "model": self._model,
      "max_tokens": sampling.max_new_tokens,
      "temperature": sampling.temperature,
      "top_p": sampling.top_p,
      "seed": seed,
      # OpenAI refuses these two, while llama.cpp truncates unless it is told not to.
      "top_k": sampling.top_k or -1,
      "min_p": 0,
    }
    if sampling.stop:
      body["stop"] = list(sampling.stop)
    if example.images and not self._chat:
      raise UserError("A server takes images only with the chat template.")
    if example.images:
      parts = filter(None, (*example.message(), prompt.instruction))
      body["messages"] = prompt.messages(list(map(_part, parts)))
    elif self._chat:
      body["messages"] = prompt.messages(example.question + prompt.instruction)
    else:
      body["prompt"] = prompt.fill(example.question)
    return body

  def _response(self, reply: Any) -> Response:
    choice = reply["choices"][0]
    if self._chat:
      message = choice["message"]
      thought = message.get("reasoning_content") or message.get("reasoning")
      said = message.get("content") or message.get("refusal") or ""
      if isinstance(said, list):
        said = "".join(part.get("text", "") for part in said)
      text = (f"<think>{thought}</think>" if thought else "") + said
    else:
      text = self._prompt.prefill + choice["text"]
    cut = choice.get("finish_reason") == "length"
    count = (reply.get("usage") or {}).get("completion_tokens")
    billed = count if isinstance(count, int) else None
    return Response(text, finish="length" if cut else "stop_token", billed=billed)

  def _without_key(self, body: bytes) -> str:
    text = body.decode(errors="replace")
    return text.replace(self._key, "[key]") if self._key else text


def _dialect(sent: dict[str, Any], complaint: str) -> dict[str, str | None]:
  """New names for the fields that `complaint` is about. None leaves out one that asks nothing."""
  idle = [name for name, off in _OFF.items() if sent.get(name) == off] + ["seed"] * ("seed" in sent)
  changes: dict[str, str | None] = {x: None for x in idle if re.search(rf"\b{x}\b", complaint)}
  if "max_tokens" in sent and re.search("max_completion_tokens.{1,3}instead", complaint):
    changes["max_tokens"] = "max_completion_tokens"
  return changes


def _asked_wait(headers: email.message.Message) -> float:
  for name, unit in (("Retry-After-Ms", 1e-3), ("Retry-After", 1)):
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text := headers.get(name, "").strip()):
      return float(text) * unit
  date = email.utils.parsedate_tz(headers.get("Retry-After", ""))
  return email.utils.mktime_tz(date) - time.time() if date else 0.0


def _part(part: str | Picture) -> dict[str, Any]:
  if isinstance(part, str):
    return {"type": "text", "text": part}
  return {"type": "image_url", "image_url": {"url": data_url(part.load())}}


def _base(url: str) -> str:
  try:
    parts = urllib.parse.urlsplit(url)
    valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
  except ValueError:
    valid = False
  if not valid or "@" in parts.netloc or parts.query:
    raise UserError(
      "The server's URL must look like http://localhost:8000/v1, with no key or password in it."
    )
  path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/")) or "/v1"
  return f"{parts.scheme}://{parts.netloc}{path}"
