"""Checks Granite and the quantised bases on real weights. Each part gets a record."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import rl4reason
from benchmarks.record import record
from rl4reason.devices.mesh import bytes_per_device
from rl4reason.models.decoder import Decoder, head_of
from rl4reason.runtime import settings
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_rows

_PARTS = flags.DEFINE_list("parts", "granite,quantised_kl,quantised_lora", "The parts.")

_GRANITE, _LARGE = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list."]
_QUESTIONS += ["A train covers 150 km in 2.5 hours. What is its speed?", "Name three rivers."]
_NEW_TOKENS, _STEPS = 48, 16


def _quick_start(changes: dict[str, Any]) -> dict[str, Any]:
  """Trains plain GRPO on the quick start's task, and returns the accuracy before and after."""
  config = rl4reason.load_config("grpo_quickstart")
  config.objective = rl4reason.Objective()
  config.optimizer.b1, config.optimizer.decay_steps = 0.9, 96
  settings.override(config, changes := changes | {"steps": _STEPS})
  config.evaluation.every, config.checkpoint_every = _STEPS, _STEPS
  config.evaluation.lenient_baseline = False
  with tempfile.TemporaryDirectory() as folder:
    results = rl4reason.train(config, folder)
    rows = read_rows(Path(folder, "evaluations.jsonl"))
  accuracy = {"before": rows[0]["accuracy"], "after": rows[-1]["accuracy"]}
  return {"status": "trained", "changes": changes, "problems": results["eval_problems"], **accuracy}


def granite() -> dict[str, Any]:
  import transformers

  model = rl4reason.load_model(_GRANITE, dtype="float32")
  ours = rl4reason.generate(model, _QUESTIONS, max_new_tokens=_NEW_TOKENS)
  chat = transformers.pipeline("text-generation", _GRANITE, device="cpu", dtype="float32")
  options: dict[str, Any] = {"max_new_tokens": _NEW_TOKENS, "do_sample": False}
  replies: list[Any] = [chat([{"role": "user", "content": x}], **options) for x in _QUESTIONS]
  same = [x == y[0]["generated_text"][-1]["content"] for x, y in zip(ours, replies, strict=True)]
  del model, chat
  greedy = {"prompts": len(same), "same_text": sum(same), "new_tokens": _NEW_TOKENS}
  print(greedy, flush=True)
  return greedy | _quick_start({"model.path": _GRANITE, "optimizer.learning_rate": 3e-6})


@jax.jit(static_argnums=0)
def _log_probs(decoder: Decoder, variables: Any, tokens: jax.Array) -> jax.Array:
  rows = tokens[:, None]
  outputs: Any = decoder.apply(variables, rows, rows >= 0, method=Decoder.text)
  hidden, head = outputs[0][:, 0], head_of(decoder, variables)
  return jax.nn.log_softmax(hidden.astype(jnp.float32) @ head.T.astype(jnp.float32))


def quantised_kl() -> dict[str, Any]:
  """Returns each format's bytes, and its KL from the full model on that model's own samples."""
  full = rl4reason.load_model(_LARGE, dtype="bfloat16")
  examples, key = [rl4reason.Example(x) for x in _QUESTIONS], jax.random.key(0)
  groups = rl4reason.rollout(full, examples, n=2, key=key, sampling=rl4reason.SamplingConfig(64))
  rows = [row for group in groups for row in group.with_prompts()]
  tokens, sampled = np.zeros((2, len(rows), max(len(row.tokens) for row in rows)), np.int32)
  for index, row in enumerate(rows):
    tokens[index, : len(row.tokens)], sampled[index, : len(row.tokens)] = row.tokens, row.sampled

  def distributions(model: Any) -> np.ndarray:
    return np.asarray(_log_probs(model.decoder, model.variables, tokens))[:, :-1][
      sampled[:, 1:] > 0
    ]

  expected, size = distributions(full), bytes_per_device(full.variables)
  figures: dict[str, Any] = {"model": _LARGE, "bfloat16_bytes": size, "tokens": len(expected)}
  del full
  for to in ("int8", "nf4"):
    small = rl4reason.load_model(_LARGE, dtype="bfloat16", quantise=to).for_inference()
    kl = (np.exp(expected) * (expected - distributions(small))).sum(-1).mean()
    figures[to] = {"share_of_bytes": bytes_per_device(small.variables) / size, "kl": float(kl)}
  return figures


def quantised_lora() -> dict[str, Any]:
  changes = {"model.quantise": "nf4", "model.lora_rank": 16, "optimizer.learning_rate": 5e-4}
  return _quick_start(changes)


def main(_: list[str]) -> None:
  for part in _PARTS.value:
    record(part, "make bench-real-families", globals()[part]())


if __name__ == "__main__":
  configure_process()
  app.run(main)
