"""A workload in a user's own Python loop, a step a turn."""

import itertools

import jax

import rl4reason
from benchmarks.speed import workloads
from benchmarks.speed.turns import Turns


def main() -> None:
  turns = Turns(f"rl4reason {rl4reason.__version__}, jax {jax.__version__}")
  config = workloads.config_of(turns.workload["name"], turns.workload["gsm8k"])
  config.model.path, config.model.dtype = turns.workload["model"], turns.workload["precision"]
  model = rl4reason.init_model(config.model)
  stream = rl4reason.ExampleStream(rl4reason.load_examples(config.data.train or ()))
  optimizer = rl4reason.make_optimizer(config.optimizer)
  learner = rl4reason.make_learner(
    model, config.objective, optimizer, micro_batch_tokens=config.micro_batch_tokens
  )
  state = learner.init(model)
  for step in itertools.count():
    turns.pause()
    examples, key = stream.take(config.prompts_per_step), jax.random.key(step)
    groups = rl4reason.rollout(
      learner.model(state), examples, n=config.samples_per_prompt, key=key,
      sampling=config.sampling, prompt=config.prompt,
    )  # fmt: skip
    batch = learner.make_batch(rl4reason.score(config.reward, groups))
    state, metrics = learner.train_step(state, batch)
    turns.counts.update({name: metrics[name] for name in ("trained_tokens", "seconds_update")})


if __name__ == "__main__":
  main()
