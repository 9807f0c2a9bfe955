"""Robo2VLM on Meta-World: speed, memory, its answers' truth, and what the text gives away."""

import collections
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.experiments.robo2vlm import text_alone
from benchmarks.experiments.robo2vlm_truth import agreement
from benchmarks.record import record
from rl4reason.robo2vlm import lerobot
from rl4reason.robo2vlm.episode import Signals
from rl4reason.robo2vlm.run import Robo2VlmConfig, read_calibrations
from rl4reason.runtime.files import read_json, remove

_ROOT = Path("runs/robo2vlm_metaworld")
_EPISODES = _ROOT / "episodes"
_CALIBRATION = _EPISODES / "calibration.json"
_OPEN, _CLOSED = 1.0, 0.26
_GRIPPER = Signals(gripper_open=_OPEN, gripper_closed=_CLOSED)


def _generate(episodes: int) -> dict[str, Any]:
  """Runs the command with one worker, and returns its count of questions, time and memory."""
  remove(output := _ROOT / f"questions-{episodes}")
  flags = [f"--episodes={_EPISODES}", f"--calibration={_CALIBRATION}", f"--output={output}"]
  flags += [f"--gripper-open={_OPEN}", f"--gripper-closed={_CLOSED}"]
  flags += [f"--limit={episodes}", "--workers=1"]
  child = subprocess.Popen([sys.executable, "-m", "rl4reason", "robo2vlm", *flags])
  usage = os.wait4(child.pid, 0)[2]
  return {
    "episodes": episodes,
    "questions": sum(read_json(output / "results.json")["questions"].values()),
    "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
    "peak_mib": usage.ru_maxrss // 1024,
  }


def _agreements() -> dict[str, list[bool]]:
  listed = lerobot.list_episodes(_EPISODES, _GRIPPER)
  found = collections.defaultdict[str, list[bool]](list)
  calibrations, per_answer = read_calibrations(_CALIBRATION, listed), Robo2VlmConfig("").per_answer
  for name, _, load in listed:
    episode = load().calibrated(calibrations[name])
    state = _EPISODES / f"simulator/{name}.npz"
    for tag, own in agreement(name, episode, state, ["Another task"], per_answer).items():
      found[tag] += own
  return found


def main() -> None:
  if not (_EPISODES / "meta/info.json").exists():
    remove(_EPISODES)
    subprocess.run(
      [sys.executable, "-m", "examples.robots.record_metaworld", _EPISODES], check=True
    )
  count = len(lerobot.list_episodes(_EPISODES, _GRIPPER))
  sizes = [_generate(count // 10), _generate(count)]
  families = text_alone([_ROOT / f"questions-{count}"])
  for tag, own in _agreements().items():
    families[tag] |= {"checked": len(own), "agree": sum(own)}
  record("robo2vlm_metaworld", "make bench-metaworld", {"sizes": sizes, "families": families})


if __name__ == "__main__":
  main()
