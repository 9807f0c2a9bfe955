"""SFT, then GRPO, teaches SmolVLM-256M in which direction one coloured shape lies from another."""

import rl4reason


def _training_scenes(questions: int, seed: int) -> rl4reason.Scenes:
  """Returns direction questions. Three share each picture, which saves time in the encoder."""
  return rl4reason.Scenes(
    "train", count=questions, seed=seed, kind="direction", questions_per_scene=3, brief=True
  )


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=150, checkpoint_every=50, prompts_per_step=8)
  config.model.path = "HuggingFaceTB/SmolVLM-256M-Instruct"
  config.model.lora_rank, config.model.lora_alpha = 32, 64.0
  config.model.freeze_encoder, config.model.image_tokens = True, 64
  config.data.train = _training_scenes(400, seed=1)
  config.data.eval = rl4reason.Scenes("test", count=400, kind="direction")
  config.prompt.instruction = "\nAnswer with the letter."
  config.reward, config.sampling.max_new_tokens = rl4reason.DrawingReward(last_word=True), 48
  config.evaluation.every = 0
  # A long memory of the first steps' large gradients would shrink all of Adam's later steps.
  config.optimizer.b2 = 0.95

  sft = {"method": "sft", "data.train": _training_scenes(1200, seed=0)}
  sft |= {"optimizer.learning_rate": 1e-3, "optimizer.warmup_steps": 4}
  config.stages = [
    rl4reason.Stage("sft", sft),
    rl4reason.Stage("rl", {"optimizer.learning_rate": 1e-4}, steps=100),
  ]
  return config
