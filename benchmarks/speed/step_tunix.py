"""A workload in Tunix, a step a turn. Runs in Tunix's own environment."""

import importlib.metadata
from typing import Any

import huggingface_hub
import jax
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

from benchmarks.speed.turns import Turns

# SmolLM2-135M, for which Tunix has no config.
_SHAPE = {
  "num_layers": 30,
  "vocab_size": 49152,
  "embed_dim": 576,
  "hidden_dim": 1536,
  "num_heads": 9,
  "head_dim": 64,
  "num_kv_heads": 3,
  "rope_theta": 100_000,
  "norm_eps": 1e-5,
}


def main() -> None:
  turns = Turns(f"tunix {importlib.metadata.version('google-tunix')}, jax {jax.__version__}")
  workload = turns.workload
  prompts, size = workload["prompts"], workload["prompts_per_step"]
  folder = huggingface_hub.snapshot_download(
    workload["model"], allow_patterns=["*.json", "merges.txt", "model.safetensors"]
  )
  tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
  mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(1, 1), ("fsdp", "tp"))
  remat = llama.RematConfig[workload["tunix_remat"]]
  shape = llama.ModelConfig(**_SHAPE, weight_tying=True, remat_config=remat)
  model = params.create_model_from_safe_tensors(
    folder, shape, mesh, jax.numpy.dtype(workload["precision"])
  )
  longest = max(len(tokenizer.encode(prompt)) for prompt in prompts) + 1  # It adds a start token.
  config = rl_cluster.ClusterConfig(
    role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
    training_config=rl_cluster.RLTrainingConfig(
      actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-6)),
      eval_every_n_steps=1000,
      max_steps=1000,
      mini_batch_size=size,
      train_micro_batch_size=workload["batch"],
      rollout_micro_batch_size=size,
    ),
    rollout_config=base_rollout.RolloutConfig(
      max_tokens_to_generate=workload["new_tokens"],
      max_prompt_length=longest,
      kv_cache_size=longest + workload["new_tokens"],
      temperature=workload["temperature"],
      eos_tokens=workload["stop_ids"] or [-1],
    ),
  )
  cluster = rl_cluster.RLCluster(actor=model, tokenizer=tokenizer, cluster_config=config)
  timed_generate = turns.timed("seconds_sample", cluster.generate)

  def generate(*args: Any, **kwargs: Any) -> Any:
    """A step starts with one call, which samples all of its rows."""
    jax.block_until_ready(nnx.state(cluster.actor_trainer.model))
    turns.pause()
    # Tunix's sampler fails on a model with remat, so that is on for the update alone.
    object.__setattr__(shape, "remat_config", llama.RematConfig.NONE)
    output = timed_generate(*args, **kwargs)
    object.__setattr__(shape, "remat_config", remat)
    turns.counts["generated_tokens"] = sum(map(len, output.tokens))
    return output

  def alternating(completions: list[str], **_: Any) -> list[float]:
    return [float(index % 2) for index in range(len(completions))]

  cluster.generate = generate
  algorithm = grpo_learner.GRPOConfig(num_generations=workload["samples_per_prompt"], beta=0.0)
  batches = [{"prompts": np.array(prompts[i : i + size])} for i in range(0, len(prompts), size)]
  with mesh:
    grpo_learner.GRPOLearner(cluster, algorithm, alternating).train(batches)


if __name__ == "__main__":
  main()
