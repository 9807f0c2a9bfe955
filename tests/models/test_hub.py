"""What a download tells the Hugging Face Hub."""

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from rl4reason.models import hub


def test_a_download_from_python_sends_no_telemetry(monkeypatch, tmp_path):
  agents = []

  def download(*args, **kwargs):
    agents.append(build_hf_headers()["user-agent"] if constants.HF_HUB_DISABLE_TELEMETRY else None)
    return tmp_path / "config.json"

  monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)  # As outside the command line.
  monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
  assert hub.download_config("some/model") == tmp_path
  assert agents[0] and "torch" not in agents[0]
