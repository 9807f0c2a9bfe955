"""A workload in TRL, a step a turn. Runs in TRL's own environment."""

import time
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.speed import tool_task
from benchmarks.speed.expression_task import ExpressionTask
from benchmarks.speed.turns import Turns


def main() -> None:
  turns = Turns(f"trl {trl.__version__}, torch {torch.__version__}")
  workload = turns.workload
  is_quickstart = workload["name"] == "quickstart"

  def alternating(completion_ids: list[list[int]], **_: Any) -> list[float]:
    turns.counts["generated_tokens"] = sum(map(len, completion_ids))
    return [float(index % 2) for index in range(len(completion_ids))]

  class Pausing(transformers.TrainerCallback):
    def on_step_begin(self, args: Any, state: Any, *_: Any, **kwargs: Any) -> None:
      if (
        is_quickstart and state.global_step and state.global_step % workload["evaluate_every"] == 0
      ):
        started = time.time()
        turns.counts["held_out_accuracy"] = expressions.accuracy()
        turns.leave_out(time.time() - started)
      turns.pause()

  rows, stops = workload["prompts_per_step"] * workload["samples_per_prompt"], workload["stop_ids"]
  endings = {"eos_token_id": stops} if stops else {"min_new_tokens": workload["new_tokens"]}
  precision, _, experts = workload["precision"].partition(" ")
  config = trl.GRPOConfig(
    output_dir=str(turns.workdir),
    use_cpu=True,
    bf16=precision == "mixed",
    gradient_checkpointing=False,
    per_device_train_batch_size=workload["batch"],
    gradient_accumulation_steps=rows // workload["batch"],
    num_generations=workload["samples_per_prompt"],
    max_completion_length=workload["new_tokens"],
    temperature=workload["temperature"],
    generation_kwargs=None if stops is None or is_quickstart else endings,
    shuffle_dataset=False,
    beta=0.0,
    learning_rate=workload.get("learning_rate", 1e-6),
    max_steps=workload.get("decay_steps", 1000),  # The rate falls linearly to zero.
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
  )
  dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
  model = transformers.AutoModelForCausalLM.from_pretrained(
    workload["model"], dtype=dtype, experts_implementation=experts or None
  )
  model.generate = turns.timed("seconds_sample", model.generate)

  def with_tools(completions: list[Any], completion_ids: list[Any], **_: Any) -> list[float]:
    turns.counts["completion_tokens"] = sum(map(len, completion_ids))
    turns.counts["tool_calls"] = sum(x["role"] == "tool" for chat in completions for x in chat)
    return tool_task.alternating(completions)

  task: dict[str, Any] = {"reward_funcs": alternating}
  if workload["name"] == "tools":
    task = {"reward_funcs": with_tools, "environment_factory": tool_task.Account}
  problems = [{"prompt": x} for x in workload.get("prompts", ())] or tool_task.rows(0, 256)
  if is_quickstart:
    expressions, problems = ExpressionTask(model, workload), workload["rows"]
    task = {"reward_funcs": expressions.reward}
  task["train_dataset"] = datasets.Dataset.from_list(problems)
  trl.GRPOTrainer(model=model, args=config, callbacks=[Pausing()], **task).train()


if __name__ == "__main__":
  main()
