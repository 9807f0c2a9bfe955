"""An OpenAI-compatible server, such as vLLM or llama.cpp, as a `Generator`."""

import contextlib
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
from typing import Any, NamedTuple

from rl4reason.data.example import Example
from rl4reason.data.images import Picture, data_url, pictures_in
from rl4reason.rollouts.prompt_config import PromptConfig, TemplateMessage
from rl4reason.rollouts.responses import Response
from rl4reason.rollouts.sampling_config import SamplingConfig, token_limits
from rl4reason.runtime.defaults import auto, is_auto
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Count, Natural, Positive, digest
from rl4reason.runtime.threads import in_parallel

MAX_REPLY_BYTES = 2**26
_LONGEST_WAIT = 60.0
_OPENAI = "https://api.openai.com/"
_HOW_TO_SEND_A_KEY = " Name the variable that holds its key, as in --api-key-env=OPENAI_API_KEY."
_LISTING_SECONDS = 10.0
_OTHERS_TRIED = 3
_FAILED = ("abort", "aborted", "cancelled", "error", "insufficient_system_resource")
_CUT_OFF = ("length", "max_tokens", "model_length")
_OFF = {"top_k": -1, "min_p": 0, "top_p": 1, "repetition_penalty": 1}
_TOO_LONG = re.compile(r"(?i)context.(size|length|window)|maximum model length")
_CONTEXT = re.compile(r"maximum context length is (\d{1,9})")
_SECONDS_PER_TOKEN = 0.2  # A busy server writes about five tokens a second for each request.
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


class _NoRedirects(urllib.request.HTTPRedirectHandler):
  """Refuses redirects, which would carry the API key to another host."""

  def redirect_request(self, *args: Any) -> None:
    return None


@dataclasses.dataclass
class _Refusal(Exception):
  status: int
  text: str
  wait: float  # The seconds that the server asks for.


@dataclasses.dataclass
class _Rejection(Exception):
  """The server turned a request down for good, which may be that one prompt's fault."""

  cause: str
  is_about_prompt: bool = False
  context: int | None = None  # The model's, if the server says that the request would exceed it.


class _Reply(NamedTuple):
  response: Response
  prompt_tokens: Any  # What the server says that the prompt took, if it says.


def server_digests(server: ServerConfig, model: str) -> dict[str, str]:
  """Returns digests of the address with the model's name, and of what /models says of the model.

  The second is left out if the server is down or lists nothing.
  """
  digests = {"server": digest([server.base_url(), model])}
  request = urllib.request.Request(f"{server.base_url()}/models", headers=_headers(server.key()))
  opener = urllib.request.build_opener(_NoRedirects)
  with contextlib.suppress(OSError, http.client.HTTPException, *_MALFORMED):
    with opener.open(request, timeout=min(server.timeout, _LISTING_SECONDS)) as reply:
      listed = json.loads(reply.read(MAX_REPLY_BYTES))["data"]
    # llama.cpp answers to any name. vLLM's `root` is the path of the weights.
    own = [entry for entry in listed if entry["id"] == model] or listed
    digests["served_model"] = digest([[x.get(key) for key in ("id", "root", "meta")] for x in own])
  return digests


class ServerGenerator:
  """Samples from a server with one request per sample, since not every server accepts `n`."""

  def __init__(
    self, server: ServerConfig, model: str, prompt: PromptConfig, sampling: SamplingConfig
  ) -> None:
    prompt.check()
    self._server, self._model, self._prompt, self._sampling = server, model, prompt, sampling
    self._chat = prompt.template == "chat"
    if self._chat and prompt.prefill:
      raise UserError("A server's chat endpoint takes no prefill. Write out the template instead.")
    if prompt.tools:
      raise UserError(
        "prompt.tools are run by our own sampler. Give the model's path, and no server."
      )
    self._url = server.base_url() + ("/chat/completions" if self._chat else "/completions")
    self._key, self._limits = server.key(), token_limits(sampling)
    self._renamed: dict[str, str | None] = {}
    self._opener = urllib.request.build_opener(_NoRedirects)
    self._limit_in_use = 0  # An index into `_limits`, which only grows.
    self._last_answered: Example | None = None

  def generate(
    self, examples: Sequence[Example], n: int, seed: int, start: int = 0, skip: int = 0
  ) -> Iterator[list[Response]]:
    ended = threading.Event()

    def one(job: tuple[int, int]) -> Response | None:
      example = examples[job[0]]
      try:
        response = self._complete(example, int(digest([seed, *job]), 16) % 2**31, ended)
        start = self._prompt.prefill + example.prefill
        return dataclasses.replace(response, text=start + response.text, prefill=start)
      except _Rejection as rejection:
        others = (x for x in [self._last_answered, *examples[::-1]] if x and x is not example)
        if not rejection.is_about_prompt and not self._answers_any(others, ended):
          raise UserError(f"{self._url} refused the request with {rejection.cause}.") from None
        _log.warning("The server refused %s with %s. It is left out.", example, rejection.cause)
        return None

    jobs = ((place, draw) for place in range(start, len(examples)) for draw in range(skip, n))
    responses = in_parallel(one, jobs, self._server.concurrency)
    try:
      while group := list(itertools.islice(responses, n - skip)):
        yield [] if None in group else group
    finally:
      ended.set()
      responses.close()

  def _answers_any(self, examples: Iterator[Example], ended: threading.Event) -> bool:
    """Tells a fault of one prompt from a fault of the settings, by sending other prompts."""
    for example in itertools.islice(examples, _OTHERS_TRIED):
      with contextlib.suppress(_Rejection):
        self._within_context(example, 0, self._limits[0], ended)
        return True
    return False

  def _complete(self, example: Example, seed: int, ended: threading.Event) -> Response:
    """Asks again with the next token limit while a response is cut off and the server has room.

    Later requests start from the raised limit. Otherwise a server that ignores seeds would give
    long responses a second try, and favour short ones.
    """
    index, most = self._limit_in_use, len(self._limits) - 1
    while True:
      try:
        response, is_at_context = self._within_context(example, seed, self._limits[index], ended)
      except _Rejection:
        if index == 0:
          raise
        index = most = index - 1
        continue
      self._last_answered, self._limit_in_use = example, max(index, self._limit_in_use)
      if response.finish != "length" or index == most or is_at_context:
        return response
      index += 1

  def _within_context(
    self, example: Example, seed: int, limit: int, ended: threading.Event
  ) -> tuple[Response, bool]:
    """Returns a response of up to `limit` tokens, and whether the context lowered that limit.

    vLLM refuses a limit that could take a response past its context. Its message may give only a
    bound on the prompt's length, so a request for one token is sent to learn that.
    """
    try:
      return self._request(self._body(example, seed, limit), ended).response, False
    except _Rejection as rejection:
      if not rejection.context:
        raise
      used = self._request(self._body(example, seed, 1), ended).prompt_tokens
      if not isinstance(used, int) or not 0 < rejection.context - used < limit:
        raise
      room = rejection.context - used
    return self._request(self._body(example, seed, room), ended).response, True

  def _request(self, body: dict[str, Any], ended: threading.Event) -> _Reply:
    """Sends a request, and tries again after each failure that may pass.

    The retries of HTTP libraries look only at the status. Here the body counts too: an aborted
    generation comes with status 200 and is retried, while a spent quota comes with 429 and is not.
    """
    server = self._server
    for attempt in range(server.retries + 1):
      wait = server.first_wait * 2 ** min(attempt, 30)
      try:
        return self._post(body)
      except _Refusal as refusal:
        cause = f"status {refusal.status}: {refusal.text!r:.300}"
        self._raise_if_lasting(refusal, cause)
        wait = max(wait, refusal.wait)
      except (OSError, http.client.HTTPException) as error:
        cause = f"{getattr(error, 'reason', error)!r:.200}"
      except _MALFORMED:
        cause = "a reply that is no completion"
      if attempt == server.retries or ended.is_set():
        break
      wait = min(wait, _LONGEST_WAIT)
      _log.warning("%s failed with %s. Trying again in %.3g s.", self._url, cause, wait)
      if ended.wait(wait):
        break
    raise UserError(
      f"{self._url} failed {attempt + 1} time(s), last with {cause}. The same command resumes."
    )

  def _raise_if_lasting(self, refusal: _Refusal, cause: str) -> None:
    status, variable = refusal.status, self._server.api_key_env
    if status in (400, 413, 422):
      context = _CONTEXT.search(refusal.text)
      raise _Rejection(
        cause, bool(_TOO_LONG.search(refusal.text)), int(context[1]) if context else None
      )
    if (status < 500 and status not in (408, 409, 429)) or "insufficient_quota" in refusal.text:
      fix = f" Put its key in {variable}." if variable else _HOW_TO_SEND_A_KEY
      raise UserError(
        f"{self._url} refused the request with {cause}.{fix * (status in (401, 403))}"
      ) from None

  def _post(self, body: dict[str, Any]) -> _Reply:
    """Sends a request. A field that the server rejects is renamed or dropped from then on."""
    headers, timeout = _headers(self._key), self._server.timeout
    if is_auto(timeout):  # Nothing arrives until the whole reply has been written.
      timeout += _SECONDS_PER_TOKEN * body["max_tokens"]
    while True:
      sent = {name: x for key, x in body.items() if (name := self._renamed.get(key, key))}
      request = urllib.request.Request(self._url, json.dumps(sent).encode(), headers)
      try:
        with self._opener.open(request, timeout=timeout) as stream:
          reply = json.loads(stream.read(MAX_REPLY_BYTES))
        return _Reply(self._response(reply), (reply.get("usage") or {}).get("prompt_tokens"))
      except urllib.error.HTTPError as error:
        with error:
          text = self._without_key(error.read(2000))
        if error.code not in (400, 422) or not (changes := _dialect(sent, text)):
          raise _Refusal(error.code, text, _asked_wait(error.headers)) from None
        if "seed" in changes.keys() - self._renamed:
          _log.warning("The server takes no seed, so its samples cannot be repeated.")
        self._renamed |= changes

  def _body(self, example: Example, seed: int, limit: int) -> dict[str, Any]:
    prompt, sampling = self._prompt, self._sampling
    body: dict[str, Any] = {
      "model": self._model,
      "max_tokens": limit,
      "temperature": sampling.temperature,
      "top_p": sampling.top_p,
      "seed": seed,
      # OpenAI refuses these three. Unless told otherwise, llama.cpp truncates, and vLLM applies the
      # penalty in the model's generation config.
      "top_k": sampling.top_k or -1,
      "min_p": 0,
      "repetition_penalty": 1,
    }
    if sampling.stop:
      body["stop"] = list(sampling.stop)
    if self._chat:
      chat, prefill = prompt.chat(example)
      if prefill:
        raise UserError(
          f"{example} ends in a prefill, which a server's chat endpoint does not take."
        )
      body["messages"] = list(map(_message, chat))
      body |= {"chat_template_kwargs": prompt.template_kwargs} if prompt.template_kwargs else {}
    elif example.images or any(message.images for message in example.history):
      raise UserError("A server takes images only with the chat template.")
    else:
      body["prompt"] = prompt.fill(example.question, example.history) + example.prefill
    return body

  def _response(self, reply: Any) -> Response:
    if error := reply.get("error"):  # Some proxies send an error with the status 200.
      code = error.get("code") if isinstance(error, dict) else None
      status = code if isinstance(code, int) and code >= 400 else 500
      raise _Refusal(status, self._without_key(json.dumps(error).encode()), 0.0)
    choice = reply["choices"][0]
    if (reason := choice.get("finish_reason")) in _FAILED:
      raise _Refusal(500, f"a reply whose finish_reason is {reason}", 0.0)
    if reason == "content_filter":
      raise _Rejection("its content filter", is_about_prompt=True)
    if self._chat:
      message = choice["message"]
      thought = message.get("reasoning_content") or message.get("reasoning")
      said = message.get("content") or message.get("refusal") or ""
      if isinstance(said, list):
        said = "".join(part.get("text", "") for part in said)
      text = (f"<think>{thought}</think>" if thought else "") + said
    else:
      text = choice["text"] + ""  # Anything but text is malformed.
    cut = reason in _CUT_OFF
    count = (reply.get("usage") or {}).get("completion_tokens")
    billed = count if isinstance(count, int) else None
    return Response(text, finish="length" if cut else "stop_token", billed=billed)

  def _without_key(self, body: bytes) -> str:
    text = body.decode(errors="replace")
    return text.replace(self._key, "[key]") if self._key else text


def _headers(key: str) -> dict[str, str]:
  return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})


def _dialect(sent: dict[str, Any], complaint: str) -> dict[str, str | None]:
  """Returns new names for the fields that `complaint` mentions, or None to drop an unused one."""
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


def _message(said: TemplateMessage) -> dict[str, Any]:
  if said.tool_calls or said.role == "tool":
    raise UserError("A chat with tool calls in its history cannot be sent to a server.")
  parts = list(filter(None, said.parts))
  content = list(map(_part, parts)) if pictures_in(parts) else "".join(map(str, parts))
  return {"role": said.role, "content": content}


def _part(part: str | Picture) -> dict[str, Any]:
  if isinstance(part, str):
    return {"type": "text", "text": part}
  return {"type": "image_url", "image_url": {"url": data_url(part.load())}}
