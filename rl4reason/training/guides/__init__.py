"""The shipped guides, by the names that `--config.guide` accepts."""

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
