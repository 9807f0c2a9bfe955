"""Scores TRL's own samples with examples/from_trl.py, and compares the two libraries' results."""

import dataclasses
import json
import subprocess

import numpy as np
import optax

import rl4reason
from benchmarks.record import ROOT, record
from rl4reason.sampling.prompts import Prompter


def main() -> None:
  command = [str(ROOT / ".venv/peers/trl/bin/python"), "-m", "benchmarks.experiments.trl_scores"]
  theirs = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
  config = rl4reason.resolve_config(rl4reason.load_config(ROOT / "examples/from_trl.py"))
  model, n = rl4reason.init_model(config.model), config.samples_per_prompt
  prompter, groups = Prompter(model.tokenizer, config.prompt), []
  for index, example in enumerate(
    rl4reason.load_examples(config.data.train or ())[: len(theirs["prompts"]) // n]
  ):
    own = theirs["completions"][index * n : (index + 1) * n]
    rows = [rl4reason.Rollout.given(ids, rl4reason.TokenSource.POLICY) for ids in own]
    groups.append(
      prompter.with_responses(
        prompter.start(example, [dataclasses.replace(x, finish="length") for x in rows])
      )
    )
  scored = rl4reason.score(config.reward, groups)
  batch = rl4reason.make_learner(model, config.objective, optax.identity()).make_batch(scored)

  advantages = np.array([sequence.advantages[:1].sum() for sequence in batch.sequences])
  terms = np.array(list(theirs["rewards"].values()))
  rewards = np.nansum(terms * np.array([[1.0], [0.5]]), axis=0)
  figures = {
    "trl": theirs["version"],
    "responses": len(rewards),
    "nonzero_advantages": int(np.count_nonzero(theirs["advantages"])),
    "rewards_of_none": int(np.isnan(terms).sum()),
    "same_prompt_tokens": [x.prompt.tolist() for x in groups] == theirs["prompts"][::n],
    "largest_reward_gap": np.abs(np.concatenate([x.rewards for x in scored]) - rewards).max(),
    "largest_advantage_gap": np.abs(advantages - theirs["advantages"]).max(),
  }
  record("trl_parity", "make bench-trl-parity", figures)


if __name__ == "__main__":
  main()
