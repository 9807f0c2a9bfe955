"""The requests that the endpoint takes, with their limits, and how it refuses others."""

import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from rl4reason.sampling.decoding.rows import MAX_ALTERNATIVES

MAX_BODY_BYTES, MAX_CHOICES = 2**24, 256

_TINY = 1e-5
# These do not change what is sampled.
_IGNORED = (
  *("user", "metadata", "store", "service_tier", "safety_identifier", "verbosity"),
  *("prompt_cache_key", "prompt_cache_retention", "reasoning_effort"),
)
# These would, and are taken only at the value that does nothing.
_NEUTRAL = {
  "frequency_penalty": 0,
  "presence_penalty": 0,
  "repetition_penalty": 1,
  "min_p": 0,
  "logit_bias": {},
  "best_of": 1,
  "suffix": "",
  "response_format": {"type": "text"},
}

_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
_Id = Annotated[int, Field(ge=0, lt=2**31)]


class Refusal(Exception):
  """A request that gets an error, in the form of OpenAI's."""

  def __init__(
    self, message: str, status: int = 400, code: str | None = None, param: str | None = None
  ) -> None:
    super().__init__(message)
    self.status, self.code, self.param = status, code, param

  def as_json(self) -> dict[str, Any]:
    kind = "server_error" if self.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Part(pydantic.BaseModel):
  model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)


class Function(_Part):
  name: str
  arguments: Annotated[
    str, pydantic.BeforeValidator(lambda x: json.dumps(x) if isinstance(x, dict) else x)
  ] = "{}"


class CallPart(_Part):
  function: Function


class ImageUrl(_Part):
  url: Annotated[str, Field(pattern=r"^data:image/[\w+.-]+;base64,")]  # Never a file or a download.


class TextPart(_Part):
  type: Literal["text"]
  text: str


class ImagePart(_Part):
  type: Literal["image_url"]
  image_url: ImageUrl


def _listed(value: Any) -> Any:
  return [value] if isinstance(value, str) else value


def _as_parts(content: Any) -> Any:
  return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatMessage(_Part):
  role: Literal["system", "developer", "user", "assistant", "tool"]
  content: Annotated[
    list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None,
    pydantic.BeforeValidator(_as_parts),
  ] = None
  tool_calls: list[CallPart] | None = None


class ToolFunction(_Part):
  name: str
  description: str | None = None
  parameters: dict[str, Any] | None = None


class Tool(_Part):
  type: Literal["function"]
  function: ToolFunction


class StreamOptions(_Part):
  include_usage: bool = False


class Body(_Part):
  """What both kinds of request have. A field that is null has its default."""

  model_config = pydantic.ConfigDict(extra="forbid")

  model: str | None = None
  max_tokens: Annotated[int, Field(ge=1)] | None = None
  # Smaller values would overflow float32, and choose the same token anyway.
  temperature: Annotated[
    float, Field(ge=0, le=100), pydantic.AfterValidator(lambda x: x * (x >= _TINY))
  ] = 1.0
  top_p: Annotated[float, Field(gt=0, le=1), pydantic.AfterValidator(lambda x: max(x, _TINY))] = 1.0
  top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
  n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
  seed: int | None = None
  stop: Annotated[list[_Stop], Field(max_length=16), pydantic.BeforeValidator(_listed)] = []
  ignore_eos: bool = False
  stream: bool = False
  stream_options: StreamOptions = StreamOptions()

  @classmethod
  def read(cls, content: bytes) -> Self:
    """Returns the request in an HTTP body, or raises a `Refusal` that names the field at fault."""
    try:
      given = _OBJECT.validate_json(content)
      for name in given.keys() & _NEUTRAL.keys():
        if given[name] not in (None, _NEUTRAL[name]):
          raise Refusal(f"{name} is not supported.", code="unsupported_parameter", param=name)
      unused = (*_IGNORED, *_NEUTRAL)
      return cls.model_validate(
        {k: x for k, x in given.items() if x is not None and k not in unused}
      )
    except pydantic.ValidationError as error:
      first = error.errors(include_input=False)[0]
      place = ".".join(map(str, first["loc"]))[:200]
      raise Refusal(f"{place or 'The body'}: {first['msg']:.300}", param=place or None) from None

  @property
  def alternatives(self) -> int | None:
    """How many of the likeliest tokens to list at each place, or None for no log-probabilities."""
    raise NotImplementedError


class ChatBody(Body):
  messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=10_000)]
  max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
  logprobs: bool = False
  top_logprobs: _Alternatives = 0
  tools: Annotated[list[Tool], Field(max_length=256)] = []
  tool_choice: Literal["auto", "none", "required"] | CallPart = "auto"
  parallel_tool_calls: bool = True
  chat_template_kwargs: dict[str, bool | int | str] = {}

  @property
  def alternatives(self) -> int | None:
    return self.top_logprobs if self.logprobs else None


def _as_prompts(prompt: Any) -> Any:
  is_one = not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int))
  return [prompt] if is_one else prompt


class CompletionBody(Body):
  prompt: Annotated[
    list[str | list[_Id]], Field(min_length=1), pydantic.BeforeValidator(_as_prompts)
  ]
  max_tokens: Annotated[int, Field(ge=0)] | None = 16
  logprobs: _Alternatives | None = None
  echo: bool = False

  @property
  def alternatives(self) -> int | None:
    return self.logprobs


_OBJECT = pydantic.TypeAdapter(dict[str, Any])  # It refuses JSON that is nested over 200 deep.
