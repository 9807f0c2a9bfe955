"""The whole path of a model, against llama.cpp's server and a model too small to be of use."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch

from rl4reason.workdirs.jsonl import read_rows

pytestmark = [
  pytest.mark.slow,
  pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed"),
]


def write_gguf(path):
  gguf = pytest.importorskip("gguf")
  name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
  folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
  vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
  file = gguf.GGUFWriter(path, "llama")
  sizes = {"context_length": 8192, "embedding_length": 576, "feed_forward_length": 1536}
  sizes |= {"block_count": 30, "head_count": 9, "head_count_kv": 3, "rope_freq_base": 1e5}
  sizes |= {"layer_norm_rms_eps": 1e-5, "tokenizer_model": "gpt2", "tokenizer_pre": "smollm"}
  sizes |= {
    "token_list": sorted(vocab, key=vocab.get),
    "token_types": [3] * 17 + [1] * (len(vocab) - 17),
  }
  for key, value in sizes.items():
    getattr(file, f"add_{key}")(value)
  gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(file)
  names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
  for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
    x = tensor.float().numpy()
    if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbouring features together.
      x = x.reshape(-1, 2, 32, 576).swapaxes(1, 2).reshape(x.shape)
    file.add_tensor(names.get_name(name, [".weight"]), x)
  file.write_header_to_file()
  file.write_kv_data_to_file()
  file.write_tensors_to_file()
  file.close()


@pytest.fixture
def url(tmp_path, monkeypatch):
  monkeypatch.setenv("no_proxy", "127.0.0.1")
  monkeypatch.setenv("MKL_NUM_THREADS", "1")
  write_gguf(tmp_path / "model.gguf")
  with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
  command = [
    "llama-server",
    "-m",
    tmp_path / "model.gguf",
    "--host",
    "127.0.0.1",
    "--port",
    str(port),
  ]
  with subprocess.Popen(
    [*command, "-c", "4096", "-np", "1", "-t", "1"], stderr=subprocess.DEVNULL
  ) as server:
    try:
      while not is_up(f"http://127.0.0.1:{port}/health"):
        assert server.poll() is None
        time.sleep(0.2)
      yield f"http://127.0.0.1:{port}/v1"
    finally:
      server.kill()


def is_up(url):
  try:
    return urllib.request.urlopen(url, timeout=5).close() is None
  except OSError:
    return False


def test_a_useless_model_spends_the_budget_and_breaks_nothing(run, url, tmp_path):
  (tmp_path / "table.csv").write_text("x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(60)))
  flags = [f"--task={tmp_path}/table.csv", "--target=y", f"--workdir={tmp_path}/run", "--nodes=2"]
  status, _, err = run(
    "ml-master", *flags, f"--server-url={url}", "--model-path=m", "--max-tokens=12"
  )
  rows = read_rows(tmp_path / "run/journal.jsonl")
  print([(row["tokens"], row.get("fault")) for row in rows])
  assert status == 1 and "None of 2 attempts gave a working script" in err
  assert len(rows) == 2 and all(row["tokens"] > 0 for row in rows)
  assert (tmp_path / "run/tree.html").exists()
