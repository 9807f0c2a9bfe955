"""Plain GRPO as a loop of your own. Run it with `python examples/grpo_loop.py OUTPUT_FOLDER`."""

import sys

import jax
import optax

import rl4reason


def main(output: str, steps: int = 60) -> None:
  config = rl4reason.load_config("grpo_tiny")
  model = rl4reason.init_model(config.model, config.mesh, jax.random.key(0))
  stream = rl4reason.ExampleStream(rl4reason.load_examples("echo:train"))
  learner = rl4reason.make_learner(model, config.objective, optax.adam(7e-3))
  state = learner.init(model)
  for step in range(steps):
    key = jax.random.fold_in(jax.random.key(1), step)
    policy, examples = learner.model(state), stream.take(16)
    groups = rl4reason.rollout(policy, examples, n=16, key=key, sampling=config.sampling)
    scored = rl4reason.score(config.reward, groups)
    state, metrics = learner.train_step(state, learner.make_batch(scored))
    reward = sum(group.rewards.mean() for group in scored) / len(scored)
    print(f"step {step + 1}: reward {reward:.3f}, grad_norm {metrics['grad_norm']:.3f}")
  rl4reason.export(learner.model(state), output)


if __name__ == "__main__":
  main(sys.argv[1])
