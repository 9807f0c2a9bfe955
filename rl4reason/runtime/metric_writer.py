"""The metrics of a training run of any kind: its metrics, its evaluations and their boards."""

from collections.abc import Sequence

from rl4reason.runtime.boards import BoardConfig, Dashboard, open_boards
from rl4reason.runtime.metrics import Log, Row, read_rows, write_rows
from rl4reason.runtime.workdir import Workdir


class MetricWriter:
  """Opens at `step`, forgetting what a killed run wrote after it."""

  def __init__(
    self, workdir: Workdir, step: int, evaluations: Sequence[Row], config: BoardConfig
  ) -> None:
    self._workdir, self._metrics = workdir, Log(workdir.metrics, step)
    write_rows(workdir.evaluations, evaluations)
    earlier = [*read_rows(workdir.metrics), *map(_board_row, evaluations)]
    self._boards: list[Dashboard] = open_boards(config, workdir, earlier)

  def step(self, row: Row) -> None:
    self._metrics.write(row)
    for board in self._boards:
      board.write(row)

  def evaluations(self, evaluations: Sequence[Row]) -> None:
    """Records the list after one more was added."""
    write_rows(self._workdir.evaluations, evaluations)
    for board in self._boards:
      board.write(_board_row(evaluations[-1]))

  def publish(self) -> None:
    for board in self._boards:
      board.publish()

  def close(self) -> None:
    self._metrics.close()
    for board in self._boards:
      board.close()


def _board_row(row: Row) -> Row:
  return {f"eval/{name}": x for name, x in row.items() if name != "step"} | {"step": row["step"]}
