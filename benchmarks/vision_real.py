"""The real SmolVLM: SFT on drawn mazes, then RL of several turns; and its RH-AUC on a stand-in."""

import shutil
from pathlib import Path

from absl import app, flags

import rl4reason
from benchmarks.record import RESULTS, record
from rl4reason.runtime.metrics import read_rows
from rl4reason.runtime.process import configure_process

_DATA = flags.DEFINE_string("data", "data", "The folder that holds vision/.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/smolvlm", "Keeps the runs, so that it can resume.")
_PARTS = flags.DEFINE_list("parts", "training,rh_auc", "Each gets a record of its own.")
_SHOWN = ("step", "stage", "loss", "grad_norm", "reward", "measure/turns", "logprob_gap", "seconds")


def _training(workdir: Path) -> None:
  rl4reason.train(rl4reason.load_config("vilasr_smolvlm"), workdir)
  rows = [{x: row[x] for x in _SHOWN if x in row} for row in read_rows(workdir / "metrics.jsonl")]
  record("smolvlm_training", "make bench-vision-real", {"steps": rows})


def _rh_auc(workdir: Path) -> None:
  config = rl4reason.RhAucConfig(
    "HuggingFaceTB/SmolVLM-256M-Instruct", Path(_DATA.value) / "vision"
  )
  config.settings, config.image_tokens, config.attention_questions = (0, 8, 16, 32, 64), 64, 12
  results = rl4reason.evaluate_rh_auc(config, workdir)
  shutil.copy(workdir / "rh_auc.png", RESULTS / "smolvlm_rh_auc.png")
  shutil.copy(workdir / "attention.png", RESULTS / "smolvlm_attention.png")
  del results["workdir"]
  record("smolvlm_rh_auc", "make bench-vision-real", results)


def main(_: list[str]) -> None:
  configure_process()
  for part in _PARTS.value:
    {"training": _training, "rh_auc": _rh_auc}[part](Path(_WORKDIR.value) / part)


if __name__ == "__main__":
  app.run(main)
