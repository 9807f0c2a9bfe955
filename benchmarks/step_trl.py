"""Workload W in TRL, a step a turn. Runs in TRL's own environment."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.turns import Turns


def main(workdir: Path) -> None:
  turns = Turns(version=f"trl {trl.__version__}, torch {torch.__version__}")
  workload = json.loads((workdir.parent / "workload.json").read_text())
  counts: dict[str, int] = {}

  def alternating(completion_ids: list[list[int]], **_: Any) -> list[float]:
    counts["trained_tokens"] = sum(map(len, completion_ids))
    return [float(index % 2) for index in range(len(completion_ids))]

  class Pausing(transformers.TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
      turns.pause(**counts)

  rows = workload["prompts_per_step"] * workload["samples_per_prompt"]
  config = trl.GRPOConfig(
    output_dir=str(workdir),
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=rows // 8,
    num_generations=workload["samples_per_prompt"],
    max_completion_length=workload["new_tokens"],
    generation_kwargs={"min_new_tokens": workload["new_tokens"]},
    beta=0.0,
    learning_rate=1e-6,
    max_steps=1000,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
  )
  trl.GRPOTrainer(
    model=transformers.AutoModelForCausalLM.from_pretrained(workload["model"], dtype=torch.float32),
    reward_funcs=alternating,
    args=config,
    train_dataset=datasets.Dataset.from_dict({"prompt": workload["prompts"]}),
    callbacks=[Pausing()],
  ).train()


if __name__ == "__main__":
  main(Path(sys.argv[1]))
