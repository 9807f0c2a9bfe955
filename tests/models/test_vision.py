"""Vision-language models, against transformers itself."""

import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import transformers
from PIL import Image

import rl4reason
from rl4reason import Example, UserError
from rl4reason.models.hf.config import read_architecture
from rl4reason.models.hub import HF_CONFIGS
from rl4reason.models.model import write_folder
from rl4reason.models.vision import encoder
from rl4reason.models.weights import abstract_params, init_lora
from rl4reason.rollouts.config import PromptConfig
from rl4reason.sampling.prompts import Prompter
from tests import seeing, shared, tiny

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES = [seeing.noise(50, 31), seeing.noise(9, 23, 1)]


@pytest.fixture(scope="module", params=seeing.FAMILIES)
def folder(request, tmp_path_factory):
  return seeing.save_random(tmp_path_factory.mktemp(request.param), request.param)


def ours(model, question="1 <image> 23<image>4", images=IMAGES):
  group = Prompter(model.tokenizer, PromptConfig()).start(Example(question, "", images=images))
  return group.prompt, seeing.our_logits(model, group.prompt, group.images)


def test_logits_match(folder):
  ids, logits = ours(rl4reason.load_model(folder, tiny.mesh()))
  np.testing.assert_allclose(logits, seeing.their_logits(folder, ids, IMAGES), atol=1e-4)


def test_an_export_has_the_adapters_and_the_limit_on_images(folder, tmp_path):
  model = rl4reason.load_model(folder, tiny.mesh(), image_tokens=6)
  lora = init_lora(model.decoder.arch, model.mesh, 2, jax.random.key(0))
  assert set(lora) == {"layers", "vision"}
  adapted = model.with_variables(lora=jax.tree.map(lambda x: x + 0.05, lora))
  write_folder(adapted, tmp_path)
  ids, logits = ours(adapted)
  assert 2 < (ids < 0).sum() <= 12
  np.testing.assert_allclose(logits, seeing.their_logits(tmp_path, ids, IMAGES), atol=2e-4)


def test_images_of_any_shape_are_cut_as_transformers_cuts_them(folder):
  processor = rl4reason.load_model(folder, tiny.mesh()).tokenizer.processor
  tiled, rng = processor.vision.family == "idefics3", np.random.default_rng(0)
  kind = transformers.Idefics3ImageProcessorPil if tiled else transformers.Qwen2VLImageProcessorPil
  theirs = kind.from_pretrained(folder, do_rescale=False, do_normalize=False)
  for size in [(1, 1), (32, 32), (3, 90), *rng.integers(2, 120, (40, 2)).tolist()]:
    pixels = np.array(theirs([seeing.noise(*size)], return_tensors="np")["pixel_values"])
    cut = processor.patches(seeing.noise(*size))
    assert cut.size * (1 if tiled else 2) == pixels.size
    assert cut.sum() * (1 if tiled else 2) == pixels.sum(dtype=float)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["_PATCHES_AT_ONCE", "_MOST_QUERIES", "_MOST_SCORES_ON_CPU"])
def test_large_images_are_encoded_in_parts_with_the_same_result(folder, monkeypatch, limit):
  model = rl4reason.load_model(folder, tiny.mesh())
  expected = ours(model)[1]
  monkeypatch.setattr(encoder, limit, 8)
  jax.clear_caches()
  np.testing.assert_allclose(ours(model)[1], expected, atol=1e-4)
  jax.clear_caches()


def test_an_unsupported_encoder_is_refused(folder, tmp_path):
  copy = shutil.copytree(folder, tmp_path / "copy")
  (copy / "preprocessor_config.json").unlink()
  with pytest.raises(UserError, match=r"no preprocessor_config\.json"):
    rl4reason.load_model(copy, tiny.mesh())
  config = json.loads((copy / "config.json").read_text())
  config["vision_config"]["hidden_act"] = "relu"
  with pytest.raises(UserError, match="hidden_act='relu'"):
    read_architecture(config, "")


def test_the_published_qwen_has_its_published_size():
  arch = read_architecture(HF_CONFIGS["Qwen/Qwen2.5-VL-7B-Instruct"], "")
  assert sum(x.size for x in jax.tree.leaves(abstract_params(arch, tiny.mesh()))) == 8_292_166_656


@pytest.mark.slow
@shared.needed
@pytest.mark.parametrize(("tokens", "photos"), [(64, 2), (None, 1)])
def test_smolvlm_matches_on_photographs(tokens, photos):
  paths = sorted((shared.DATA / "vision/coco16/train_2017_small").glob("*.jpg"))[:photos]
  model = rl4reason.load_model(SMOLVLM, tiny.mesh(), dtype="float32", image_tokens=tokens)
  ids, logits = ours(model, "What is here?", paths)
  folder = huggingface_hub.snapshot_download(SMOLVLM, allow_patterns=["config.json"])
  images, options = list(map(Image.open, paths)), {"do_image_splitting": tokens is None}
  processor = transformers.Idefics3Processor(
    transformers.Idefics3ImageProcessorPil.from_pretrained(folder, **options),
    model.tokenizer.hf,
    image_seq_len=64,
  )
  parts = [{"type": "image"}] * photos + [{"type": "text", "text": "What is here?"}]
  text = model.tokenizer.hf.apply_chat_template(
    [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
  )
  assert np.where(ids < 0, 49190, ids).tolist() == processor(text=text, images=images).input_ids[0]
  gap = np.abs(logits - seeing.their_logits(folder, ids, images, **options)).max()
  print(f"{len(ids)} tokens; the logits differ by at most {gap:.1e}")
  assert gap < 1e-3
