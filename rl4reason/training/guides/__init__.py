"""The shipped guides, by the names that `--config.guide` accepts."""

from rl4reason.runtime.errors import UserError, suggest
from rl4reason.training.guide import Guide
from rl4reason.training.guides.adaback import AdaBack
from rl4reason.training.guides.bread import Bread
from rl4reason.training.guides.luffy import Luffy
from rl4reason.training.guides.reverse_curriculum import ReverseCurriculum

GUIDES: dict[str, type[Guide]] = {
  "none": Guide,
  "luffy": Luffy,
  "r3": ReverseCurriculum,
  "adaback": AdaBack,
  "bread": Bread,
}


def guide_named(name: str) -> Guide:
  """Returns a shipped guide with its paper's settings."""
  if name not in GUIDES:
    raise UserError(f"There is no guide '{name}'. {suggest(name, GUIDES)}")
  return GUIDES[name]()
