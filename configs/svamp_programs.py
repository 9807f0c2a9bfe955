"""SFT, then GRPO, on word problems answered by a Python function (ReFT, arXiv:2401.08967).

Get data/svamp_python_sdp.json and data/svamp_test_set.json from github.com/lqtrung1998/mwp_ReFT,
and save them as svamp_programs/train.json and test.json, or point data.train and data.eval at them.
Training is evaluated on the first 200 test problems alone, so the other 800 stay untouched.
"""

import dataclasses
import re
import string

import rl4reason

_HEADER = re.compile(r'\Adef solution\(\):\s*""".*?"""[ \t]*(?=\n)', re.DOTALL)
_POINT_ZERO = re.compile(r"(?<=\d)\.0\b")
_RETURNED_VARIABLE = re.compile(r"\b(\w+) = (.+)\n\s+return \1\s*\Z")
_SFT_STEPS, _RL_STEPS = 288, 128  # The first is three epochs.


def in_test_style(question: str) -> str:
  """Writes a question as the test file does: lower case, no commas, a space before . and ?"""
  question = _POINT_ZERO.sub("", question.lower().replace(",", ""))
  question = re.sub(r"([?!]|\.(?!\d)|'s\b)", r" \1", question).replace("$", "$ ")
  return " ".join(question.split())


def short_body(program: str) -> str:
  """Returns a function's body without its docstring, and with one letter for each variable."""
  body = _POINT_ZERO.sub("", _HEADER.sub("", program))
  while _RETURNED_VARIABLE.search(body):
    body = _RETURNED_VARIABLE.sub(r"return \2", body)
  variables = dict.fromkeys(re.findall(r"^\s*(\w+) =", body, re.MULTILINE))
  letters = dict(zip(variables, string.ascii_lowercase, strict=False))
  return re.sub(r"\w+", lambda word: letters.get(word[0], word[0]), body)


def shortened(example: rl4reason.Example) -> rl4reason.Example:
  """Rewrites a training example. Its program computes the same with a third of the tokens."""
  solution = example.solution and short_body(example.solution)
  return dataclasses.replace(example, question=in_test_style(example.question), solution=solution)


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=_SFT_STEPS, checkpoint_every=48)
  config.model.path = "HuggingFaceTB/SmolLM2-135M"
  config.data.train, config.data.eval = "svamp_programs/train.json", "svamp_programs/test.json"
  config.data.transform = shortened
  config.prompt.template = "# {question}\ndef solution():"
  config.reward = rl4reason.ProgramAnswer(wrong_number=0.0)
  config.sampling.max_new_tokens, config.sampling.stop = 64, ["\n\n"]
  config.evaluation.problems, config.evaluation.every = 200, 96

  def decay(rate: float, steps: int) -> dict[str, object]:
    schedule = {
      "learning_rate": rate,
      "schedule": "linear",
      "warmup_steps": 8,
      "decay_steps": steps,
    }
    return {f"optimizer.{key}": value for key, value in schedule.items()}

  sft = {"method": "sft", "prompts_per_step": 32, "optimizer.b2": 0.98} | decay(5e-4, _SFT_STEPS)
  # After SFT nine samples in ten are right. A higher temperature gives more groups a wrong one.
  rl = {"prompts_per_step": 16, "sampling.temperature": 1.2} | decay(2e-5, _RL_STEPS)
  config.stages = [rl4reason.Stage("sft", sft), rl4reason.Stage("rl", rl, steps=_RL_STEPS)]
  return config
