"""How much of a run's change in log-probabilities its default export keeps in transformers."""

import gc
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers

import rl4reason
from benchmarks.record import record

_BASE, _STEPS, _RATE = "HuggingFaceTB/SmolLM2-135M", 8, 1e-6
_PROBLEMS, _SAMPLES = 64, 4


def _train(dtype: Any, folder: Path) -> None:
  config = rl4reason.load_config("grpo_quickstart")
  config.steps, config.prompts_per_step, config.data.eval = _STEPS, 4, None
  config.model.path, config.model.dtype = _BASE, dtype
  config.optimizer.learning_rate, config.optimizer.schedule = _RATE, "constant"
  config.evaluation.lenient_baseline = False
  rl4reason.train(config, folder / "run")
  rl4reason.export(folder / "run", folder / "default")
  rl4reason.export(folder / "run", folder / "master", dtype="float32")


def _logprobs(path: Any, dtype: str, groups: list[rl4reason.Group]) -> np.ndarray:
  """Returns those of every sampled token, from transformers computing in `dtype`."""
  model, found = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype), []
  for group in groups:
    prompt, width = group.prompt.tolist(), max(len(x.tokens) for x in group.rollouts)
    ids = torch.tensor(
      [(prompt + x.tokens.tolist() + [0] * width)[: len(prompt) + width] for x in group.rollouts]
    )
    with torch.no_grad():
      logits = model(ids, logits_to_keep=width + 1).logits[:, :-1].float()
    rows = logits.log_softmax(-1).gather(-1, ids[:, len(prompt) :, None])[..., 0].numpy()
    found += [row[: len(x.tokens)] for row, x in zip(rows, group.rollouts, strict=True)]
  return np.concatenate(found)


def _kept(change: np.ndarray, trained: np.ndarray) -> dict[str, float]:
  """Returns the slope of `change` against the master weights' own, with its standard error."""
  slope = float(change @ trained / (trained @ trained))
  error = float(np.std(change - slope * trained) / np.linalg.norm(trained))
  return {"slope": round(slope, 3), "error": round(error, 3)}


def main() -> None:
  groups = rl4reason.rollout(
    rl4reason.load_model(_BASE),
    rl4reason.load_examples("expressions:test")[:_PROBLEMS],
    n=_SAMPLES,
    key=jax.random.key(0),
    prompt=rl4reason.PromptConfig("# {question}\nanswer ="),
    sampling=rl4reason.SamplingConfig(10, stop=["\n", "="]),
  )
  before = {x: _logprobs(_BASE, x, groups) for x in ("float32", "bfloat16", "float16")}
  figures: dict[str, Any] = {"tokens": len(before["float32"]), "seed": 0, "trained_in": {}}
  for dtype in ("bfloat16", "float32"):
    with tempfile.TemporaryDirectory() as scratch:
      _train(dtype, folder := Path(scratch))
      gc.collect()
      trained = _logprobs(folder / "master", "float32", groups) - before["float32"]
      pairs = [("default", "bfloat16"), ("default", "float16"), ("master", "bfloat16")]
      figures["trained_in"][dtype] = {
        f"{name}_in_{loaded}": _kept(
          _logprobs(folder / name, loaded, groups) - before[loaded], trained
        )
        for name, loaded in pairs
      }
    record("export_survival", "make bench-export", figures)


if __name__ == "__main__":
  main()
