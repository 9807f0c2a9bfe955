"""VILASR's three stages on Qwen2.5-VL-7B, with the paper's settings. Not compiled or trained.

Unpack the hub's AntResearchNLP/ViLaSR-data into ViLaSR-data/. It has no test set, so point
data.eval at a benchmark of your choice.
"""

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
  config.data.train = "ViLaSR-data/rl/vilasr_rl_data.json"
  config.data.eval = "ViLaSR-data/test.json"
  final = config.evaluation.sampling
  config.evaluation.k, final.temperature, final.top_p = 1, 0.75, 0.9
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

  traces = [f"ViLaSR-data/cold_start/{x}.json" for x in ("vqa", "maze", "GPT4Scene", "SR_91k")]
  cold_start = {"method": "sft", "data.train": traces, "mini_batches": 1}
  rejection = {"objective": "rejection", "reward.rules": "training", "reward.reflective_only": True}
  config.stages = [
    rl4reason.Stage(
      "cold_start", cold_start | {"prompts_per_step": _BATCH} | _likelihood(_STEPS), _STEPS
    ),
    rl4reason.Stage("rejection", rejection | {"prompts_per_step": _BATCH} | _likelihood(190), 190),
    rl4reason.Stage("rl", {"reward.rules": "training"}),
  ]
  return config
