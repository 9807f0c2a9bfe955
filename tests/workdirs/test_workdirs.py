import pytest

from rl4reason import UserError
from rl4reason.workdirs.kinds import (
  EvalWorkdir,
  MatwmWorkdir,
  QuestionsWorkdir,
  RhAucWorkdir,
  SearchWorkdir,
  TrainWorkdir,
)

SHARED = "results.json metrics.jsonl evaluations.jsonl checkpoints base_model tensorboard"
OWN = {
  TrainWorkdir: "samples.jsonl reward.png train_questions.txt generations rollouts.html",
  EvalWorkdir: "responses.jsonl pass_at_k.png",
  RhAucWorkdir: "responses.jsonl rh_auc.png attention.json attention.png",
  MatwmWorkdir: "reward.png team.gif imagined.png",
  SearchWorkdir: "journal.jsonl submissions submission.csv solution.py tree.html",
  QuestionsWorkdir: "episodes.jsonl contact_sheet.png tfds",
}


@pytest.mark.parametrize("layout", OWN)
def test_a_run_refuses_exactly_the_files_that_it_would_overwrite(tmp_path, layout):
  written = f"{SHARED} {OWN[layout]}".split()
  for name in set(" ".join(OWN.values()).split()) - set(written):
    (tmp_path / name).touch()
  layout(tmp_path).check_config({}, ())
  for name in written:
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=f"would overwrite its {name}"):
      layout(tmp_path).check_config({}, ())
    (tmp_path / name).unlink()
