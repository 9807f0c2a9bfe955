"""Times `rl4reason serve` beside `transformers serve`, runs lm-eval on it, and reads its memory."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub
import openai

import rl4reason
from benchmarks.record import RESULTS, ROOT, hardware, record
from benchmarks.speed.trainers import ENVIRONMENT

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CLIENTS, _REQUESTS, _NEW_TOKENS, _ROUNDS, _MIXED = 32, 64, 48, 2, 2000
_BATCHING = "--continuous-batching --cb-num-blocks=512 --cb-block-size={} --cb-max-batch-tokens={}"
_PEER_FLAGS = (
  *(f"--dtype=float32 {_BATCHING.format(32, tokens)}" for tokens in (128, 512)),
  f"--dtype=bfloat16 {_BATCHING.format(32, 128)}",
  "--dtype=float32",
)
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_DATASETS_OFFLINE": "1"}


@contextlib.contextmanager
def _server(command: Sequence[str]) -> Iterator[tuple[str, int]]:
  """Yields the base URL and the process id of a server that answers."""
  with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
  flags, url = ["--host=127.0.0.1", f"--port={port}"], f"http://127.0.0.1:{port}/v1"
  process = subprocess.Popen(
    [*command, *flags], env=os.environ | ENVIRONMENT | _OFFLINE, stdout=sys.stderr
  )
  try:
    while True:
      with contextlib.suppress(httpx.TransportError):
        httpx.get(f"{url}/models", timeout=60)
        break
      if process.poll() is not None:
        raise RuntimeError(f"{command} ended.")
      time.sleep(0.5)
    yield url, process.pid
  finally:
    process.kill()


async def _from_clients(url: str, count: int, ask: Callable[[Any, int], Awaitable[int]]) -> float:
  """Makes `count` requests, `_CLIENTS` at a time, and returns the tokens a second."""
  numbers, started = iter(range(count)), time.perf_counter()
  async with openai.AsyncOpenAI(
    base_url=url, api_key="none", max_retries=0, timeout=None
  ) as client:

    async def one_client() -> int:
      return sum([await ask(client, number) for number in numbers])

    tokens = sum(await asyncio.gather(*(one_client() for _ in range(_CLIENTS))))
  return round(tokens / (time.perf_counter() - started), 1)


def _rate(url: str, model: str, questions: Sequence[str], limit: float | None = None) -> float:
  async def ask(client: Any, number: int) -> int:
    messages = [{"role": "user", "content": f"{questions[number]} Explain each step."}]
    options = {"max_tokens": _NEW_TOKENS, "temperature": 1.0}
    reply = await client.chat.completions.create(model=model, messages=messages, **options)
    return int(reply.usage.completion_tokens)

  return asyncio.run(asyncio.wait_for(_from_clients(url, len(questions), ask), limit))


def _speed(ours: str, model: str, questions: Sequence[str]) -> None:
  peer = [str(Path(sys.executable).with_name("transformers")), "serve", model, "--device=cpu"]
  trials, limit = dict[str, float | None](), None
  stored = json.loads(file.read_text()) if (file := RESULTS / "serving.json").exists() else {}
  trials |= stored["peer_trials"] if stored.get("hardware") == hardware() else {}
  for flags in () if trials else _PEER_FLAGS:  # A trial is stopped once it is slower than the best.
    with _server([*peer, *flags.split()]) as (url, _), contextlib.suppress(TimeoutError):
      trials[flags] = None
      _rate(url, model, questions[-1:], limit)
      started = time.perf_counter()
      trials[flags] = _rate(url, model, questions[:_CLIENTS], limit)
      limit = time.perf_counter() - started
  fastest = max(trials, key=lambda flags: trials[flags] or 0)
  rates: dict[str, list[float]] = {"rl4reason": [], "transformers": []}
  with _server([*peer, *fastest.split()]) as (theirs, _):
    for _ in range(2):  # Ours compiles for each size of batch.
      _rate(ours, model, questions[-_REQUESTS:])
    _rate(theirs, model, questions[-1:])
    for number in range(1, 1 + _ROUNDS):
      for who, url in zip(rates, (ours, theirs), strict=True):
        rates[who].append(_rate(url, model, questions[number * _REQUESTS :][:_REQUESTS]))
  ratios = [round(a / b, 2) for a, b in zip(*rates.values(), strict=True)]
  figures = {"clients": _CLIENTS, "new_tokens": _NEW_TOKENS, "peer_trials": trials, "peer": fastest}
  figures |= {
    "tokens_per_second": rates,
    "speedup": {"median": statistics.median(ratios), "rounds": ratios},
  }
  record("serving", "make bench-serving", figures)


def _memory(url: str, pid: int, questions: Sequence[str]) -> None:
  gibs: list[float] = []

  async def ask(client: Any, number: int) -> int:
    rng = random.Random(number)
    if number % (_MIXED // 10) == _MIXED // 10 - 1:
      found = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
      gibs.append(round(int(found[0]) / 2**20, 2))
    text = rng.choice(questions)[: rng.choice([20, 60, 200])]
    options: dict[str, Any] = {
      "model": "",
      "max_tokens": rng.choice([1, 4, 12]),
      "temperature": rng.choice([0, 1]),
    }
    kind = rng.choice(
      [*["chat", "stream", "text"] * 4, "leave", "leave", "bad", "bad", "several", "echo"]
    )
    if kind in ("text", "echo"):
      await client.completions.create(**options, prompt=text, logprobs=2, echo=kind == "echo")
      return 1
    options["messages"] = [{"role": "user", "content": text}]
    if kind == "bad":
      with contextlib.suppress(openai.BadRequestError):
        await client.chat.completions.create(**options, n=-1)
        raise RuntimeError("A bad request was answered.")
    elif kind in ("stream", "leave"):
      options["max_tokens"] += 4000 * (kind == "leave")
      async with await client.chat.completions.create(**options, stream=True) as stream:
        async for _ in stream:
          if kind == "leave":
            break
    else:
      await client.chat.completions.create(**options, n=3 if kind == "several" else 1, top_p=0.9)
    return 1

  rate = asyncio.run(_from_clients(url, _MIXED, ask))
  record(
    "serving_memory", "make bench-serving", {"requests": _MIXED, "a_second": rate, "gib": gibs}
  )


def _lm_eval(url: str, model: str, folder: Path) -> None:
  """Runs a task of each kind through `local-completions`, and through lm-eval's own `hf`."""
  examples = rl4reason.load_examples("expressions:test")[:16]
  rows = [
    {"q": x.question, "options": [f" {x.solution}", " 1 + 1"], "a": x.solution} for x in examples
  ]
  (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
  shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")}}
  shared |= {"test_split": "train", "doc_to_text": "# {{q}}\nanswer =", "target_delimiter": ""}
  tasks: dict[str, dict[str, Any]] = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": 0},
    "write": {
      "doc_to_target": "a",
      "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
    },
  }
  for name, task in tasks.items():
    (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
  backends = {
    "local-completions": f"model={model},base_url={url}/completions,num_concurrent=8",
    "hf": f"pretrained={model},dtype=float32",
  }
  found: dict[str, dict[str, list[Any]]] = {name: {} for name in tasks}
  for backend, settings in backends.items():
    command = [
      ROOT / ".venv/peers/trl/bin/lm-eval",
      f"--model={backend}",
      f"--model_args={settings}",
    ]
    command += ["--tasks=choose,write", f"--include_path={folder}", "--device=cpu", "--log_samples"]
    subprocess.run(
      [*map(str, command), f"--output_path={folder / backend}"],
      env=os.environ | _OFFLINE,
      check=True,
    )
    for name in tasks:
      (path,) = (folder / backend).rglob(f"samples_{name}_*.jsonl")
      found[name][backend] = [x for line in path.open() for x in json.loads(line)["filtered_resps"]]
  scores, texts = (list(zip(*found[name].values(), strict=True)) for name in tasks)
  figures = {
    "loglikelihoods": len(scores),
    "largest_difference": max(abs(float(a[0]) - float(b[0])) for a, b in scores),
    "texts": len(texts),
    "equal_texts": sum(a == b for a, b in texts),
  }
  record("serving_lm_eval", "make bench-serving", figures)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("parts", nargs="*", default=["speed", "lm-eval", "memory"])
  parts = parser.parse_args().parts
  model = huggingface_hub.snapshot_download(
    _MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]
  )
  questions = [x.question for x in rl4reason.load_examples("expressions:train")[:512]]
  with _server([sys.executable, "-m", "rl4reason", "serve", f"--model-path={model}"]) as (url, pid):
    if "speed" in parts:
      _speed(url, model, questions)
    if "lm-eval" in parts:
      with tempfile.TemporaryDirectory() as folder:
        _lm_eval(url, model, Path(folder))
    if "memory" in parts:
      _memory(url, pid, questions)


if __name__ == "__main__":
  main()
