"""Runs in TRL's environment: samples and scores one batch of examples/from_trl.py's TRL script.

It prints the token ids, the rewards and the advantages as JSON.
"""

import json
import tempfile
from typing import Any

import datasets
import trl

from examples.trl_task import accuracy_reward, brevity_reward, make_rows

_PROMPTS, _GROUP = 8, 4


def main() -> None:
  with tempfile.TemporaryDirectory() as folder:
    args = trl.GRPOConfig(
      folder, num_generations=_GROUP, per_device_train_batch_size=_PROMPTS * _GROUP,
      max_completion_length=24, reward_weights=[1.0, 0.5], use_cpu=True, report_to="none", seed=0,
    )  # fmt: skip
    dataset, rewards = (
      datasets.Dataset.from_list(make_rows(_PROMPTS)),
      [accuracy_reward, brevity_reward],
    )
    trainer: Any = trl.GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", rewards, args, dataset)
    trainer.model.train()
    batch = trainer._generate_and_score_completions([x for x in dataset for _ in range(_GROUP)])

  def unpadded(name: str) -> list[list[int]]:
    pairs = zip(batch[f"{name}_ids"], batch[f"{name}_mask"], strict=True)
    return [ids[mask.bool()].tolist() for ids, mask in pairs]

  found = {"prompts": unpadded("prompt"), "completions": unpadded("completion")}
  scores = {name: list(values) for name, values in trainer._logs["rewards"].items()}
  print(
    json.dumps(
      found
      | {"version": trl.__version__, "rewards": scores, "advantages": batch["advantages"].tolist()}
    )
  )


if __name__ == "__main__":
  main()
