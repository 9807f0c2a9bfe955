"""SmolLM2-135M-Instruct learns to call a calculator for sums of large numbers.

rl4reason train --config=examples/calculator.py

A few steps of SFT show it the form of a call, and GRPO goes on from there.
"""

import random
from typing import Any

import rl4reason

_QUESTIONS = ("What is {}?", "Work out {}.", "Find the sum {}.", "How much is {}?")


def calculator(expression: str) -> int:
  """Adds up whole numbers.

  Args:
    expression: A sum, such as 1 + 2.
  """
  return sum(map(int, expression.split("+")))


def sums(seed: int, count: int, *, with_tool: bool = True) -> list[dict[str, Any]]:
  """Returns chats in which an expert adds two or three numbers of up to six digits."""
  rng, rows = random.Random(seed), []
  for _ in range(count):
    terms = [rng.randrange(10 ** rng.randint(3, 6)) for _ in range(rng.randint(2, 3))]
    expression, total = " + ".join(map(str, terms)), str(sum(terms))
    call = {"name": "calculator", "arguments": {"expression": expression}}
    use = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": total}]
    asked = {"role": "user", "content": rng.choice(_QUESTIONS).format(expression)}
    answered = {"role": "assistant", "content": f"{expression} = {total}"}
    rows.append({"messages": [asked, *use * with_tool, answered], "answer": total})
  return rows


def get_config(*, with_tool: bool = True) -> rl4reason.Config:
  config = rl4reason.Config(steps=16, prompts_per_step=8, samples_per_prompt=4)
  config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
  config.data.train, config.data.eval = sums(0, 512, with_tool=with_tool), sums(1, 64)
  config.prompt.tools = [calculator] if with_tool else []
  config.reward = rl4reason.CorrectAnswer("last-number")
  config.sampling.max_new_tokens, config.evaluation.every = 96, 0
  config.stages = [
    rl4reason.Stage("sft", {"method": "sft", "optimizer.learning_rate": 1e-4}),
    rl4reason.Stage("rl", {"optimizer.learning_rate": 5e-6, "prompts_per_step": 4}, steps=3),
  ]
  return config
