"""Writes a training run's metrics and evaluations to its workdir and its dashboards."""

from collections.abc import Sequence

from rl4reason.workdirs.boards import BoardConfig, Dashboard, open_boards
from rl4reason.workdirs.jsonl import Log, Row, read_rows, write_rows
from rl4reason.workdirs.workdir import Workdir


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
