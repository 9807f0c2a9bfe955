"""The files that an ML-Master search writes, besides those that every workdir has."""

from rl4reason.runtime.files import PathLike
from rl4reason.workdirs.workdir import Workdir


class SearchWorkdir(Workdir):
  """The folder of an ML-Master search."""

  def __init__(self, path: PathLike) -> None:
    super().__init__(path)
    self.journal = self.path / "journal.jsonl"
    self.submissions = self.path / "submissions"
    self.predictions = self.path / "predictions"  # Each working node's, for the validation rows.
    self.submission = self.path / "submission.csv"
    self.solution = self.path / "solution.py"
    self.tree_page = self.path / "tree.html"
