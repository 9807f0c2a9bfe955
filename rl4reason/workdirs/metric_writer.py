"""Writes a training run's metrics and evaluations to its workdir and its dashboards."""

import dataclasses
import html
import importlib.util
import math
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from rl4reason.runtime.errors import UserError
from rl4reason.runtime.files import (
  copy,
  in_bucket,
  make_folder,
  read_json,
  remove,
  write_json,
  writing,
)
from rl4reason.runtime.settings import digest
from rl4reason.workdirs.jsonl import Log, Row, read_rows, write_rows
from rl4reason.workdirs.workdir import Workdir

_TABLE, _COLUMNS = "completions", ("reward", "response", "finish", "question", "answer")


@dataclasses.dataclass(slots=True, kw_only=True)
class BoardConfig:
  """Chooses the dashboards that a run logs to."""

  tensorboard: bool = True
  wandb: str | None = None  # The Weights & Biases project to log to, if any.

  def check(self) -> None:
    if self.wandb and not importlib.util.find_spec("wandb"):
      raise UserError("logging.wandb needs its package. Run: pip install 'rl4reason[wandb]'")


class Dashboard(Protocol):
  """A place, besides metrics.jsonl, that shows a run's metrics."""

  def write(self, row: Row) -> None:
    """Records the finite numbers of `row` at the step `row["step"]`."""

  def write_table(self, rows: Sequence[Row], *, is_repeated: bool) -> None:
    """Shows the sampled responses of one step as a table.

    A resumed run passes its earlier steps again with `is_repeated`. A dashboard that still has
    those ignores them.
    """

  def publish(self) -> None:
    """Uploads anything that is held only locally. A run calls this at each checkpoint."""

  def close(self) -> None:
    """Publishes what is left, and releases the dashboard's files and connections."""


def open_boards(config: BoardConfig, workdir: Workdir, earlier: Sequence[Row]) -> list[Dashboard]:
  """Opens the dashboards that `config` turns on.

  Args:
    config: which dashboards to use.
    workdir: the run's folder, whose config.json has been written.
    earlier: the metrics that a resumed run has already logged.

  Returns:
    The open dashboards, which the caller must close.
  """
  boards: list[Dashboard] = [_Wandb(config.wandb, workdir, bool(earlier))] if config.wandb else []
  return boards + ([_TensorBoard(workdir.tensorboard, earlier)] if config.tensorboard else [])


class _TensorBoard:
  """Writes a new event file that starts with the `earlier` rows, so a resume repeats no step.

  A bucket cannot append, so for a bucket the file is written locally and uploaded by `publish`.
  """

  def __init__(self, folder: Path, earlier: Iterable[Row]) -> None:
    # Not SummaryWriter: a full disk kills its thread, and its queue then blocks for ever.
    from tensorboardX.event_file_writer import EventsWriter

    for events in list(folder.glob("events.out.tfevents.*")):
      remove(events)
    self._folder = folder
    self._local = Path(tempfile.mkdtemp()) if in_bucket(folder) else folder
    make_folder(self._local)
    self._writer = EventsWriter(os.fspath(self._local / "events"))
    self._append(earlier)

  def write(self, row: Row) -> None:
    self._append([row])

  def write_table(self, rows: Sequence[Row], *, is_repeated: bool) -> None:
    # The page reads a cell as Markdown, in which a model's text could fetch an image. It does not
    # look inside an HTML block.
    cells = [f"<pre>{html.escape(_text(row.get(name)))}</pre>" for row in rows for name in _COLUMNS]
    tensor = {
      "dtype": "DT_STRING",
      "string_val": [f"**{name}**".encode() for name in _COLUMNS] + [x.encode() for x in cells],
      "tensor_shape": {"dim": [{"size": 1 + len(rows)}, {"size": len(_COLUMNS)}]},
    }
    value = {"tag": _TABLE, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}
    self._write_events([(rows[0]["step"], [value])])

  def publish(self) -> None:
    if in_bucket(self._folder):
      copy(self._local, self._folder)

  def close(self) -> None:
    with writing(self._local):
      self._writer.close()
    if in_bucket(self._folder):
      self.publish()
      remove(self._local)

  def _append(self, rows: Iterable[Row]) -> None:
    self._write_events(
      (row["step"], [{"tag": name, "simple_value": x} for name, x in _numbers(row).items()])
      for row in rows
    )

  def _write_events(self, events: Iterable[tuple[int, list[dict[str, Any]]]]) -> None:
    from tensorboardX.proto.event_pb2 import Event

    with writing(self._local):
      for step, values in events:
        self._writer.write_event(Event(wall_time=time.time(), step=step, summary={"value": values}))
      self._writer.flush()


class _Wandb:
  """Logs to one Weights & Biases run for each workdir.

  W&B cannot delete history, so the steps that a resumed run repeats appear twice.
  """

  def __init__(self, project: str, workdir: Workdir, has_steps: bool) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if not workdir.wandb_run.exists():
      # A version 1 workdir stores no id. Its run is named by a digest of its path.
      is_logged = has_steps and (in_bucket(workdir.path) or (workdir.path / "wandb").exists())
      own_id = digest(os.fspath(workdir.path)) if is_logged else secrets.token_hex(8)
      write_json(workdir.wandb_run, {"id": own_id})
    try:
      self._run = wandb.init(
        project=project,
        name=workdir.path.name,
        id=read_json(workdir.wandb_run)["id"],
        resume="allow",
        config=read_json(workdir.config),
        dir=tempfile.gettempdir() if in_bucket(workdir.path) else workdir.path,
      )
    except wandb.Error as error:
      raise UserError(
        f"Cannot log to Weights & Biases ({error}). Run `wandb login`, or set WANDB_MODE=offline. "
        f"If its run was deleted there, put a new id in {workdir.wandb_run}."
      ) from error
    self._run.define_metric("*", step_metric="step")

  def write(self, row: Row) -> None:
    self._run.log({"step": row["step"], **_numbers(row)})

  def write_table(self, rows: Sequence[Row], *, is_repeated: bool) -> None:
    import wandb

    if not is_repeated:
      data = [[x[name] if name == "reward" else _text(x[name]) for name in _COLUMNS] for x in rows]
      self._run.log({"step": rows[0]["step"], _TABLE: wandb.Table(list(_COLUMNS), data)})

  def publish(self) -> None:
    """Does nothing, since the W&B client uploads in the background."""

  def close(self) -> None:
    self._run.finish()


def _text(value: object) -> str:
  """Returns a cell's text, without the halves of surrogate pairs that UTF-8 cannot hold."""
  text = f"{value:.4g}" if isinstance(value, float) else str(value)
  return text.encode(errors="replace").decode()


def _numbers(row: Row) -> dict[str, float]:
  plain = {name: x for name, x in row.items() if name != "step" and isinstance(x, int | float)}
  return {name: float(x) for name, x in plain.items() if math.isfinite(x)}


class MetricWriter:
  """Writes metrics.jsonl and evaluations.jsonl, and mirrors both to the dashboards.

  Args:
    workdir: the run's folder.
    step: the step that the run starts from. Metrics that a killed run wrote after it are dropped.
    evaluations: the evaluations up to `step`, which replace the stored ones.
    config: which dashboards to use.
  """

  def __init__(
    self, workdir: Workdir, step: int, evaluations: Sequence[Row], config: BoardConfig
  ) -> None:
    self._workdir, self._metrics = workdir, Log(workdir.metrics, step)
    write_rows(workdir.evaluations, evaluations)
    earlier = [*read_rows(workdir.metrics), *map(_board_row, evaluations)]
    self._boards: list[Dashboard] = open_boards(config, workdir, earlier)

  def step(self, row: Row) -> None:
    """Records the metrics of one training step, whose number is `row["step"]`."""
    self._metrics.write(row)
    for board in self._boards:
      board.write(row)

  def completions(self, rows: Sequence[Row], *, is_repeated: bool = False) -> None:
    """Shows a step's rows of samples.jsonl as a table; see `Dashboard.write_table`."""
    for board in self._boards:
      board.write_table(rows, is_repeated=is_repeated)

  def evaluations(self, evaluations: Sequence[Row]) -> None:
    """Stores all the `evaluations` so far, and sends the last, which is new, to the dashboards."""
    write_rows(self._workdir.evaluations, evaluations)
    for board in self._boards:
      board.write(_board_row(evaluations[-1]))

  def publish(self) -> None:
    """Uploads what the dashboards hold only locally. Call it at each checkpoint."""
    for board in self._boards:
      board.publish()

  def close(self) -> None:
    """Finishes the metrics file and closes the dashboards."""
    self._metrics.close()
    for board in self._boards:
      board.close()


def _board_row(row: Row) -> Row:
  return {f"eval/{name}": x for name, x in row.items() if name != "step"} | {"step": row["step"]}
