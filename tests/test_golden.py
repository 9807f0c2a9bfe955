import pytest

import rl4reason
from rl4reason.experiments.shipped import shipped_configs
from rl4reason.runtime import settings
from tests import golden, tiny

# A step of the larger recipes compiles for long, so each of their stages takes only two.
STEPS = {"matwm_tiny": 2, "vilasr_tiny": 2, "drive_r1_tiny": 2}


@pytest.mark.parametrize("name", [x for x in shipped_configs() if x.endswith("_tiny")])
def test_a_few_float32_steps_give_the_stored_metrics(tmp_path, name):
  config, changes = rl4reason.load_config(name), {"steps": STEPS.get(name, 3), "mesh.fsdp": 1}
  if name == "matwm_tiny":
    changes |= {"env_steps_per_step": 8, "evaluation.final_episodes": 2, "logging.pictures": False}
  else:
    changes |= {"data.eval": None, "model.dtype": "float32"}
  settings.override(config, changes)
  rl4reason.train(config, tmp_path)
  golden.check(name, tiny.metrics(tmp_path))
