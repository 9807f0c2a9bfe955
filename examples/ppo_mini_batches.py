"""PPO with a critic, a KL penalty, and two epochs of two mini-batches on each rollout."""

import jax
import optax

import rl4reason


def main(steps: int = 40) -> None:
  config = rl4reason.load_config("grpo_tiny")
  model = rl4reason.init_model(config.model, config.mesh, jax.random.key(0))
  stream = rl4reason.ExampleStream(rl4reason.load_examples("echo:train"))
  objective = rl4reason.Objective.named("ppo", kl=0.01)
  optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))
  learner = rl4reason.make_learner(model, objective, optimizer)
  state = learner.init(model)

  for step in range(steps):
    key = jax.random.fold_in(jax.random.key(1), step)
    policy, examples = learner.model(state), stream.take(32)
    groups = rl4reason.rollout(policy, examples, n=8, key=key, sampling=config.sampling)
    scored = rl4reason.score(config.reward, groups)
    # The old log-probabilities, the values and GAE all come from the weights that sampled.
    batch = learner.prepare(state, learner.make_batch(scored))
    updates = []
    for _epoch in range(2):
      for mini_batch in batch.split(2):
        state, metrics = learner.train_step(state, mini_batch)
        updates.append(metrics)

    metrics = rl4reason.merge_metrics(updates)
    reward = sum(group.rewards.mean() for group in scored) / len(scored)
    shown = ", ".join(f"{name} {metrics[name]:.3f}" for name in ("value_loss", "kl", "clipped"))
    print(f"step {step + 1}: reward {reward:.3f}, {shown}")


if __name__ == "__main__":
  main()
