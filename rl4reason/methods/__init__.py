"""The methods and the guides, by the names that `config.method` and `config.guide` accept."""

from rl4reason.collecting.guide import Guide
from rl4reason.methods.adaback import AdaBack
from rl4reason.methods.bread import Bread
from rl4reason.methods.es import ES
from rl4reason.methods.grpo import GRPO
from rl4reason.methods.luffy import Luffy
from rl4reason.methods.r3 import ReverseCurriculum
from rl4reason.methods.sft import SFT
from rl4reason.runtime.errors import UserError, suggest

METHODS = {"rl": GRPO, "sft": SFT, "es": ES}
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
