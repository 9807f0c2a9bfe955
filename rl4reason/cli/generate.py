"""Prints a model's continuation of a prompt.

rl4reason generate --model-path=HuggingFaceTB/SmolLM2-135M-Instruct --prompt="What is 2 + 3?"
"""

import sys
import unicodedata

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


def run(values: flags.FlagValues) -> None:
  model = rl4reason.load_model(
    values["model-path"].value, dtype=values.dtype, checkpoint=values.checkpoint
  )
  (text,) = rl4reason.generate(
    model,
    [values.prompt],
    template=values.template,
    system=values.system,
    max_new_tokens=values["max-tokens"].value,
    temperature=values.temp,
    top_k=values["top-k"].value,
    top_p=values["top-p"].value,
    stop=values.stop,
    seed=values.seed,
  )
  print(_printable(text) if sys.stdout.isatty() else text)


def _printable(text: str) -> str:
  """`text` with control characters spelt out, so that a model's output cannot drive a terminal."""
  return "".join(
    ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text
  )
