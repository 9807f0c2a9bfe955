"""A method of `interfaces.py` as a lean loop in transformers and PEFT, a step a turn."""

import functools
from collections.abc import Iterable
from typing import Any

import peft
import torch
import transformers

from benchmarks.speed.turns import Turns

_ROWS_A_PASS = 2  # Rows of like length go together, so that little is padding.
_SIGMA = 1e-3


class Loop:
  """Holds a model and its optimiser. Each public method takes one step."""

  def __init__(self, workload: dict[str, Any]) -> None:
    name, path, self._rows = workload["name"], workload["model"], workload["rows"]
    kind = "AutoModelForImageTextToText" if name == "vision" else "AutoModelForCausalLM"
    self._model = getattr(transformers, kind).from_pretrained(path, dtype=workload["precision"])
    self._tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side="left")
    if name in ("lora", "vision"):
      adapters = peft.LoraConfig(r=16, target_modules=r"(?!.*(vision|connector)).*_proj")
      self._model = peft.get_peft_model(self._model, adapters)
    self._trained = [x for x in self._model.parameters() if x.requires_grad]
    if name == "ppo":
      self._critic = torch.nn.Linear(self._model.config.hidden_size, 1, dtype=self._model.dtype)
      self._trained += self._critic.parameters()
    self._optimizer = torch.optim.AdamW(self._trained, 1e-6, fused=True)

  def sft(self, problems: int) -> None:
    encode = self._tokenizer.encode
    pairs = [(encode(x["question"]), encode(x["solution"])) for x in self._rows[:problems]]
    pairs.sort(key=lambda pair: len(pair[0]) + len(pair[1]))
    parts = [pairs[i : i + _ROWS_A_PASS] for i in range(0, problems, _ROWS_A_PASS)]
    self._update(self._likelihood_loss(part) / len(parts) for part in parts)

  lora = sft

  def vision(self, problems: int) -> None:
    picture, encode = [self._model.config.image_token_id] * 64, self._tokenizer.encode
    prompt = [*encode("User:"), *picture, *encode("Which arm holds it?\nAssistant:")]
    pairs, pixels = (
      [(prompt, encode(" Answer: A"))] * problems,
      torch.rand(problems, 1, 3, 512, 512, dtype=self._model.dtype),
    )
    self._update([self._likelihood_loss(pairs, pixel_values=pixels)])

  def ppo(self, problems: int, samples: int, new_tokens: int) -> None:
    sampled = {"do_sample": True, "top_k": 0, "num_return_sequences": samples}
    parts = self._generate(problems, new_tokens, **sampled).split(samples)

    def forward(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
      rows = rows[:, int((rows[0] != self._tokenizer.pad_token_id).int().argmax()) :]
      hidden = self._model.model(rows[:, :-1], use_cache=False).last_hidden_state[:, -new_tokens:]
      log_probs = self._model.lm_head(hidden).float().log_softmax(-1)
      return log_probs.gather(-1, rows[:, -new_tokens:, None]), self._critic(hidden)

    def loss(rows: torch.Tensor, old: torch.Tensor, old_values: torch.Tensor) -> torch.Tensor:
      (logprobs, values), returns = forward(rows), torch.rand(len(rows), 1, 1)
      ratio, advantages = (logprobs - old).exp(), returns - old_values
      gain = torch.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
      return ((values - returns) ** 2 - gain).mean() / len(parts)

    with torch.no_grad():
      before = list(map(forward, parts))
    self._update(loss(rows, *old) for rows, old in zip(parts, before, strict=True))

  @torch.no_grad()
  def es(self, problems: int, members: int, new_tokens: int) -> None:
    """Perturbs the weights in place and restores them from the seed, as arXiv:2509.24372 does."""

    def add_noise(seed: int, scale: float) -> None:
      torch.manual_seed(seed)
      for weight in self._trained:
        weight.add_(torch.randn_like(weight), alpha=scale)

    for member in range(members):
      add_noise(member, _SIGMA)
      self._generate(problems, new_tokens, do_sample=False)
      add_noise(member, -_SIGMA)
    for member in range(members):
      add_noise(member, (member % 2 - 0.5) * _SIGMA / members)

  def _generate(self, problems: int, new_tokens: int, **options: Any) -> Any:
    questions = [row["question"] for row in self._rows[:problems]]
    inputs = self._tokenizer(questions, return_tensors="pt", padding=True)
    return self._model.generate(**inputs, max_new_tokens=new_tokens, eos_token_id=None, **options)

  def _likelihood_loss(self, pairs: list[tuple[list[int], list[int]]], **inputs: Any) -> Any:
    """Returns the loss on the responses. Logits are formed only from the shortest prompt on."""
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    tokens = pad([torch.tensor(prompt + response) for prompt, response in pairs])
    labels = pad([torch.tensor([-100] * len(x) + y) for x, y in pairs], padding_value=-100)
    kept = tokens.shape[1] - min(len(prompt) for prompt, _ in pairs)
    logits = self._model(tokens[:, :-1], logits_to_keep=kept, use_cache=False, **inputs).logits
    return torch.nn.functional.cross_entropy(
      logits.float().flatten(0, 1), labels[:, -kept:].flatten()
    )

  def _update(self, losses: Iterable[torch.Tensor]) -> None:
    for loss in losses:
      loss.backward()
    torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
    self._optimizer.step()
    self._optimizer.zero_grad()


def main() -> None:
  turns = Turns(f"transformers {transformers.__version__}, torch {torch.__version__}")
  step = getattr(Loop(turns.workload), turns.workload["name"])
  turns.pause()
  for size in turns.workload["sizes"]:
    for _ in range(turns.workload["steps"]):
      step(**size)
      turns.pause()


if __name__ == "__main__":
  main()
