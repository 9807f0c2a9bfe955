"""Serves a model through OpenAI's API, and prints the server's base URL.

  rl4reason serve --model-path=runs/quickstart --port=8000

It has /v1/models, /v1/completions and /v1/chat/completions. Ctrl-C stops it.
"""

import logging
import os
from typing import Any

import rl4reason
from rl4reason.cli.flags import LOADING, MODEL_HELP, SAMPLING
from rl4reason.cli.flags.kinds import Flag, Flags, flags_of
from rl4reason.runtime.errors import UserError, needs_extra
from rl4reason.runtime.settings import Count, Natural

_log = logging.getLogger(__name__)


def flags() -> Flags:
  helps = LOADING | {name: SAMPLING[name] for name in ("checkpoint", "quantise")}
  return {
    "model-path": Flag(MODEL_HELP, required=True),
    "host": Flag("The address to listen on. Any but loopback needs a key.", str, "127.0.0.1"),
    "port": Flag("The port to listen on. 0 takes any free one.", Natural, 8000),
    "api-key-env": Flag("The environment variable that holds the key that requests must have."),
    "max-rows": Flag(
      "The maximum number of responses that one device decodes at once.", Count, 128
    ),
    **flags_of(rl4reason.EvalConfig("", ()), helps),
  }


def run(args: Any) -> None:
  with needs_extra("serve", "Serving"):
    from rl4reason.sampling.endpoint.serving import check_address, serve

  key = os.getenv(args.api_key_env, "").strip() if args.api_key_env else None
  if key == "":
    raise UserError(f"The environment variable {args.api_key_env} holds no key.")
  check_address(args.host, key)
  loading = {
    name: getattr(args, name) for name in ("dtype", "checkpoint", "image_tokens", "quantise")
  }
  model = rl4reason.load_model(args.model_path, **loading).for_inference()

  def announce(url: str) -> None:
    _log.info("Serving %s. The first requests wait while their programs compile.", args.model_path)
    print(url, flush=True)

  serve(model, args.model_path, args.host, args.port, key, args.max_rows, announce)
