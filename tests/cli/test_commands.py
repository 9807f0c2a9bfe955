import json
import subprocess
import sys

import pytest
import transformers

from rl4reason.cli import generate, main

TINY = ["train", "--config=grpo_tiny", "--config.mesh.fsdp=1"]


def test_train_generate_and_export(run, tmp_path):
  workdir, output = tmp_path / "my run", tmp_path / "hf"
  status, out, err = run(*TINY, "--workdir", workdir)
  results = json.loads((workdir / "results.json").read_text())
  assert status == 0 and f"{results['accuracy_after']:.1%}  after" in out
  assert results["accuracy_after"] > results["accuracy_before"] + 0.4
  assert "step 60/60" in err and "left, reward" in err and "Sample: " in err

  sample = results["samples_after"][0]
  ask = ["generate", f"--prompt={sample['question']}", "--max_tokens", 2]
  assert run(*ask, f"--model-path={workdir}")[:2] == (0, sample["response"] + "\n")
  assert run("export", f"--workdir={workdir}", f"--output={output}")[0] == 0
  assert run(*ask, f"--model_path={output}")[:2] == (0, sample["response"] + "\n")
  chat = transformers.pipeline("text-generation", output, device="cpu")
  reply = chat([{"role": "user", "content": sample["question"]}], max_new_tokens=2, do_sample=False)
  assert reply[0]["generated_text"][-1]["content"] == sample["response"]

  status, _, err = run("export", f"--workdir={workdir}", f"--output={output}")
  assert status == 1 and "not an empty folder" in err
  status, _, err = run(*TINY, f"--workdir={output}")
  assert status == 1 and "would overwrite its config.json" in err


@pytest.mark.parametrize(
  ("args", "message"),
  [
    (["trian"], "Did you mean 'train'"),
    (["train"], "Give --config.model.path=MODEL and --config.data.train=FILE"),
    (["train", "--config=grpo_tini"], "Did you mean 'grpo_tiny'"),
    (["train", "--config=missing.py"], "missing.py does not exist"),
    ([*TINY, "--wrokdir=x"], "Did you mean '--workdir'"),
    ([*TINY, "--config.steps"], "needs a value"),
    ([*TINY, "--workdir", "--config.steps=1"], "--workdir needs a value"),
    ([*TINY, "--flagfile=missing.flags"], "missing.flags"),
    (["generate", "--config.steps=1"], "no flag '--config.steps'"),
    (["robo2vlm", "--noassume-success=true"], "does not take an argument"),
    ([*TINY, "--config.steps=-1"], "steps must be"),
    ([*TINY, "--workdir=s3://bucket/run"], "Give a local folder, or gs://"),
    (["train", "--config=grpo_gsm8k"], "--config.data.train="),
    (["generate", "hello"], "Unexpected argument 'hello'"),
    (["generate", "--model-path=./nowhere", "--prompt=x"], "no model folder ./nowhere"),
    (["generate", "--model-path=x", "--prompt=x", "--max-tokens=0"], "max-tokens"),
    (["export", "--workdir=nowhere", "--output=out"], "not a workdir"),
  ],
)
def test_a_mistake_gets_a_short_message(run, tmp_path, monkeypatch, args, message):
  monkeypatch.chdir(tmp_path)
  status, out, err = run(*args)
  assert (status, out) == (1, "") and message in err and err.count("\n") == 1
  assert not list(tmp_path.iterdir())


def test_help_shows_a_commands_own_flags_without_loading_jax():
  code = "import sys, rl4reason.cli.main as m; m.main(['export', '--help']); print(*sys.modules)"
  out = subprocess.run(
    [sys.executable, "-c", code], capture_output=True, text=True, check=True
  ).stdout
  assert "--output" in out and "--prompt" not in out and "jax" not in out.split()


@pytest.mark.parametrize("command", main._COMMANDS)
def test_help_has_an_example(run, command):
  status, out, _ = run(command, "--help")
  assert status == 0 and f"\n  rl4reason {command} " in out


def test_configs_are_listed_and_shown(run):
  lines = run("configs")[1].splitlines()
  assert len(lines) > 40 and all(len(line.split()) > 3 for line in lines)
  shown = json.loads(run("configs", "--config=grpo_tiny", "--config.objective=dapo")[1])
  assert (shown["steps"], shown["objective"]["clip_high"]) == (60, 0.28)


def test_a_flagfile_is_read_and_later_flags_override_it(run, tmp_path):
  lines = "# Mine", "--config=grpo_tiny", "--config.steps=7", "--config.prompts-per-step=3"
  (path := tmp_path / "my.flags").write_text("\n".join(lines))
  shown = json.loads(run("configs", f"--flagfile={path}", "--config.steps", 9)[1])
  assert (shown["steps"], shown["prompts_per_step"]) == (9, 3)


@pytest.mark.parametrize(
  ("given", "expected"),
  [
    ([], None),
    (["--lower-is-better"], True),
    (["--nolower_is_better"], False),
    (["--lower-is-better=false"], False),
  ],
)
def test_a_boolean_flag_needs_no_value(run, monkeypatch, given, expected):
  monkeypatch.setattr("rl4reason.run_ml_master", lambda config, workdir: config.lower_is_better)
  assert json.loads(run("ml-master", *given, "--task=t", "--workdir=w")[1]) is expected


def test_offline_without_a_cached_model_says_what_to_do(run, tmp_path, monkeypatch):
  monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
  monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
  status, _, err = run("train", "--config=grpo_quickstart", f"--workdir={tmp_path}/run")
  assert status == 1 and "hf download HuggingFaceTB/SmolLM2" in err and "grpo_tiny" in err


def test_output_cannot_drive_a_terminal():
  assert generate._printable("é\x1b[2J\n\t\x9b") == "é\\x1b[2J\n\t\\x9b"
