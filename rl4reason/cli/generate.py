"""Prints a model's continuation of a prompt.

rl4reason generate --model-path=HuggingFaceTB/SmolLM2-135M-Instruct --prompt="What is 2 + 3?"
"""

import sys
import unicodedata
from typing import Any

from absl import flags

import rl4reason


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "model-path", None, "A hub name, a Hugging Face folder or a workdir.", values, required=True
  )
  flags.DEFINE_string("prompt", None, "The text to answer or continue.", values, required=True)
  flags.DEFINE_string(
    "template", "chat", "chat (the model's own), raw, or text with {question}.", values
  )
  flags.DEFINE_string("system", None, "The system message of a chat.", values)
  flags.DEFINE_integer("max-tokens", 256, "The most tokens to generate.", 1, None, values)
  flags.DEFINE_float("temp", 0.0, "The temperature; 0 is greedy.", 0, None, values)
  flags.DEFINE_integer(
    "top-k", 0, "Draw from this many likeliest tokens; 0 keeps all.", 0, None, values
  )
  flags.DEFINE_float(
    "top-p", 1.0, "Draw from the likeliest tokens that hold this share.", 0, 1, values
  )
  flags.DEFINE_multi_string("stop", [], "End after this text. May be repeated.", values)
  flags.DEFINE_integer("seed", 0, "Seeds the draws.", 0, 2**32 - 1, values)
  flags.DEFINE_enum("dtype", "auto", ["auto", "float32", "bfloat16"], "Of computation.", values)
  flags.DEFINE_enum("checkpoint", "latest", ["latest", "best"], "Of a workdir.", values)


def run(args: Any) -> None:
  model = rl4reason.load_model(args.model_path, dtype=args.dtype, checkpoint=args.checkpoint)
  (text,) = rl4reason.generate(
    model,
    [args.prompt],
    template=args.template,
    system=args.system,
    max_new_tokens=args.max_tokens,
    temperature=args.temp,
    top_k=args.top_k,
    top_p=args.top_p,
    stop=args.stop,
    seed=args.seed,
  )
  print(_printable(text) if sys.stdout.isatty() else text)


def _printable(text: str) -> str:
  """`text` with control characters spelt out, so that a model's output cannot drive a terminal."""
  return "".join(
    ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text
  )
