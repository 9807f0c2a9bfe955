"""VILASR's three stages on Qwen2.5-VL-7B, with the paper's settings. Not compiled or trained."""

import rl4reason

# 33,000 traces for 3 epochs. The batch size is ours.
_STEPS, _BATCH = 770, 128


def _likelihood(steps: int) -> dict[str, object]:
  schedule = {"schedule": "cosine", "warmup_steps": steps // 10, "decay_steps": steps}
  return {f"optimizer.{key}": x for key, x in (schedule | {"learning_rate": 1e-5}).items()}


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=1250, prompts_per_step=32, mini_batches=2)
  config.model.path, config.model.remat = "Qwen/Qwen2.5-VL-7B-Instruct", True
  config.model.freeze_encoder, config.model.image_tokens = True, 256
  config.data.train, config.data.eval = "data/vilasr/rl.json", "data/vilasr/test.json"
  config.data.max_prompt_tokens, config.data.max_trace_tokens = 5120, 13_312
  config.environment, config.reward = rl4reason.Drawing(), rl4reason.DrawingReward("evaluation")
  config.prompt.system = rl4reason.Drawing.SYSTEM
  sampling = config.sampling
  sampling.max_turn_tokens, sampling.max_new_tokens, sampling.max_observation_tokens = (
    1024,
    5120,
    8192,
  )
  sampling.max_rows, config.micro_batch_tokens = 8, 18_432
  config.objective = rl4reason.Objective(clip_high=0.3)
  config.optimizer.weight_decay = 0.01
  config.mesh.tensor = 4

  cold_start = {"method": "sft", "data.train": "data/vilasr/cold_start.json", "mini_batches": 1}
  rejection = {"objective": "rejection", "reward.rules": "training", "reward.reflective_only": True}
  config.stages = [
    rl4reason.Stage(
      "cold_start", cold_start | {"prompts_per_step": _BATCH} | _likelihood(_STEPS), _STEPS
    ),
    rl4reason.Stage("rejection", rejection | {"prompts_per_step": _BATCH} | _likelihood(190), 190),
    rl4reason.Stage("rl", {"reward.rules": "training"}),
  ]
  return config
