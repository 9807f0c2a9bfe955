"""A GRPO step in plain transformers: `generate`, then forward and backward on whole sequences.

The weights are random, float32 for AdamW and bfloat16 for computing, as in rl4reason. It takes its
settings as JSON, prints its figures as JSON, and runs in a process of its own to free the card.
"""

import json
import sys
import time
from typing import Any

import torch
import transformers


def main(hf_config: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
  device = "cuda" if torch.cuda.is_available() else "cpu"
  dtype = torch.bfloat16 if device == "cuda" else torch.float32
  config = transformers.AutoConfig.for_model(**hf_config)
  with torch.device(device):
    model, sampler = (
      transformers.AutoModelForCausalLM.from_config(config, dtype=x, attn_implementation="sdpa")
      for x in (torch.float32, dtype)
    )
  optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
  new = sizes["new_tokens"]

  def now() -> float:
    if device == "cuda":
      torch.cuda.synchronize()
    return time.perf_counter()

  def step() -> dict[str, float]:
    started = now()
    shape = sizes["prompts"], sizes["prompt_tokens"]
    prompts = torch.randint(config.vocab_size, shape, device=device)
    prompts = prompts.repeat_interleave(sizes["group"], 0)
    sampler.load_state_dict(model.state_dict())
    rows = sampler.eval().generate(
      prompts,
      attention_mask=torch.ones_like(prompts),
      do_sample=True,
      top_k=0,
      max_new_tokens=new,
      eos_token_id=None,
    )
    sampled = now()
    advantages = torch.arange(len(rows), device=device) % 2 - 0.5
    size = sizes["plain_batch"]
    for part, advantage in zip(rows.split(size), advantages.split(size), strict=True):
      with torch.autocast(device, dtype, enabled=device == "cuda"):
        logits = model(part[:, :-1], logits_to_keep=new, use_cache=False).logits
      losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), part[:, -new:].flatten(), reduction="none"
      )
      ((losses.view(len(part), -1).mean(1) * advantage).sum() / len(rows)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return {"seconds_sample": sampled - started, "seconds_update": now() - sampled}

  step()
  version = f"transformers {transformers.__version__}, torch {torch.__version__}"
  return {"version": version, "platform": "gpu" if device == "cuda" else "cpu", **step()}


if __name__ == "__main__":
  print(json.dumps(main(*map(json.loads, sys.argv[1:]))))
