"""Times a GRPO step on one tool-using TRL environment, against TRL at its fastest.

TRL needs a template that knows tools, so both get SmolLM2-135M-Instruct with TRL's copy of
Qwen2.5's, after a few steps of SFT that make it call the tool.
"""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import rl4reason
from benchmarks.record import ROOT, record
from benchmarks.speed import tool_task
from benchmarks.speed.peer_settings import PeerSearch
from benchmarks.speed.trainers import figures_of, speedup, steps, take_turns
from rl4reason.runtime.process import configure_process

_MODEL, _ROUNDS = ROOT / "runs/tool-step/model", 2
_WORKLOAD = {"name": "tools", "model": str(_MODEL), "release_memory": False}
_SIZES = {"prompts_per_step": 2, "samples_per_prompt": 8, "new_tokens": 192, "temperature": 1.0}


def _trace(row: dict[str, Any]) -> dict[str, Any]:
  chat, balance = list(row["prompt"]), 0
  for amount in row["amounts"]:
    call, balance = {"name": "deposit", "arguments": {"amount": amount}}, balance + amount
    chat += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(balance)}]
  last = {"role": "assistant", "content": f"Your balance is {balance}."}
  return {"messages": [*chat, last], "amounts": row["amounts"]}


def _prepare_model() -> None:
  model = rl4reason.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
  (template,) = ROOT.glob(".venv/peers/trl/lib/*/site-packages/trl/chat_templates/qwen2_5.jinja")
  model.tokenizer.hf.chat_template = template.read_text()
  rl4reason.export(dataclasses.replace(model, source=None), base := _MODEL.with_name("base"))
  config = rl4reason.Config(steps=12, prompts_per_step=4, method="sft")
  config.model.path, config.optimizer.learning_rate = str(base), 1e-4
  config.environment = rl4reason.trl_environment(tool_task.Account)
  config.data.train = list(map(_trace, tool_task.rows(1, 64)))
  rl4reason.train(config, trained := _MODEL.with_name("sft"))
  rl4reason.export(rl4reason.load_model(trained), _MODEL)


def main() -> None:
  configure_process()
  if not _MODEL.exists():
    _prepare_model()
  workload = _WORKLOAD | _SIZES
  with tempfile.TemporaryDirectory() as name:
    fastest = PeerSearch(workload, folder := Path(name)).fastest("trl")
    trainers = {
      "rl4reason": steps("tools", workload, folder / "ours"),
      "trl": steps("trl", workload | fastest, folder / "trl"),
    }
    reports = take_turns(trainers, _ROUNDS)
  summary = {"workload": _SIZES, "step_speedup": speedup(reports["rl4reason"], [reports["trl"]])}
  figures = {
    "rl4reason": figures_of(reports["rl4reason"]),
    "trl": fastest | figures_of(reports["trl"]),
  }
  record("tool_step", "make bench-tool-step", summary | figures)


if __name__ == "__main__":
  main()
