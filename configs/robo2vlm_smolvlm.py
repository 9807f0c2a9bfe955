"""A short fine-tune of SmolVLM on the output of `rl4reason robo2vlm --output=runs/questions`."""

import rl4reason


def get_config() -> rl4reason.Config:
  config = rl4reason.Config(steps=25, prompts_per_step=4, method="sft", checkpoint_every=10)
  config.model.path, config.model.lora_rank = "HuggingFaceTB/SmolVLM-256M-Instruct", 16
  config.model.freeze_encoder, config.model.image_tokens = True, 64
  config.data.train = rl4reason.Dataset("runs/questions", rewrite="answer_only")
  config.data.eval = "runs/questions"
  config.prompt.instruction = "\nAnswer with the letter."
  config.reward, config.sampling.max_new_tokens = rl4reason.CorrectAnswer("Answer:"), 4
  config.optimizer.learning_rate, config.optimizer.warmup_steps = 3e-4, 3
  config.evaluation.every, config.micro_batch_tokens = 0, 640
  return config
