"""Turns a data set of episodes into one of questions, on every core, resuming where it stopped."""

import collections
import concurrent.futures
import dataclasses
import io
import logging
import math
import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rl4reason.data.formats.tfds import offline_tfds, prepared_folder
from rl4reason.robo2vlm import droid, lerobot, rlds
from rl4reason.robo2vlm.episode import Calibration, Listed, Signals
from rl4reason.robo2vlm.pictures import contact_sheet
from rl4reason.robo2vlm.questions import FAMILIES
from rl4reason.robo2vlm.shards import Shard, read_questions, read_reports, write_tfds
from rl4reason.runtime import settings
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import PathLike, in_bucket, read_json, replacing, write_json
from rl4reason.runtime.progress import progress_bar
from rl4reason.runtime.settings import Count, Decay, Seed
from rl4reason.workdirs.jsonl import write_rows
from rl4reason.workdirs.kinds import QuestionsWorkdir

_log = logging.getLogger(__name__)
_MOST_SHARDS, _NEIGHBOURS, _SHOWN, _ERRORS_SHOWN = 1024, 4, 2, 10


@dataclasses.dataclass(slots=True)
class Robo2VlmConfig:
  """Which robot episodes to read, and how to ask about them."""

  episodes: str | os.PathLike[str]  # A folder of RLDS, LeRobot or DROID.
  signals: Signals = field(default_factory=Signals)
  calibration: str | os.PathLike[str] | None = None  # A JSON file.
  assume_success: bool = False  # Where the data do not say.
  per_answer: Count = 4  # The most questions with one answer, for a family and an episode.
  test_share: Decay = 0.2  # Of the episodes, unless the data set has splits of its own.
  limit: Count | None = None  # Takes so many episodes, from the start of each of the data's splits.
  seed: Seed = 0
  workers: Count | None = None  # None takes every core.


def run_robo2vlm(config: Robo2VlmConfig, output: PathLike) -> dict[str, Any]:
  """Writes the questions to `output`, or resumes, and returns what results.json holds."""
  settings.check(config)
  if in_bucket((folder := QuestionsWorkdir(output)).path):
    raise UserError("The output must be a local folder.")
  offline_tfds()  # The last step writes a TFDS copy, so a missing package is reported now.
  listed = _limited(_listed(Path(config.episodes).expanduser(), config.signals), config.limit)
  calibrations = read_calibrations(config.calibration, listed)
  splits = {
    name: list(_shards(folder.path / name, episodes, calibrations, config))
    for name, episodes in _split(listed, config).items()
  }
  names = settings.digest([x.name for x in listed])
  described = {"kind": "robo2vlm", **settings.describe(config), "episode_names": names}
  described["calibration"] = config.calibration and settings.digest(
    read_json(Path(config.calibration).expanduser())
  )
  if not folder.exists() and (taken := next(folder.path.glob("*.parquet"), None)):
    raise UserError(f"{folder.path} holds {taken.name} already. Choose another output.")
  with folder.claim(described, ["workers", "episodes"]):
    folder.write_config(described)
    _write([shard for shards in splits.values() for shard in shards], config.workers)
    return _finish(folder, {name: [x.path for x in shards] for name, shards in splits.items()})


def _listed(root: Path, signals: Signals) -> list[Listed]:
  if (root / "meta/info.json").is_file():
    listed = lerobot.list_episodes(root, signals)
  elif (root / "annotation").is_dir():
    listed = droid.list_episodes(root, signals)
  elif len(found := list(filter(None, map(prepared_folder, _near(root))))) == 1:
    listed = rlds.list_episodes(found[0], signals)
  else:
    raise UserError(
      f"{root} is no folder of one data set: RLDS has features.json, LeRobot meta/info.json, "
      "and DROID annotation/."
    )
  if not listed:
    raise UserError(f"{root} holds no episode.")
  return listed


def _limited(listed: list[Listed], limit: int | None) -> list[Listed]:
  """Returns the first `limit` episodes, shared out between the data set's own splits by size."""
  train, test = ([x for x in listed if x.held_out == held_out] for held_out in (False, True))
  if limit is None or limit >= len(listed) or not (train and test):
    return listed[:limit]
  held_out = min(max(1, round(limit * len(test) / len(listed))), limit - 1)
  kept = {x.name for x in train[: limit - held_out] + test[:held_out]}
  return [x for x in listed if x.name in kept]


def _near(root: Path) -> list[Path]:
  return [root] if prepared_folder(root) else sorted(root.glob("*/"))


def read_calibrations(path: PathLike | None, listed: Sequence[Listed]) -> dict[str, Any]:
  """Reads the camera calibrations of each episode, from its own entry or else from "*"."""
  stored = {} if path is None else read_json(Path(path).expanduser())
  try:
    read = {name: {x: _calibration(**y) for x, y in own.items()} for name, own in stored.items()}
  except (TypeError, ValueError, AttributeError):
    form = '{EPISODE or "*": {CAMERA: {"pose": 6 numbers, "intrinsics": 3 x 3}}}'
    raise UserError(f"{path} must hold {form}.") from None
  return {x.name: read.get(x.name, read.get("*", {})) for x in listed}


def _calibration(pose: Any, intrinsics: Any) -> Calibration:
  return Calibration(np.array(pose, float).reshape(6), np.array(intrinsics, float).reshape(3, 3))


def _split(listed: Sequence[Listed], config: Robo2VlmConfig) -> dict[str, list[Listed]]:
  held_out = {x.name for x in listed if x.held_out}
  if not held_out:
    ranked = sorted((x.name for x in listed), key=lambda x: settings.digest([config.seed, x]))
    held_out = set(ranked[: min(math.ceil(config.test_share * len(ranked)), len(ranked) - 1)])
  splits = {"train": False, "test": True}
  return {name: [x for x in listed if (x.name in held_out) == y] for name, y in splits.items()}


def _shards(
  stem: Path, episodes: Sequence[Listed], calibrations: dict[str, Any], config: Robo2VlmConfig
) -> Iterator[Shard]:
  count = min(len(episodes), _MOST_SHARDS)
  for number in range(count):
    first, last = (len(episodes) * x // count for x in (number, number + 1))
    own, near = episodes[first:last], range(first - _NEIGHBOURS, last + _NEIGHBOURS)
    yield Shard(
      stem.with_name(f"{stem.name}-{number:05}-of-{count:05}.parquet"),
      own,
      [episodes[i] for i in sorted({i % len(episodes) for i in near})],
      {x.name: calibrations[x.name] for x in own},
      *(config.seed, config.per_answer, config.assume_success),
    )


def _write(shards: Sequence[Shard], workers: int | None) -> None:
  left = [shard for shard in shards if not shard.is_done()]
  cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
  workers = min(workers or cores or 1, len(left))
  with progress_bar(len(shards) - len(left), len(shards), "file") as advance:
    if workers <= 1:
      for shard in left:
        shard.write()
        advance({})
      return
    context = multiprocessing.get_context("spawn")
    pool = concurrent.futures.ProcessPoolExecutor(workers, context, _end_with_parent)
    try:
      for done in concurrent.futures.as_completed([pool.submit(x.write) for x in left]):
        done.result()
        advance({})
    except concurrent.futures.BrokenExecutor:
      raise UserError(
        "A worker died, perhaps for lack of memory. Finished files are kept: run again with fewer "
        'workers. A script must call this under `if __name__ == "__main__":`.'
      ) from None
    finally:
      pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
  def watch() -> None:
    if parent := multiprocessing.parent_process():
      parent.join()
      os._exit(1)

  threading.Thread(target=watch, daemon=True).start()


def _finish(folder: QuestionsWorkdir, splits: dict[str, list[Path]]) -> dict[str, Any]:
  tally = _Tally()
  write_rows(
    folder.episodes,
    (tally.add(x, path, y) for x in splits for path in splits[x] for y in read_reports(path)),
  )
  results = tally.results()
  write_json(folder.results, results)
  if not tally.filled:
    reasons = results["errors"] or {tag: min(x) for tag, x in results["skipped"].items()}
    cause = "{}: {}".format(*next(iter(reasons.items())))
    raise UserError(f"No episode gave a question ({cause}). See {folder.episodes}.")
  write_tfds(folder.tfds, {split: list(paths) for split, paths in tally.filled.items()})
  shown = [
    next(row for row in read_questions(path) if row["tag"] == tag)
    for tag in FAMILIES
    for path in tally.examples[tag]
  ]
  with replacing(folder.contact_sheet) as scratch:
    rows = [(Image.open(io.BytesIO(row["image"]["bytes"])), row) for row in shown]
    contact_sheet(rows).save(scratch, "PNG")
  return results


class _Tally:
  def __init__(self) -> None:
    self.filled = collections.defaultdict[str, dict[Path, None]](dict)  # By split.
    self.examples = collections.defaultdict[str, list[Path]](list)  # By family.
    self._counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    self._errors: dict[str, str] = {}

  def add(self, split: str, path: Path, report: dict[str, Any]) -> dict[str, Any]:
    self._counts["episodes"][split] += 1
    if error := report.get("error"):
      _log.warning("Left out the episode %s: %s", report["episode"], error)
      self._errors[report["episode"]] = error
    for tag, count in report.get("questions", {}).items():
      self._counts["questions"][split] += count
      self._counts["by_family"][tag] += count
      self.filled[split][path] = None
      self.examples[tag] = list(dict.fromkeys([*self.examples[tag], path]))[:_SHOWN]
    for tag, reason in report.get("skipped", {}).items():
      self._counts[tag][reason] += 1
    return {"split": split, **report}

  def results(self) -> dict[str, Any]:
    return {name: dict(self._counts[name]) for name in ("episodes", "questions", "by_family")} | {
      "skipped": {tag: dict(self._counts[tag]) for tag in FAMILIES if self._counts[tag]},
      "failed_episodes": len(self._errors),
      "errors": dict(list(self._errors.items())[:_ERRORS_SHOWN]),
    }
