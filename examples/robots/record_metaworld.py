"""Records Meta-World's scripted experts as a LeRobot data set, for `rl4reason robo2vlm`.

  pip install metaworld 'rl4reason[robot]'
  apt install libosmesa6
  MUJOCO_GL=osmesa python examples/robots/record_metaworld.py runs/metaworld

Each episode has two cameras with depth, and calibration.json has their poses. The test split holds
tasks that the training split never shows. simulator/ keeps the true state, for checking answers.
"""

import argparse
import functools
import io
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import metaworld
import mujoco
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from metaworld.policies import ENV_POLICY_MAP
from PIL import Image
from scipy.spatial.transform import Rotation

TASKS = {
  "train": {
    "pick-place": "Lift the puck to the white mark",
    "pick-place-wall": "Carry the puck over the wall",
    "push": "Slide the puck to the white mark",
    "push-wall": "Slide the puck around the wall",
    "bin-picking": "Move the cube to the other bin",
    "shelf-place": "Put the block on the shelf",
    "assembly": "Put the ring on the peg",
    "disassemble": "Take the ring off the peg",
    "sweep": "Sweep the block to the edge of the table",
    "coffee-push": "Put the mug under the machine",
    "hammer": "Swing the hammer at the nail",
    "stick-push": "Push the stick into the thermos",
  },
  "test": {
    "box-close": "Put the lid on the box",
    "peg-insert-side": "Insert the peg into the hole",
    "coffee-pull": "Pull the mug from the machine",
    "push-back": "Slide the block towards the robot",
  },
}
# Letting go would undo these tasks, so their episodes end with the object in the gripper.
_HELD = (
  *("pick-place", "pick-place-wall", "disassemble", "shelf-place"),
  *("peg-insert-side", "hammer", "stick-push"),
)
# Where two of the scene's cameras are moved to, in metres. Both look at the middle of the table.
CAMERAS = {"left": ("corner", (-0.65, 0.2, 0.55)), "right": ("corner2", (0.7, 0.35, 0.5))}
HEIGHT, WIDTH, FIELD_OF_VIEW = 240, 320, 45.0
_FPS, _STEPS_PER_FRAME, _MOST_STEPS, _LAST_STEPS = 20, 4, 300, 32
# Where there is a wall, the hand goes behind it by these points. The episode starts there, with the
# way to the object blocked, and retraces them.
_DETOUR = ((0.05, 0.6, 0.25), (0.1, 0.86, 0.25), (0.1, 0.86, 0.07))
_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_CHUNK = 1000


def camera_axes(place: Any) -> np.ndarray:
  """Returns a matrix whose columns are a camera's right, down and forward directions."""
  forward = np.subtract((0, 0.68, 0.1), place)
  right = np.cross(forward, (0, 0, 1))
  axes = np.stack([right, np.cross(forward, right), forward], 1)
  return axes / np.linalg.norm(axes, axis=0)


@functools.cache
def simulator(task: str) -> tuple[Any, list[Any]]:
  """Returns a task's environment with our cameras, and its 50 arrangements of the objects."""
  benchmark = metaworld.MT1(f"{task}-v3", seed=0)
  env = benchmark.train_classes[f"{task}-v3"]()
  env.model.vis.quality.offsamples = 0  # Multisampling is slow in software, and blurs depth.
  if (goal := mujoco.mj_name2id(env.model, mujoco.mjtObj.mjOBJ_SITE, "goal")) >= 0:
    env.model.site_rgba[goal, :3] = 1  # The questions' own dots have the other colours.
  for name, place in CAMERAS.values():
    camera = env.model.camera(name)
    # MuJoCo's cameras look backwards along z, with y up.
    turn = Rotation.from_matrix(camera_axes(place) * (1, -1, -1))
    camera.pos, camera.quat, camera.fovy = place, turn.as_quat(scalar_first=True), FIELD_OF_VIEW
  return env, benchmark.train_tasks


def play(task: str, arrangement: int) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
  """Yields each frame's observation, its action, and whether the task is done at that moment."""
  (env, arrangements), expert = simulator(task), ENV_POLICY_MAP[f"{task}-v3"]()
  env.set_task(arrangements[arrangement])
  seen, is_done, since_done = env.reset()[0], False, 0
  detour = list(_DETOUR) if task.endswith("-wall") else []
  for place in detour:
    for _ in range(40):
      seen = env.step(_towards(place, seen))[0]
  for step in range(_MOST_STEPS):
    action = expert.get_action(seen).clip(-1, 1)
    if detour and np.linalg.norm(detour[-1] - seen[:3]) < 0.04:
      detour.pop()
    if detour:
      action = _towards(detour[-1], seen)
    if since_done > 8 and task not in _HELD:  # It lets go, and then lifts its hand away.
      action = np.array([0, 0, since_done > 20, -1], np.float32)
    if step % _STEPS_PER_FRAME == 0:
      yield seen, action, is_done
    seen, *_, info = env.step(action)
    is_done = bool(info["success"])
    since_done += is_done or since_done > 0
    if since_done > _LAST_STEPS:
      return


def _towards(place: Any, seen: np.ndarray) -> np.ndarray:
  """Returns the action that moves the open gripper towards a place."""
  return np.append(10 * (place - seen[:3]), -1).clip(-1, 1)


def record(root: Path, index: int, task: str, task_index: int, arrangement: int) -> int:
  """Writes one episode's table, videos and true state, and returns its number of frames."""
  env = simulator(task)[0]
  rows, states, films = [], [], {name: list[np.ndarray]() for name in CAMERAS}
  with mujoco.Renderer(env.model, HEIGHT, WIDTH) as renderer:
    for frame, (seen, action, is_done) in enumerate(play(task, arrangement)):
      row = {"observation.state": [*env.tcp_center, seen[3]], "action": action.tolist()}
      for name, (camera, _) in CAMERAS.items():
        picture, row[f"observation.depth.{name}"] = _shoot(renderer, env.data, camera)
        films[name].append(picture)
      numbers = {"episode_index": index, "frame_index": frame, "task_index": task_index}
      rows.append(row | numbers | {"timestamp": frame / _FPS, "next.success": is_done})
      states.append((env.data.qpos.copy(), seen[4:7], action[3] > 0, is_done))

  def path(pattern: str, key: str = "") -> Path:
    file = root / pattern.format(episode_chunk=index // _CHUNK, episode_index=index, video_key=key)
    file.parent.mkdir(parents=True, exist_ok=True)
    return file

  pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path(_DATA))
  for name, pictures in films.items():
    _write_video(path(_VIDEO, f"observation.images.{name}"), pictures)
  qpos, objects, closes, done = zip(*states, strict=True)
  np.savez(
    path("simulator/{episode_index}.npz"),
    task=task, bodies=env.model.body_pos, qpos=qpos, objects=objects, closes=closes, done=done,
  )  # fmt: skip
  return len(rows)


def _shoot(renderer: Any, data: Any, camera: str) -> tuple[np.ndarray, Any]:
  """Returns a camera's picture, and its depth in millimetres as a PNG for a table's cell."""
  renderer.update_scene(data, camera)
  for slow in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
    renderer.scene.flags[slow] = False
  picture = renderer.render()
  renderer.enable_depth_rendering()
  depth = np.uint16(np.minimum(renderer.render(), 60) * 1000)
  renderer.disable_depth_rendering()
  Image.fromarray(depth).save(file := io.BytesIO(), "PNG", compress_level=1)
  return picture, {"bytes": file.getvalue(), "path": None}


def _write_video(path: Path, pictures: list[np.ndarray]) -> None:
  with av.open(path, "w") as container:
    options = {"crf": "20", "preset": "veryfast"}
    stream = container.add_stream("libx264", _FPS, options, width=WIDTH, height=HEIGHT)
    for picture in pictures:
      container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
    container.mux(stream.encode())


def _describe(root: Path, episodes: list[dict[str, Any]], splits: dict[str, str]) -> None:
  """Writes LeRobot's meta/, and the calibration of the cameras."""
  features: dict[str, Any] = {
    "observation.state": {"dtype": "float64", "shape": [4], "names": ["x", "y", "z", "gripper"]},
    "action": {"dtype": "float64", "shape": [4], "names": ["dx", "dy", "dz", "close"]},
    "next.success": {"dtype": "bool", "shape": [1]},
    "timestamp": {"dtype": "float64", "shape": [1]},
    **{f"{x}_index": {"dtype": "int64", "shape": [1]} for x in ("episode", "frame", "task")},
  }
  focal, calibration = HEIGHT / 2 / np.tan(np.radians(FIELD_OF_VIEW) / 2), {}
  for name, (_, place) in CAMERAS.items():
    features[f"observation.images.{name}"] = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3]}
    features[f"observation.depth.{name}"] = {"dtype": "image", "shape": [HEIGHT, WIDTH, 1]}
    calibration[name] = {
      "pose": [*place, *Rotation.from_matrix(camera_axes(place)).as_euler("xyz")],
      "intrinsics": [[focal, 0, WIDTH / 2], [0, focal, HEIGHT / 2], [0, 0, 1]],
    }
  info = {"codebase_version": "v2.0", "robot_type": "sawyer", "fps": _FPS, "chunks_size": _CHUNK}
  info |= {"splits": splits, "data_path": _DATA, "video_path": _VIDEO, "features": features}
  texts = [text for tasks in TASKS.values() for text in tasks.values()]
  (root / "meta").mkdir(exist_ok=True)
  files: dict[str, list[Any]] = {
    "calibration.json": [{"*": calibration}],
    "meta/tasks.jsonl": [{"task_index": n, "task": text} for n, text in enumerate(texts)],
    "meta/episodes.jsonl": episodes,
    "meta/info.json": [info],
  }
  for name, rows in files.items():
    (root / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("output", type=Path, help="a new folder")
  parser.add_argument("--per-task", type=int, default=15, choices=range(1, 51), metavar="1..50")
  args = parser.parse_args()
  if args.output.exists():
    parser.error(f"{args.output} exists already.")
  warnings.filterwarnings("ignore", "Constant")  # The experts ask for more than the arm can do.
  names, episodes, splits = [x for own in TASKS.values() for x in own], list[Any](), {}
  for split, tasks in TASKS.items():
    first = len(episodes)
    # The tasks take turns, since a question's wrong instructions come from neighbouring episodes.
    for arrangement in range(args.per_task):
      for task, text in tasks.items():
        length = record(args.output, len(episodes), task, names.index(task), arrangement)
        episodes.append({"episode_index": len(episodes), "tasks": [text], "length": length})
    splits[split] = f"{first}:{len(episodes)}"
  _describe(args.output, episodes, splits)


if __name__ == "__main__":
  main()
