"""Times each way of using a model, on a small and a large input, in turns with plain transformers.

Both multiply in the processor's fastest dtype, in which transformers then also keeps its weights.
A training method is timed by the step. `eval` and `generate` are timed as whole commands.
"""

import argparse
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

import rl4reason
from benchmarks.record import ROOT, record
from benchmarks.speed.trainers import ENVIRONMENT, Report, speedup, steps
from rl4reason.devices.properties import fastest_dtype

_TEXT, _VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIZES: dict[str, list[dict[str, int]]] = {
  "generate": [{"problems": 1, "new_tokens": 32}, {"problems": 16, "new_tokens": 256}],
  "eval": [
    {"problems": 4, "samples": 1, "new_tokens": 32},
    {"problems": 16, "samples": 4, "new_tokens": 96},
  ],
  "sft": [{"problems": 2}, {"problems": 8}],
  "lora": [{"problems": 2}, {"problems": 8}],
  "ppo": [
    {"problems": 2, "samples": 2, "new_tokens": 16},
    {"problems": 4, "samples": 4, "new_tokens": 48},
  ],
  "es": [
    {"problems": 2, "members": 2, "new_tokens": 8},
    {"problems": 8, "members": 4, "new_tokens": 24},
  ],
  "vision": [{"problems": 1}, {"problems": 3}],
}


def _time_steps(workload: dict[str, Any], folder: Path) -> list[dict[str, list[Report]]]:
  """Returns both sides' reports for each size. Each side runs all the sizes in one process."""
  scripts = {"rl4reason": "method", "transformers": "transformers"}
  found = [{who: list[Report]() for who in scripts} for _ in workload["sizes"]]
  with contextlib.ExitStack() as running:
    trainers = {
      who: running.enter_context(contextlib.closing(steps(script, workload, folder / who)))
      for who, script in scripts.items()
    }
    for reports, _, who in itertools.product(found, range(workload["steps"]), scripts):
      reports[who].append(next(trainers[who]))
  return found


def _time_command(workload: dict[str, Any], size: dict[str, int], folder: Path) -> dict[str, Any]:
  """Returns both sides' reports. Our first launch fills the compilation cache."""
  rows = workload["rows"][: size["problems"]]
  reports = {"rl4reason": list[Report](), "transformers": list[Report]()}
  command = [workload["name"], f"--model-path={_TEXT}", f"--max-tokens={size['new_tokens']}"]
  command.append(f"--dtype={workload['precision']}")
  (problems := folder / "problems.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
  if workload["name"] == "generate":
    command += ["--prompt=" + "\n".join(row["question"] for row in rows)]
  else:
    command += [f"--eval-dataset={problems}", f"--k={size['samples']}"]

  def launch(module: str, *flags: str, **settings: str) -> Report:
    started, words = time.perf_counter(), [sys.executable, "-m", module, *command, *flags]
    subprocess.run(words, cwd=ROOT, env=os.environ | settings, check=True, stdout=sys.stderr)
    return {"seconds": time.perf_counter() - started}

  for number in range(workload["steps"]):
    flags = [f"--workdir={tempfile.mkdtemp(dir=folder)}"] * (workload["name"] == "eval")
    cache = str(folder / "compiled")
    reports["rl4reason"].append(launch("rl4reason", *flags, JAX_COMPILATION_CACHE_DIR=cache))
    peer = launch("benchmarks.speed.transformers_command", **ENVIRONMENT) if number else {}
    reports["transformers"].append(peer)
  return reports


def _figures(size: dict[str, int], reports: dict[str, list[Report]]) -> dict[str, Any]:
  return {
    "size": size,
    "speedup": speedup(reports["rl4reason"], [reports["transformers"]]),
    "our_first_seconds": round(reports["rl4reason"][0]["seconds"], 1),
    **{who: [round(x["seconds"], 2) for x in own[1:]] for who, own in reports.items()},
  }


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("parts", nargs="*", default=list(_SIZES))
  parser.add_argument("--gsm8k", type=Path, required=True)
  parser.add_argument("--rounds", type=int, default=2)
  args = parser.parse_args()
  examples = rl4reason.load_examples(rl4reason.Dataset(args.gsm8k, limit=16))
  rows = [{"question": x.question, "answer": x.answer, "solution": x.solution} for x in examples]
  for name in args.parts:
    workload = {"name": name, "rows": rows, "sizes": _SIZES[name], "steps": 1 + args.rounds}
    workload |= {"model": _VISION if name == "vision" else _TEXT, "release_memory": False}
    workload["precision"] = fastest_dtype(jax.devices()[0])
    with tempfile.TemporaryDirectory() as folder:
      if name in ("eval", "generate"):
        found = [_time_command(workload, size, Path(folder)) for size in _SIZES[name]]
      else:
        found = _time_steps(workload, Path(folder))
    figures = {"dtype": workload["precision"], "sizes": list(map(_figures, _SIZES[name], found))}
    record(f"interface_{name}", "make bench-interfaces", figures)


if __name__ == "__main__":
  main()
