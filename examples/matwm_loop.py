"""MATWM's training loop from public names. It takes the same steps as `rl4reason.train`."""

import numpy as np

import rl4reason


def main(config: rl4reason.MatwmConfig) -> tuple[rl4reason.Team, list[dict[str, float]]]:
  """Trains a team, and returns it with each step's mean metrics."""
  learner = rl4reason.make_team_learner(config)
  state, history = learner.init(), []
  for step in range(config.steps):
    updates, returns = [], []
    for key in learner.keys(step):
      state, episodes = learner.play(state, key, step)
      state, world_metrics = learner.world_model_step(state, key, step)
      state, agent_metrics = learner.actor_critic_step(state, key, step)
      updates.append(world_metrics | agent_metrics)
      returns += episodes["return"].tolist()
    means = {name: float(np.mean([x[name] for x in updates])) for name in updates[0]}
    history.append(means | ({"return": float(np.mean(returns))} if returns else {}))
    print(f"step {step + 1}: loss {means['loss']:.3f}, entropy {means['entropy']:.3f}")
  return learner.team(state), history


if __name__ == "__main__":
  main(rl4reason.load_config("matwm_tiny", rl4reason.MatwmConfig))
