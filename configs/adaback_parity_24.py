"""AdaBack on chains of 24 parities, from too few traces for SFT to find the rule."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.load_config("adaback_parity")
  warm_up, sft, rl = config.stages
  # The drills' loss cannot fall below 0.509, and gets near that once the model finds every bit.
  warm_up.changes |= {"data.train": "parity_24:drills", "until_loss": 0.512}
  config.steps, rl.steps = 6000, 300
  # As in the paper, a brief SFT comes first. It leaves the accuracy at 0.
  sft.changes, sft.steps = {"method": "sft"}, 24
  config.data.train = rl4reason.Dataset("parity_24:train", limit=32)
  config.data.eval = "parity_24:test"  # The settings were chosen on parity_24:dev.
  config.sampling.max_new_tokens = 50
  return config
