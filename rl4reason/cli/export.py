"""Writes a run's model as a Hugging Face folder, with LoRA merged and the tokenizer included.

rl4reason export --workdir=runs/tiny --output=runs/tiny-hf
"""

from typing import Any

from absl import flags

import rl4reason
from rl4reason.cli.flags import define_checkpoint


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "workdir", None, "The folder of the training run to export.", values, required=True
  )
  flags.DEFINE_string(
    "output", None, "The folder to write, which must be new or empty.", values, required=True
  )
  define_checkpoint(values)
  text = "Writes only the LoRA adapters, as a folder that PEFT loads."
  flags.DEFINE_boolean("adapter", False, text, values)
  flags.DEFINE_enum(
    "dtype",
    "auto",
    ["auto", "float32", "bfloat16", "float16"],
    "The precision of the saved weights. auto is the base's own, rounded so that small updates are "
    "kept. float32 gives the master weights.",
    values,
  )


def run(args: Any) -> None:
  rl4reason.export(
    args.workdir, args.output, dtype=args.dtype, checkpoint=args.checkpoint, adapter=args.adapter
  )
  print(args.output)
