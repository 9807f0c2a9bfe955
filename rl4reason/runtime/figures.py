"""The figures of a training run of any kind: its metrics, its evaluations and their events."""

from collections.abc import Sequence

from rl4reason.runtime.metrics import Log, Row, TensorBoardLog, read_rows, write_rows
from rl4reason.runtime.workdir import Workdir


class FigureLog:
  """Opens at `step`, forgetting what a killed run wrote after it."""

  def __init__(
    self, workdir: Workdir, step: int, evaluations: Sequence[Row], tensorboard: bool
  ) -> None:
    self._workdir, self._metrics = workdir, Log(workdir.metrics, step)
    write_rows(workdir.evaluations, evaluations)
    self._board = None
    if tensorboard:
      earlier = [*read_rows(workdir.metrics), *map(_board_row, evaluations)]
      self._board = TensorBoardLog(workdir.tensorboard, earlier)

  def step(self, row: Row) -> None:
    self._metrics.write(row)
    if self._board:
      self._board.write(row)

  def evaluations(self, evaluations: Sequence[Row]) -> None:
    """Records the list after one more was added."""
    write_rows(self._workdir.evaluations, evaluations)
    if self._board:
      self._board.write(_board_row(evaluations[-1]))

  def publish(self) -> None:
    if self._board:
      self._board.publish()

  def close(self) -> None:
    self._metrics.close()
    if self._board:
      self._board.close()


def _board_row(row: Row) -> Row:
  return {f"eval/{name}": x for name, x in row.items() if name != "step"} | {"step": row["step"]}
