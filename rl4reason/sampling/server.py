"""An OpenAI-compatible server, such as vLLM or llama.cpp, as a `Generator`."""

import dataclasses
import http.client
import itertools
import json
import logging
import os
import re
import threading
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
    server, request = self._server, self._request(example, seed)
    for attempt in range(server.retries + 1):
      wait = server.first_wait * 2 ** min(attempt, 30)
      try:
        with self._opener.open(request, timeout=server.timeout) as reply:
          return self._response(json.loads(reply.read(MAX_REPLY_BYTES)))
      except urllib.error.HTTPError as error:
        with error:
          cause = f"status {error.code}: {self._without_key(error.read(2000))!r:.300}"
        if error.code == 400 and _TOO_LONG.search(cause):
          _log.warning("The server refused a prompt as too long (%s).", cause)
          return None
        if error.code < 500 and error.code not in (408, 409, 429):
          mend = f" Put its key in {server.api_key_env}." if error.code in (401, 403) else ""
          raise UserError(f"{self._url} refused the request with {cause}.{mend}") from None
        if (asked := error.headers.get("Retry-After", "")).isdecimal():
          wait = max(wait, float(asked))
      except (OSError, http.client.HTTPException) as error:
        cause = f"{getattr(error, 'reason', error)!r:.200}"
      except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        cause = "a reply that is no completion"
      if attempt == server.retries or ended.wait(min(wait, _LONGEST_WAIT)):
        break
    raise UserError(
      f"{self._url} failed {attempt + 1} time(s), last with {cause}. The same command resumes."
    )

  def _request(self, example: Example, seed: int) -> urllib.request.Request:
    prompt, sampling = self._prompt, self._sampling
    body: dict[str, Any] = {
      "model": self._model,
      "max_tokens": sampling.max_new_tokens,
      "temperature": sampling.temperature,
      "top_p": sampling.top_p,
      "seed": seed,
    }
    if urllib.parse.urlsplit(self._url).hostname != "api.openai.com":
      # OpenAI refuses these two, while llama.cpp truncates unless it is told not to.
      body |= {"top_k": sampling.top_k or -1, "min_p": 0}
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
    headers = {"Content-Type": "application/json"}
    if self._key:
      headers["Authorization"] = f"Bearer {self._key}"
    return urllib.request.Request(self._url, json.dumps(body).encode(), headers)

  def _response(self, reply: Any) -> Response:
    choice = reply["choices"][0]
    if self._chat:
      message = choice["message"]
      thought = message.get("reasoning_content") or message.get("reasoning")
      text = (f"<think>{thought}</think>" if thought else "") + (message["content"] or "")
    else:
      text = self._prompt.prefill + choice["text"]
    cut = choice.get("finish_reason") == "length"
    count = (reply.get("usage") or {}).get("completion_tokens")
    billed = count if isinstance(count, int) else None
    return Response(text, finish="length" if cut else "stop_token", billed=billed)

  def _without_key(self, body: bytes) -> str:
    text = body.decode(errors="replace")
    return text.replace(self._key, "[key]") if self._key else text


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
