"""SFT steps of SmolVLM on the same images, a step a turn. It also runs in an earlier commit."""

from rl4reason.runtime.process import configure_process

configure_process()  # As the command line does.

from typing import Any

import jax
import numpy as np
from PIL import Image

import rl4reason
from benchmarks.speed.turns import Turns
from rl4reason.workdirs import jsonl


def main() -> None:
  turns, rng = Turns(f"jax {jax.__version__}"), np.random.default_rng(0)
  pixels = rng.integers(256, size=(turns.workload["images"], 64, 64, 3), dtype=np.uint8)
  config: Any = rl4reason.load_config("robo2vlm_smolvlm")
  config.data.train = [
    rl4reason.Example("Which arm holds it?", "A", "Answer: A", images=[Image.fromarray(x)])
    for x in pixels
  ]
  config.data.eval, config.prompts_per_step, config.checkpoint_every = None, len(pixels), 1000
  config.model.dtype = turns.workload["dtype"]
  write = jsonl.Log.write

  def write_and_pause(log: Any, *rows: Any) -> None:
    """Every release writes a row with a gradient's norm as a step ends."""
    write(log, *rows)
    for row in rows:
      if "grad_norm" in row:
        turns.counts.update(grad_norm=row["grad_norm"], loss=row["loss"])
        turns.pause()

  jsonl.Log.write = write_and_pause  # type: ignore[assignment]
  turns.pause()
  rl4reason.train(config, turns.workdir)


if __name__ == "__main__":
  main()
