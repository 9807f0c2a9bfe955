"""A GRPO step in plain transformers: `generate`, then forward and backward on whole sequences.

The weights are random, float32 for AdamW and bfloat16 for computing, as in rl4reason. The update
takes the sequences in order of length, so that it pads as little as it can.
"""

import time
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.speed.accelerator_workload import Workload

_BATCH = 8


def time_step(workload: Workload, platform: str) -> dict[str, Any]:
  """Returns the seconds of a step on the platform's first device, after a short one to warm up."""
  device, dtype = ("cuda", torch.bfloat16) if platform == "gpu" else ("cpu", torch.float32)
  config = transformers.AutoConfig.for_model(**workload.hf_config)
  with torch.device(device):
    model, sampler = (
      transformers.AutoModelForCausalLM.from_config(config, dtype=x, attn_implementation="sdpa")
      for x in (torch.float32, dtype)
    )
  optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

  def now() -> float:
    if device == "cuda":
      torch.cuda.synchronize()
    return time.perf_counter()

  def step(lengths: np.ndarray) -> dict[str, float]:
    started, shape = now(), (workload.prompts, workload.prompt_tokens)
    prompts = torch.randint(config.vocab_size, shape, device=device)
    prompts = prompts.repeat_interleave(workload.group, 0)
    sampler.load_state_dict(model.state_dict())
    # `generate` keeps finished rows in its batch, so it costs what its longest row does.
    rows = sampler.eval().generate(
      prompts,
      attention_mask=torch.ones_like(prompts),
      do_sample=True,
      top_k=0,
      max_new_tokens=int(lengths.max()),
      eos_token_id=None,
    )
    sampled = now()
    for indices in np.array_split(np.argsort(lengths), -(-len(lengths) // _BATCH)):
      own, new = torch.tensor(lengths[indices], device=device), int(lengths[indices].max())
      part = rows[indices, : workload.prompt_tokens + new]
      with torch.autocast(device, dtype, enabled=device == "cuda"):
        logits = model(part[:, :-1], logits_to_keep=new, use_cache=False).logits
      losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), part[:, -new:].flatten(), reduction="none"
      ).view(len(part), new)
      advantages = torch.tensor(indices % 2 - 0.5, dtype=torch.float32, device=device)
      mask = torch.arange(new, device=device) < own[:, None]
      (((losses * mask).sum(1) / own * advantages).sum() / len(rows)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    ended = now()
    return {
      "seconds": ended - started,
      "seconds_sample": sampled - started,
      "seconds_update": ended - sampled,
    }

  lengths = workload.lengths().ravel()
  step(np.minimum(lengths, 32))
  version = f"transformers {transformers.__version__}, torch {torch.__version__}"
  return {"version": version, **step(lengths)}
