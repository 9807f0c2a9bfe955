"""The workloads that rl4reason and its peers are timed on."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

import transformers

import rl4reason
from rl4reason.data import dataset

_SHOTS = 4
_NEXT_SHOT = "Question"  # One token. A base model ends an answer by starting another question.


def config_of(name: str, gsm8k: str | None) -> rl4reason.Config:
  """Workload "w", or "g": GSM8K's training questions after four worked ones, with natural stops."""
  config = rl4reason.load_config("grpo_workload_w")
  if name == "g":
    with Path(str(gsm8k)).open(encoding="utf-8") as file:
      rows = [json.loads(line) for line in itertools.islice(file, _SHOTS + 64)]
    shots = (f"{_NEXT_SHOT}: {r['question']}\nAnswer: {r['answer']}\n\n" for r in rows[:_SHOTS])
    preamble = re.sub(r"<<.*?>>", "", "".join(shots))
    config.data.train = [
      rl4reason.Example(
        f"{preamble}{_NEXT_SHOT}: {row['question']}\nAnswer:", row["answer"].split("#### ")[-1]
      )
      for row in rows[_SHOTS:]
    ]
    config.sampling.max_new_tokens, config.sampling.stop = 256, [_NEXT_SHOT]
    config.sampling.ignore_stop_tokens, config.micro_batch_tokens = False, 6144
  return config


def for_peers(name: str, gsm8k: str | None, steps: int) -> dict[str, Any]:
  """A workload as JSON, with the prompts in the order in which rl4reason draws them."""
  config: Any = config_of(name, gsm8k)
  examples = rl4reason.load_examples(config.data.train)
  drawn = dataset.draw(len(examples), config.seed, 0, steps * config.prompts_per_step)
  tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
  prompts = [examples[i].question for i in drawn]
  stops = [tokenizer.eos_token_id, *tokenizer.encode(_NEXT_SHOT)]
  return {
    "name": name,
    "gsm8k": gsm8k,
    "model": config.model.path,
    "prompts_per_step": config.prompts_per_step,
    "samples_per_prompt": config.samples_per_prompt,
    "new_tokens": config.sampling.max_new_tokens,
    "temperature": config.sampling.temperature,
    "stop_ids": [] if config.sampling.ignore_stop_tokens else stops,
    "prompt_tokens": [len(tokenizer.encode(prompt)) for prompt in prompts],
    "prompts": prompts,
    "tunix_remat": "DECODER" if name == "g" else "NONE",
    "release_memory": name == "g",  # Or the waiting trainers would leave the busy one too little.
  }
