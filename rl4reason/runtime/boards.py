"""Dashboards that mirror a run's metrics: TensorBoard, and Weights & Biases."""

import dataclasses
import importlib.util
import math
import os
import socket
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from rl4reason.runtime import tfrecord
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import copy, in_bucket, make_folder, read_json, remove, writing
from rl4reason.runtime.metrics import Row
from rl4reason.runtime.settings import digest
from rl4reason.runtime.workdir import Workdir


@dataclasses.dataclass(slots=True, kw_only=True)
class BoardConfig:
  tensorboard: bool = True
  wandb: str | None = None  # A project of Weights & Biases.

  def check(self) -> None:
    if self.wandb and not importlib.util.find_spec("wandb"):
      raise UserError("logging.wandb needs its package. Run: pip install 'rl4reason[wandb]'")


class Dashboard(Protocol):
  def write(self, row: Row) -> None: ...

  def publish(self) -> None:
    """Called at each checkpoint."""

  def close(self) -> None: ...


def open_boards(config: BoardConfig, workdir: Workdir, earlier: Iterable[Row]) -> list[Dashboard]:
  boards: list[Dashboard] = [_Wandb(config.wandb, workdir)] if config.wandb else []
  return boards + ([_TensorBoard(workdir.tensorboard, earlier)] if config.tensorboard else [])


class _TensorBoard:
  """It starts afresh from `earlier` rows, so no step is doubled.

  tensorboardX's own writer has a thread, which a full disk kills; its queue then blocks for ever.
  """

  def __init__(self, folder: Path, earlier: Iterable[Row]) -> None:
    for events in list(folder.glob("events.out.tfevents.*")):
      remove(events)
    self._folder = folder
    self._local = Path(tempfile.mkdtemp()) if in_bucket(folder) else folder
    make_folder(self._local)
    self._path = self._local / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
    self._append([{"file_version": "brain.Event:2"}, *map(_event, earlier)])

  def write(self, row: Row) -> None:
    self._append([_event(row)])

  def publish(self) -> None:
    if in_bucket(self._folder):
      copy(self._local, self._folder)

  def close(self) -> None:
    if in_bucket(self._folder):
      self.publish()
      remove(self._local)

  def _append(self, events: Iterable[Row]) -> None:
    from tensorboardX.proto.event_pb2 import Event

    with writing(self._path), self._path.open("ab") as file:
      for fields in events:
        file.write(tfrecord.framed(Event(wall_time=time.time(), **fields).SerializeToString()))


class _Wandb:
  """One run for each workdir. W&B cannot forget, so steps that are taken again show twice."""

  def __init__(self, project: str, workdir: Workdir) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
      self._run = wandb.init(
        project=project,
        name=workdir.path.name,
        id=digest(os.fspath(workdir.path)),
        resume="allow",
        config=read_json(workdir.config),
        dir=tempfile.gettempdir() if in_bucket(workdir.path) else workdir.path,
      )
    except wandb.Error as error:
      raise UserError(
        f"Cannot log to Weights & Biases ({error}). Run `wandb login`, or set WANDB_MODE=offline."
      ) from error
    self._run.define_metric("*", step_metric="step")

  def write(self, row: Row) -> None:
    self._run.log({"step": row["step"], **_numbers(row)})

  def publish(self) -> None:
    """It sends as it goes."""

  def close(self) -> None:
    self._run.finish()


def _numbers(row: Row) -> dict[str, float]:
  plain = {name: x for name, x in row.items() if name != "step" and isinstance(x, int | float)}
  return {name: float(x) for name, x in plain.items() if math.isfinite(x)}


def _event(row: Row) -> Row:
  values = [{"tag": name, "simple_value": x} for name, x in _numbers(row).items()]
  return {"step": row["step"], "summary": {"value": values}}
