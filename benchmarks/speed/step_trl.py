"""A workload in TRL, a step a turn. Runs in TRL's own environment."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import datasets
import torch
import transformers
import trl

from benchmarks.speed import tool_task
from benchmarks.speed.expression_task import ExpressionTask
from benchmarks.speed.turns import Turns


class _Task(NamedTuple):
  problems: list[dict[str, Any]]
  trainer: dict[str, Any]  # Arguments of `GRPOTrainer`.
  config: dict[str, Any]  # Arguments of `GRPOConfig`.
  before_step: Callable[[int], None] = lambda step: None


def _fixed_work(turns: Turns, model: Any) -> _Task:
  def alternating(completion_ids: list[list[int]], **_: Any) -> list[float]:
    turns.counts["generated_tokens"] = sum(map(len, completion_ids))
    return [float(index % 2) for index in range(len(completion_ids))]

  stops, limit = turns.workload["stop_ids"], turns.workload["new_tokens"]
  endings = {"eos_token_id": stops} if stops else {"min_new_tokens": limit}
  problems = [{"prompt": x} for x in turns.workload["prompts"]]
  return _Task(problems, {"reward_funcs": alternating}, {"generation_kwargs": endings})


def _tools(turns: Turns, model: Any) -> _Task:
  def with_tools(completions: list[Any], completion_ids: list[Any], **_: Any) -> list[float]:
    turns.counts["completion_tokens"] = sum(map(len, completion_ids))
    turns.counts["tool_calls"] = sum(x["role"] == "tool" for chat in completions for x in chat)
    return tool_task.alternating(completions)

  trainer = {"reward_funcs": with_tools, "environment_factory": tool_task.Account}
  return _Task(tool_task.rows(0, 256), trainer, {})


def _quickstart(turns: Turns, model: Any) -> _Task:
  workload, expressions = turns.workload, ExpressionTask(model, turns.workload)

  def evaluate(step: int) -> None:
    if step and step % workload["evaluate_every"] == 0:
      started = time.time()
      turns.counts["held_out_accuracy"] = expressions.accuracy()
      turns.leave_out(time.time() - started)

  return _Task(workload["rows"], {"reward_funcs": expressions.reward}, workload["trl"], evaluate)


def main() -> None:
  turns = Turns(f"trl {trl.__version__}, torch {torch.__version__}")
  workload = turns.workload
  precision, _, experts = workload["precision"].partition(" ")
  dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
  model = transformers.AutoModelForCausalLM.from_pretrained(
    workload["model"], dtype=dtype, experts_implementation=experts or None
  )
  model.generate = turns.timed("seconds_sample", model.generate)
  make_task = {"tools": _tools, "quickstart": _quickstart}.get(workload["name"], _fixed_work)
  task = make_task(turns, model)

  class Pausing(transformers.TrainerCallback):
    def on_step_begin(self, args: Any, state: Any, *_: Any, **kwargs: Any) -> None:
      task.before_step(state.global_step)
      turns.pause()

  rows = workload["prompts_per_step"] * workload["samples_per_prompt"]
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
    shuffle_dataset=False,
    beta=0.0,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    **{"learning_rate": 1e-6, "max_steps": 1000} | task.config,
  )
  data = datasets.Dataset.from_list(task.problems)
  trainer = trl.GRPOTrainer(
    model=model, args=config, train_dataset=data, callbacks=[Pausing()], **task.trainer
  )
  trainer.train()


if __name__ == "__main__":
  main()
