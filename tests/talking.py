"""A tiny model that can call tools, since each whole call is one of its tokens."""

import json

import jax

from rl4reason.models.scratch import ScratchConfig, scratch_model
from tests import tiny


def call(name, **arguments):
  return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CALLS = [call("add", amount=1), call("add", amount=2)]
ALPHABET = "0123"


def model():
  scratch = ScratchConfig(width=32, heads=4, alphabet=ALPHABET, phrases=CALLS, context=30_000)
  small = scratch_model(scratch, tiny.mesh(), jax.random.key(0))
  params = small.variables["params"]
  return small.with_variables(params=params | {k: params[k] * 4 for k in ("head", "embedding")})


def config(**changes):
  """A run of such a model, on problems whose `target` is a small number."""
  sizes = {"prompts_per_step": 4, "samples_per_prompt": 4, "sampling__max_new_tokens": 24}
  result = tiny.config(**sizes | {"steps": 2, "prompt__template": "chat"} | changes)
  result.model.scratch.alphabet, result.model.scratch.phrases = ALPHABET, CALLS
  rows = [
    {"question": "0" * n, "answer": str(1 + n % 3), "target": 1 + n % 3} for n in range(1, 13)
  ]
  result.data.train, result.data.eval = rows[:8], rows[8:]
  return result
