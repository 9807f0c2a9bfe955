"""What `rl4reason generate` and `eval` sample, as a transformers script that grades nothing."""

import argparse
import json
from pathlib import Path
from typing import Any

import transformers

_INSTRUCTION = "\nPut your final answer within \\boxed{}."


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("command", choices=["generate", "eval"])
  parser.add_argument("--model-path", required=True)
  parser.add_argument("--max-tokens", type=int, required=True)
  parser.add_argument("--dtype", required=True)
  parser.add_argument("--prompt")
  parser.add_argument("--eval-dataset", type=Path)
  parser.add_argument("--k", type=int)
  args = parser.parse_args()
  questions, options = [args.prompt], dict[str, Any](do_sample=False)
  if args.command == "eval":
    lines = args.eval_dataset.read_text().splitlines()
    questions = [json.loads(line)["question"] + _INSTRUCTION for line in lines]
    options = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0}
    options["num_return_sequences"] = args.k
  model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model_path, dtype=args.dtype)
  tokenizer = transformers.AutoTokenizer.from_pretrained(args.model_path, padding_side="left")
  chats = [[{"role": "user", "content": question}] for question in questions]
  inputs: Any = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, return_tensors="pt", padding=True
  )
  rows = model.generate(**inputs, max_new_tokens=args.max_tokens, **options)
  print(tokenizer.decode(rows[0, inputs["input_ids"].shape[1] :]))


if __name__ == "__main__":
  main()
