"""Prints a model's continuation of a prompt.

rl4reason generate --model-path=HuggingFaceTB/SmolLM2-135M-Instruct --prompt="What is 2 + 3?"
"""

import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import rl4reason
from rl4reason.cli.flags import LOADING, MODEL_HELP, SAMPLING
from rl4reason.cli.flags.kinds import Flag, Flags, flags_of


def flags() -> Flags:
  defaults = rl4reason.EvalConfig("", (), sampling=rl4reason.SamplingConfig(temperature=0.0))
  return {
    "model-path": Flag(MODEL_HELP, required=True),
    "prompt": Flag("The text to answer or continue.", required=True),
    "image": Flag("An image file to show the model with the prompt.", Sequence[str]),
    **flags_of(defaults, SAMPLING | LOADING),
  }


def run(args: Any) -> None:
  # Checks the images first, since loading the model is slow.
  images = rl4reason.Example(args.prompt, "", images=args.image).images
  model = rl4reason.load_model(
    args.model_path,
    dtype=args.dtype,
    checkpoint=args.checkpoint,
    image_tokens=args.image_tokens,
    quantise=args.quantise,
  ).for_inference()
  (text,) = rl4reason.generate(
    model,
    [args.prompt],
    images=[images],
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
  """Escapes control characters, so that a model's output cannot send commands to a terminal."""
  return "".join(
    ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text
  )
