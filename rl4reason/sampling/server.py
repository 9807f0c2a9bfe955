"""An OpenAI-compatible server, such as vLLM or llama.cpp, as a `Generator`."""

import contextlib
import dataclasses
import itertools
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rl4reason.data.example import Example
from rl4reason.data.images import Picture, data_url, pictures_in
from rl4reason.rollouts.config import PromptConfig, SamplingConfig, TemplateMessage, token_limits
from rl4reason.rollouts.responses import Finish, Response
from rl4reason.runtime.defaults import is_auto
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import digest
from rl4reason.runtime.threads import in_parallel
from rl4reason.sampling.connection import Refusal, ServerConfig, exchange, with_retries

_OTHERS_TRIED, _NUMBERS_TRIED = 3, 8
_FAILED = ("abort", "aborted", "cancelled", "error", "insufficient_system_resource")
_CUT_OFF = ("length", "max_tokens", "model_length")
_OFF = {"top_k": -1, "min_p": 0, "top_p": 1, "repetition_penalty": 1}
_ABOUT_THE_PROMPT = re.compile(r"(?i)context.(size|length|window)|model.len|content filter")
_NAMES_THE_STOP = ("stop_reason", "matched_stop")  # The fields of vLLM and of SGLang.
_STATES_AN_ANSWER = re.compile(r"(?i)\\boxed|####|```|answer")
_EASY_QUESTION = Example("Reply with the word OK.")
_SECONDS_PER_TOKEN = 0.2  # A busy server writes about five tokens a second for each request.

_log = logging.getLogger(__name__)


class _Reply(NamedTuple):
  response: Response
  prompt_tokens: Any  # What the server says that the prompt took, if it says.


class ServerGenerator:
  """Samples from a server with one request per sample, since not every server accepts `n`."""

  def __init__(
    self, server: ServerConfig, model: str, prompt: PromptConfig, sampling: SamplingConfig
  ) -> None:
    prompt.check()
    # A judge's default of 0 is a preference. OpenAI's reasoning models take no temperature.
    self._may_drop_temperature = is_auto(sampling.temperature) and sampling.temperature == 0
    self._server, self._model, self._prompt, self._sampling = server, model, prompt, sampling
    self._chat = prompt.template == "chat"
    if self._chat and prompt.prefill:
      raise UserError("A server's chat endpoint takes no prefill. Write out the template instead.")
    if prompt.tools:
      raise UserError(
        "prompt.tools are run by our own sampler. Give the model's path, and no server."
      )
    self._path = "/chat/completions" if self._chat else "/completions"
    self._url, self._limits = server.base_url() + self._path, token_limits(sampling)
    server.key()  # It refuses a malformed one.
    self._limit_in_use = 0  # An index into `_limits`, which only grows.
    self._last_answered: Example | None = None
    # What has been learnt of the server.
    self._renamed: dict[str, str | None] = {}
    self._stops = list(sampling.stop)  # Those that it is sent. We look for all of them ourselves.
    self._bound: tuple[int, bool] | None = None  # Its most tokens, and whether the prompt counts.
    self._opens_thought: bool | None = None  # Whether its chat template ends in <think>.

  def generate(
    self, examples: Sequence[Example], n: int, seed: int, start: int = 0, skip: int = 0
  ) -> Iterator[list[Response]]:
    ended = threading.Event()

    def one(job: tuple[int, int]) -> Response | None:
      example = examples[job[0]]
      try:
        response = self._complete(example, int(digest([seed, *job]), 16) % 2**31, ended)
        start = self._prompt.prefill + example.prefill
        start += "<think>\n" * self._begins_in_a_thought(response, ended)
        return dataclasses.replace(response, text=start + response.text, prefill=start)
      except Refusal as refusal:
        others = (x for x in [self._last_answered, *examples[::-1]] if x and x is not example)
        if not _ABOUT_THE_PROMPT.search(refusal.text) and not self._answers_any(others, ended):
          raise UserError(f"{self._url} refused the request with {refusal}.") from None
        _log.warning("The server refused %s with %s. It is left out.", example, refusal)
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
      with contextlib.suppress(Refusal):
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
      except Refusal:
        if index == 0:
          raise
        index = most = index - 1
        continue
      self._last_answered, self._limit_in_use = example, max(index, self._limit_in_use)
      if response.finish != "length" or index == most or is_at_context:
        return response
      index += 1

  def _begins_in_a_thought(self, response: Response, ended: threading.Event) -> bool:
    """Returns whether the server's chat template had opened a thought before this reply.

    A reply that was cut off does not show that. If it states an answer, which would not count
    inside a thought, an easy question is asked to find out.
    """
    if not self._chat:
      return False
    before, closed, _ = response.text.partition("</think>")
    if closed or "<think>" in before or response.finish == "stop_token":
      self._opens_thought = bool(closed) and "<think>" not in before
      return self._opens_thought
    if self._opens_thought is None and _STATES_AN_ANSWER.search(before):
      with contextlib.suppress(Refusal):
        body = self._body(_EASY_QUESTION, 0, max(1024, self._limits[0]))
        easy = self._request(body, ended, stops=False).response
        if easy.finish != "length" or "think>" in easy.text:
          self._begins_in_a_thought(easy, ended)
      return self._opens_thought is not False and response.finish == "length"
    return bool(self._opens_thought)

  def _within_context(
    self, example: Example, seed: int, limit: int, ended: threading.Event
  ) -> tuple[Response, bool]:
    """Returns a response of up to `limit` tokens, and whether the server's bound lowered that.

    Servers refuse a limit that could pass their context, each in its own words. So every number in
    the refusal is tried as the bound, and one is believed if it is accepted and the next is not.
    """

    def ask(tokens: int) -> _Reply:
      return self._request(self._body(example, seed, tokens), ended)

    try:
      return ask(limit).response, False
    except Refusal as refusal:
      numbers = list(dict.fromkeys(map(int, re.findall(r"\b\d{2,9}\b", refusal.text))))
      if not numbers or not isinstance(used := ask(1).prompt_tokens, int):
        raise
      if self._bound and 0 < (room := self._bound[0] - used * self._bound[1]) < limit:
        with contextlib.suppress(Refusal):
          return ask(room).response, True
      bounds = {
        bound - used * counts_prompt: (bound, counts_prompt)
        for counts_prompt in (False, True)
        for number in numbers[:_NUMBERS_TRIED]
        for bound in (number + 1, number, number - 1)
      }
      for room in sorted((x for x in bounds if 0 < x < limit), reverse=True):
        with contextlib.suppress(Refusal):
          response = ask(room).response
          if room + 1 in (*bounds, limit):
            self._bound = bounds[room]
            return response, True
          break
      raise

  def _request(self, body: dict[str, Any], ended: threading.Event, *, stops: bool = True) -> _Reply:
    return with_retries(self._server, lambda: self._post(body, stops), ended)

  def _post(self, body: dict[str, Any], stops: bool) -> _Reply:
    """Sends a request. A field that the server rejects is renamed or dropped from then on."""
    timeout = self._server.timeout
    if is_auto(timeout):  # Nothing arrives until the whole reply has been written.
      timeout += _SECONDS_PER_TOKEN * body["max_tokens"]
    while True:
      sent = {name: x for key, x in body.items() if (name := self._renamed.get(key, key))}
      sent |= {"stop": self._stops} if stops and self._stops else {}
      try:
        reply = exchange(self._server, self._path, sent, timeout)
      except Refusal as refusal:
        changes = _dialect(sent, refusal.text, self._may_drop_temperature)
        if not refusal.is_about_the_request or not changes:
          raise
        for name in {"seed", "temperature"} & changes.keys() - self._renamed.keys():
          _log.warning("The server takes no %s, so its replies cannot be repeated.", name)
        self._renamed |= changes
        continue
      if self._hides_a_stop(sent.get("stop", ()), reply["choices"][0]):
        self._stops = [stop for stop in self._stops if stop[0].isspace()]
        continue
      response = self._response(reply, self._sampling.stop if stops else ())
      return _Reply(response, (reply.get("usage") or {}).get("prompt_tokens"))

  def _hides_a_stop(self, sent: Sequence[str], choice: dict[str, Any]) -> bool:
    """Returns whether a reply may lack a stop string, such as </answer>, that a grader needs.

    Servers leave that string out, and not all say which it was. One that starts with a space or a
    line break comes after the answer, so it does not matter.
    """
    is_silent = choice.get("finish_reason") == "stop" and not choice.keys() & {*_NAMES_THE_STOP}
    return is_silent and not all(stop[0].isspace() for stop in sent)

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

  def _response(self, reply: Any, stops: Sequence[str]) -> Response:
    """Returns a reply as our own sampler would have it, which keeps a stop string in the text."""
    choice = reply["choices"][0]
    if (reason := choice.get("finish_reason")) in _FAILED:
      raise Refusal(500, f"a reply whose finish_reason is {reason}")
    if reason == "content_filter":
      raise Refusal(400, "its content filter")
    if self._chat:
      message = choice["message"]
      thought = message.get("reasoning_content") or message.get("reasoning")
      said = message.get("content") or message.get("refusal") or ""
      if isinstance(said, list):
        said = "".join(part.get("text", "") for part in said)
      text = (f"<think>{thought}</think>" if thought else "") + said
    else:
      text = choice["text"] + ""  # Anything but text is malformed.
    text += next((x for x in map(choice.get, _NAMES_THE_STOP) if x in stops), "")
    finish: Finish = "length" if reason in _CUT_OFF else "stop_token"
    if ends := [text.index(stop) + len(stop) for stop in stops if stop in text]:
      text, finish = text[: min(ends)], "stop_string"
    count = (reply.get("usage") or {}).get("completion_tokens")
    return Response(text, finish=finish, billed=count if isinstance(count, int) else None)


def _dialect(sent: dict[str, Any], complaint: str, any_temperature: bool) -> dict[str, str | None]:
  """Returns new names for the fields that `complaint` mentions, or None to drop an unused one."""
  idle = [name for name, off in _OFF.items() if sent.get(name) == off]
  idle += [name for name in ("seed", "temperature")[: 1 + any_temperature] if name in sent]
  changes: dict[str, str | None] = {x: None for x in idle if re.search(rf"\b{x}\b", complaint)}
  if "max_tokens" in sent and re.search("max_completion_tokens.{1,3}instead", complaint):
    changes["max_tokens"] = "max_completion_tokens"
  return changes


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
