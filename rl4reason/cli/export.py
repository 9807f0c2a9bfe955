"""Writes a run's model as a Hugging Face folder, with LoRA merged and the tokenizer included.

rl4reason export --workdir=runs/tiny --output=runs/tiny-hf
"""

from typing import Any, Literal

import rl4reason
from rl4reason.cli.flags import CHECKPOINT_HELP
from rl4reason.cli.flags.kinds import Flag, Flags


def flags() -> Flags:
  return {
    "workdir": Flag("The folder of the training run to export.", required=True),
    "output": Flag("The folder to write, which must be new or empty.", required=True),
    "checkpoint": Flag(CHECKPOINT_HELP, default="latest"),
    "adapter": Flag("Writes only the LoRA adapters, as a folder that PEFT loads.", bool, False),
    "dtype": Flag(
      "The precision of the saved weights. auto is the base's own, rounded so that small updates "
      "are kept. float32 gives the master weights.",
      Literal["auto", "float32", "bfloat16", "float16"],
      "auto",
    ),
  }


def run(args: Any) -> None:
  rl4reason.export(
    args.workdir, args.output, dtype=args.dtype, checkpoint=args.checkpoint, adapter=args.adapter
  )
  print(args.output)
