"""Makes a task folder of one table and the name of its target."""

from pathlib import Path

import numpy as np

from rl4reason.ml_master import submissions, tables
from rl4reason.ml_master.folds import stratified_fifths
from rl4reason.runtime.errors import UserError, suggest

_FEWEST_ROWS = 50


def write_task(source: Path, target: str, folder: Path, metric: str | None = None) -> str:
  """Writes a task in which a fifth of the table's labelled rows are a hidden test set.

  Returns:
    The metric: `metric` if it is given, or else RMSE for amounts and accuracy for classes.
  """
  table = tables.tidy(tables.read(source, [target]))
  if target not in table:
    raise UserError(f"{source} has no column '{target}'. {suggest(target, table)}")
  known = np.flatnonzero(tables.is_known(table[target]))
  if len(known) < _FEWEST_ROWS:
    raise UserError(f"{source} has only {len(known)} rows with a {target}; a search needs 50.")
  classes = sorted(set(map(tables.plain, table[target][known])))
  is_amount = tables.is_amount(table[target])
  if len(classes) < 2 or (not is_amount and 2 * len(classes) > len(known)):
    raise UserError(
      f"The column '{target}' of {source} has {len(classes)} different values in {len(known)} "
      f"rows, such as {classes[-1]!r:.40}. A target must hold numbers, or classes that recur."
    )

  key = next(x for x in ("row", "row_", "row__") if x not in table)
  table = {key: np.arange(1, tables.length(table) + 1).astype(str).astype(object), **table}
  test = tables.rows_of(table, held := stratified_fifths(table[target], known)[2])
  train = tables.rows_of(table, np.setdiff1d(known, held))
  answers = {target: test[target]}
  guesses = {target: np.resize(train[target][:1], len(held))}
  if metric == "log_loss" and len(classes) > 2 and not is_amount:
    answers = submissions.one_hot(test[target], classes)
    guesses = {x: np.full(len(held), str(1 / len(classes)), object) for x in classes}

  files = {
    "train.csv": train,
    "test.csv": {name: x for name, x in test.items() if name != target},
    "sample_submission.csv": {key: test[key], **guesses},
  }
  tables.write_all(files, folder)
  tables.write_all({"answers.csv": {key: test[key], **answers}}, folder / "private")
  (folder / "description.md").write_text("Predict the sample submission's last column.")
  if len(guesses) > 1:
    (folder / "description.md").write_text(f"Predict the chance of each class of {target}.")
  return metric or ("rmse" if is_amount else "accuracy")
