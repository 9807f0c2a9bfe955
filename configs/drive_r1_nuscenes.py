"""Drive-R1's three stages on nuScenes. Not trained.

The paper's model, InternVL2-4B, is not supported. Six rollouts and the KL term are the paper's;
the other settings are ours.
"""

import rl4reason

_DRIVELM = "data/drivelm/v1_1_train_nus.json"


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=3000, prompts_per_step=32, samples_per_prompt=6)
  config.model.path, config.model.remat = "Qwen/Qwen2.5-VL-3B-Instruct", True
  config.model.image_tokens = 256  # The encoder is trained too, as in the paper's first stage.
  config.data.train = rl4reason.NuScenes("data/nuscenes/nuscenes_infos_train.pkl", drivelm=_DRIVELM)
  config.data.eval = rl4reason.NuScenes("data/nuscenes/nuscenes_infos_val.pkl", complete=False)
  config.reward, config.sampling.max_new_tokens = rl4reason.DrivingReward(), 384
  config.data.max_prompt_tokens, config.evaluation.every = 2048, 0
  config.micro_batch_tokens = 4096

  sft = {"method": "sft", "optimizer.learning_rate": 1e-5, "optimizer.warmup_steps": 30}
  config.stages = [
    rl4reason.Stage("domain", sft | {"data.train": rl4reason.DriveLm(_DRIVELM)}),
    rl4reason.Stage("sft", sft, steps=400),
    rl4reason.Stage("rl", {"objective.kl": 0.04}, steps=500),
  ]
  return config
