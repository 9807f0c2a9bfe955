"""A ray-cast robot scene with known geometry, stored as LeRobot does."""

import io
import json
import random

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.spatial.transform import Rotation

WIDTH, HEIGHT, FPS = 160, 120, 10
INTRINSICS = [[150, 0, 80], [0, 150, 60], [0, 0, 1]]
POSES = {"front": [0, -0.6, 0.7, -2.4, 0, 0], "side": [0.7, 0, 0.7, -2.3, 0, np.pi / 2]}
GRIPPER, CUBE, POST = (255, 255, 255), (200, 110, 40), (0, 150, 150)
CLOSURE = np.interp(range(48), [0, 19, 24, 33, 38, 47], [0, 0, 0.7, 0.7, 0, 0])
FLAGS = ("--gripper-open=0", "--gripper-closed=1", "--assume-success=true", "--workers=1")


def balls(episode, step):
  """Centres and radii by colour. The gripper starts behind a post, rises, and then reaches."""
  rng = random.Random(episode)
  side, y = rng.choice([-1, 1]), rng.uniform(-0.05, 0.05)
  cube, start = (0.15 * side, y, 0.03), (-0.2 * side, y, 0.05)
  way = [
    start,
    (-0.2 * side, y, 0.35),
    cube,
    cube,
    (0, -0.15, 0.1),
    (0, -0.15, 0.1),
    (0, -0.1, 0.3),
  ]
  times = [0, 10, 19, 24, 33, 38, 47]
  gripper, held = (
    np.array([np.interp(t, times, x) for x in np.transpose(way)])
    for t in (step, np.clip(step, 24, 33))
  )
  return {
    GRIPPER: (gripper, 0.035),
    CUBE: (held, 0.025),
    POST: (np.array([-0.03 * side, y, 0.03]), 0.07),
  }


def render(camera, episode, step):
  """Colours, and depths in metres."""
  origin, turn = np.array(POSES[camera][:3]), Rotation.from_euler("xyz", POSES[camera][3:])
  columns, rows = np.meshgrid(np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5)
  rays = np.stack([columns, rows, np.ones_like(rows)], -1) @ np.linalg.inv(INTRINSICS).T
  rays = rays @ turn.as_matrix().T
  depth, colours = -origin[2] / rays[..., 2], np.full((HEIGHT, WIDTH, 3), 90, np.uint8)
  for colour, (centre, radius) in balls(episode, step).items():
    a, b = (rays**2).sum(-1), rays @ (centre - origin)
    square = b**2 - a * (((centre - origin) ** 2).sum() - radius**2)
    hit = np.where(square > 0, (b - np.sqrt(np.abs(square))) / a, np.inf)
    colours[hit < depth], depth = colour, np.minimum(hit, depth)
  return colours, depth


def write(root, episodes, version="v2.1"):
  """The front camera is a video with depth, and the side camera a column of images."""
  many = version.startswith("v3")
  names = "chunk-{chunk_index:03d}/file-{file_index:03d}" if many else "episode_{episode_index:06d}"
  features = {"observation.state": {"dtype": "float32", "names": ["x", "y", "z", "gripper"]}}
  features |= {f"observation.{x}": {"dtype": "image"} for x in ("images.side", "depth.front")}
  info = {"codebase_version": version, "fps": FPS, "chunks_size": 1000, "robot_type": "ball"}
  info |= {"data_path": f"data/{names}.parquet", "video_path": f"videos/{{video_key}}/{names}.mp4"}
  info["features"] = features | {(key := "observation.images.front"): {"dtype": "video"}}
  _made(root / "meta/info.json").write_text(json.dumps(info))
  listed, places = [], {"chunk_index": 0, "file_index": 0}
  for group in [range(episodes)] if many else [[x] for x in range(episodes)]:
    values = {"episode_index": group[0], "video_key": key, **places}
    rows = [_row(episode, step) for episode in group for step in range(len(CLOSURE))]
    _film(_made(root / info["video_path"].format(**values)), [row.pop("front") for row in rows])
    pq.write_table(pa.Table.from_pylist(rows), _made(root / info["data_path"].format(**values)))
    for episode in group:
      listed.append({"episode_index": episode, "tasks": [f"Put the cube {episode} on the table"]})
      if many:
        listed[-1] |= {f"{x}/{y}": 0 for x in ("data", f"videos/{key}") for y in places}
        listed[-1][f"videos/{key}/from_timestamp"] = episode * len(CLOSURE) / FPS
  if many:
    pq.write_table(
      pa.Table.from_pylist(listed), _made(root / "meta/episodes/chunk-000/file-000.parquet")
    )
  else:
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
  cameras = {name: {"pose": pose, "intrinsics": INTRINSICS} for name, pose in POSES.items()}
  (root / "calibration.json").write_text(json.dumps({"*": cameras}))
  return root


def _row(episode, step):
  front, depth = render("front", episode, step)
  return {
    "observation.state": [*balls(episode, step)[GRIPPER][0], CLOSURE[step]],
    "observation.images.side": _png(render("side", episode, step)[0]),
    "observation.depth.front": _png((1000 * depth).astype(np.uint16)),
    "front": front,
    "timestamp": step / FPS,
    "frame_index": step,
    "episode_index": episode,
  }


def _png(pixels):
  Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
  return {"bytes": file.getvalue(), "path": None}


def _film(path, frames):
  with av.open(str(path), "w") as container:
    stream = container.add_stream("mpeg4", FPS, width=WIDTH, height=HEIGHT, bit_rate=10**7)
    for frame in frames:
      container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
    container.mux(stream.encode())


def _made(path):
  path.parent.mkdir(parents=True, exist_ok=True)
  return path
