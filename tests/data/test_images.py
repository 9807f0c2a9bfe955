import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

import rl4reason
from rl4reason import Dataset, Example, UserError
from rl4reason.data.images import Picture, as_picture
from rl4reason.workdirs.identity import data_digest
from tests import shared

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
PLAIN = Image.fromarray(GREY).convert("RGB")


def saved(image, form="PNG", **options):
  image.save(file := io.BytesIO(), form, **options)
  return file.getvalue()


def turned():
  exif = Image.Exif()
  exif[0x0112] = 6
  return saved(PLAIN.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
  "source",
  [
    *(saved(PLAIN.convert(mode)) for mode in ("L", "LA", "RGBA")),
    saved(PLAIN.convert("L").convert("P")),
    saved(PLAIN.convert("CMYK"), "TIFF"),
    saved(Image.fromarray(GREY.astype(np.uint16) * 257)),
    saved(PLAIN, "WEBP", lossless=True),
    turned(),
    Image.open(io.BytesIO(turned())),
    {"bytes": saved(PLAIN), "path": "gone.png"},
    GREY,
    GREY[..., None],
  ],
  ids=lambda _: "",
)
def test_an_image_reads_the_same_however_it_was_saved(source):
  picture = as_picture(source)
  assert picture.size == (6, 4) and picture.load().mode == "RGB"
  np.testing.assert_array_equal(picture.load(), PLAIN)


def test_what_is_transparent_is_white():
  for image in (Image.new("RGBA", (2, 2)), saved(Image.new("P", (2, 2)), transparency=0)):
    assert np.min(as_picture(image).load()) == 255


@pytest.mark.parametrize(
  ("data", "message"),
  [
    (b"", "is no image"),
    (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is no image"),
    (saved(Image.effect_noise((64, 64), 50), "JPEG")[:-900], "damaged"),
    (saved(Image.effect_noise((64, 64), 50))[:-900], "damaged"),
    (b"P5 9000 9000 255 ", "9000 x 9000. Scale it down"),
    (b"P5 90000 90000 255 ", "Scale it down"),
    (saved(Image.new("L", (402, 2))), "200 times as long"),
  ],
  ids=lambda _: "",
)
def test_a_bad_image_is_refused_when_its_row_is_read(tmp_path, data, message):
  (tmp_path / "a.jpg").write_bytes(data)
  (tmp_path / "rows.csv").write_text("question,answer,image\nWhat?,1,a.jpg\n")
  with pytest.raises(UserError, match=rf"line 2: .*a\.jpg .*{message}"):
    rl4reason.load_examples(tmp_path / "rows.csv")
  assert not rl4reason.load_examples(Dataset(tmp_path / "rows.csv", images_field=""))[0].images


def shape_of(message):
  return [part.size[0] if isinstance(part, Picture) else part for part in message]


@pytest.mark.parametrize(
  ("question", "expected"),
  [
    ("a", [1, 2, "a"]),
    ("a<image>b<image><image>", ["a", 1, "b", 2]),
    ("<image2> or <image 1>?<image3>", [2, " or ", 1, "?"]),
    ("a<image1>", [2, "a", 1]),
  ],
)
def test_markers_place_images(question, expected):
  images = [Image.new("L", (n, 1)) for n in (1, 2)]
  assert shape_of(Example(question, "", images=images).message()) == expected


def test_one_question_on_two_images_is_two_problems():
  a, b = (Example("?", "1", images=[image]) for image in (GREY, GREY + 1))
  assert a.fingerprint() != b.fingerprint() and data_digest([a]) != data_digest([b])
  assert Example("?", "1", extra=a.details()).fingerprint() == a.fingerprint()


def test_vilasrs_three_layouts(tmp_path):
  for n in (1, 2, 3):
    Image.new("L", (n, 1)).save(tmp_path / f"{n}.png")
  said = ["Draw.", "<image><image>Where?", "first", "<image>Go on.", "<answer> B </answer>"]
  roles = ["system", "user", "assistant", "user", "assistant"]
  chat = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
  rows = [
    {"conversations": chat, "images": ["1.png", "2.png", "3.png"]},
    {"question": "Far?", "answer": "2.5", "image_path": ["2.png"], "data_type": "video"},
    {"question": "?", "options": ["A. in", "B. out"], "answer": "B", "image_path": "3.png"}
    | {"problem_type": "multiple choice", "original_question_type": "route"},
  ]
  (path := tmp_path / "rows.json").write_text(json.dumps(rows))
  sft, rl, test = rl4reason.load_examples(path)
  assert shape_of(sft.message()) == [3, "Go on."] and shape_of(sft.history[1].parts())[:2] == [1, 2]
  sft = sft.from_first_turn()
  assert (shape_of(sft.message()), sft.answer, sft.solution) == ([1, 2, "Where?"], "B", said[-1])
  assert [(x.text, shape_of(x.reply)) for x in sft.earlier_turns] == [("first", [3, "Go on."])]
  assert (shape_of(rl.message()), rl.subject) == ([2, "Far?"], "video")
  assert (test.options, test.subject) == ({"A": "in", "B": "out"}, "route")
  path.write_text(json.dumps([rows[0] | {"images": ["1.png"]}]))
  with pytest.raises(UserError, match="marks 3 images, and the row has 1"):
    rl4reason.load_examples(path)


def test_images_inside_parquet(tmp_path):
  row = {"question": "?", "answer": "1", "image": {"bytes": saved(PLAIN), "path": None}}
  pa.parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
  (example,) = rl4reason.load_examples(tmp_path / "rows.parquet")
  np.testing.assert_array_equal(example.images[0].load(), PLAIN)


@shared.needed
def test_mathvision():
  examples = rl4reason.load_examples(shared.DATA / "vision/mathvision/testmini_first60.jsonl")
  assert [len(x.images) for x in examples] == [1] * 60
  assert not any(
    "<image" in part for x in examples for part in x.message() if isinstance(part, str)
  )
