"""The real SmolVLM: a few steps of VILASR and of Drive-R1, and its RH-AUC on a stand-in."""

import shutil
from pathlib import Path
from typing import Any

from absl import app, flags
from PIL import Image

import rl4reason
from benchmarks.record import RESULTS, record
from rl4reason.runtime.process import configure_process
from rl4reason.workdirs.jsonl import read_rows

_DATA = flags.DEFINE_string("data", "data", "The folder that holds vision/ and driving/.")
_WORKDIR = flags.DEFINE_string("workdir", "runs/smolvlm", "Keeps the runs, so that it can resume.")
_PARTS = flags.DEFINE_list("parts", "training,rh_auc,driving", "Each gets a record of its own.")
_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SHOWN = ("step", "stage", "loss", "grad_norm", "reward", "measure/turns", "logprob_gap", "seconds")


def _steps(name: str, config: Any, workdir: Path) -> None:
  rl4reason.train(config, workdir)
  rows = [{x: row[x] for x in _SHOWN if x in row} for row in read_rows(workdir / "metrics.jsonl")]
  record(name, "make bench-vision-real", {"steps": rows})


def _training(workdir: Path) -> None:
  _steps("smolvlm_training", rl4reason.load_config("vilasr_smolvlm"), workdir)


def _driving(workdir: Path) -> None:
  """The one frame that has an image and a path serves both for training and for evaluation."""
  config: Any = rl4reason.load_config("drive_r1_nuscenes")
  config.model.path, config.model.image_tokens, config.model.remat = _MODEL, 64, False
  data = Path(_DATA.value, "driving")
  config.data.train = config.data.eval = rl4reason.NuScenes(
    data / "nuscenes_planning_sample/info.json"
  )
  config.prompts_per_step, config.micro_batch_tokens = 1, 640
  config.sampling.max_new_tokens, config.sampling.temperature = 140, 1.2
  domain, sft, rl = config.stages
  domain.steps, sft.steps, rl.steps = 3, 10, 2
  pairs = rl4reason.DriveLm(data / "drivelm/QA_dataset_nus/train_sample.json", ["CAM_FRONT"])
  domain.changes["data.train"] = pairs
  for stage in (domain, sft):
    stage.changes |= {"optimizer.learning_rate": 2e-4, "optimizer.warmup_steps": 0}
  _steps("smolvlm_driving", config, workdir)


def _rh_auc(workdir: Path) -> None:
  config = rl4reason.RhAucConfig(_MODEL, Path(_DATA.value) / "vision")
  config.settings, config.image_tokens, config.attention_questions = (0, 8, 16, 32, 64), 64, 12
  results = rl4reason.evaluate_rh_auc(config, workdir)
  shutil.copy(workdir / "rh_auc.png", RESULTS / "smolvlm_rh_auc.png")
  plots = Image.open(workdir / "attention.png")  # Its last panel shows an image that is not ours.
  plots.crop((0, 0, int(0.715 * plots.width), plots.height)).save(RESULTS / "smolvlm_attention.png")
  del results["workdir"]
  record("smolvlm_rh_auc", "make bench-vision-real", results)


def main(_: list[str]) -> None:
  configure_process()
  for part in _PARTS.value:
    {"training": _training, "rh_auc": _rh_auc, "driving": _driving}[part](
      Path(_WORKDIR.value) / part
    )


if __name__ == "__main__":
  app.run(main)
