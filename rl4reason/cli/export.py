"""Writes a run's model as a Hugging Face folder, with LoRA merged and the tokenizer included.

rl4reason export --workdir=runs/tiny --output=runs/tiny-hf
"""

from absl import flags

import rl4reason


def define_flags(values: flags.FlagValues) -> None:
  flags.DEFINE_string("workdir", None, "The run's folder.", values, required=True)
  flags.DEFINE_string("output", None, "A new or empty folder.", values, required=True)
  flags.DEFINE_enum("checkpoint", "latest", ["latest", "best"], "Which to export.", values)
  flags.DEFINE_enum(
    "dtype",
    "float32",
    ["float32", "bfloat16"],
    "bfloat16 halves the size, but rounds small updates away.",
    values,
  )


def run(values: flags.FlagValues) -> None:
  rl4reason.export(values.workdir, values.output, dtype=values.dtype, checkpoint=values.checkpoint)
  print(values.output)
