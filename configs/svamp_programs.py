"""SFT, then GRPO, on word problems answered by a Python function (ReFT, arXiv:2401.08967).

Get data/svamp_python_sdp.json and data/svamp_test_set.json from github.com/lqtrung1998/mwp_ReFT,
and save them as svamp_programs/train.json and test.json, or point data.train and data.eval at them.
Training is evaluated on the first 200 test problems alone, so the other 800 stay untouched.
"""

import dataclasses
import re

import rl4reason

_HEADER = re.compile(r'\Adef solution\(\):\s*""".*?"""[ \t]*(?=\n)', re.DOTALL)
_SFT_STEPS = 96  # One epoch.


def function_body(example: rl4reason.Example) -> rl4reason.Example:
  """Drops a trace's first line, which the prompt supplies, and its docstring, the question."""
  return dataclasses.replace(
    example, solution=example.solution and _HEADER.sub("", example.solution)
  )


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=_SFT_STEPS, checkpoint_every=16)
  config.model.path = "HuggingFaceTB/SmolLM2-135M"
  config.data.train, config.data.eval = "svamp_programs/train.json", "svamp_programs/test.json"
  config.data.transform = function_body
  config.prompt.template = "# {question}\ndef solution():"
  config.reward = rl4reason.ProgramAnswer(wrong_number=0.0)
  config.sampling.max_new_tokens, config.sampling.stop = 128, ["\n\n"]
  config.evaluation.problems, config.evaluation.every = 200, 0

  decay = {
    "schedule": "linear",
    "warmup_steps": 4,
    "decay_steps": _SFT_STEPS,
    "learning_rate": 3e-4,
  }
  sft = {"method": "sft", "prompts_per_step": 32} | {f"optimizer.{k}": x for k, x in decay.items()}
  config.stages = [
    rl4reason.Stage("sft", sft),
    rl4reason.Stage("rl", {"optimizer.learning_rate": 1e-5}, steps=40),
  ]
  return config
