import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import rl4reason
from rl4reason import NuScenes, UserError
from rl4reason.drive_r1 import metrics
from rl4reason.drive_r1.frames import frame_of
from rl4reason.drive_r1.tables import _scenes_of, read_tables
from tests import shared

MINI, ONE = "driving/nuscenes_mini_val/infos.json", "driving/nuscenes_planning_sample/info.json"
DRIVELM = "driving/drivelm/QA_dataset_nus/train_sample.json"


def frames(path, **settings):
  return [frame_of(x) for x in NuScenes(path, cameras=(), **settings)()]


def write_tables(infos, folder):
  """The drives of an infos file in nuScenes' schema, out of order and with sweeps among them."""

  def turn(quaternion):
    return Rotation.from_quat(quaternion, scalar_first=True)

  names = sorted({name for info in infos for name in info["gt_names"]})
  full = {"car": "vehicle.car", "pedestrian": "human.pedestrian.adult"}
  tables = {x: [] for x in ("sample", "sample_data", "ego_pose", "calibrated_sensor")}
  tables |= {x: [] for x in ("sample_annotation", "attribute", "visibility")}
  tables["category"] = [{"token": x, "name": full.get(x, x)} for x in names]
  tables["instance"] = [{"token": x, "category_token": x} for x in names]
  tables["sensor"] = [{"token": "lidar", "channel": "LIDAR_TOP", "modality": "lidar"}]
  tables["scene"] = [{"token": x, "name": f"scene-{x}", "log_token": "log"} for x in "ab"]
  for scene, drive in (("a", infos[:40]), ("b", infos[40:])):
    tokens = ["", *(x["token"] for x in drive), ""]
    for info, before, token, after in zip(drive, tokens, tokens[1:], tokens[2:], strict=False):
      links = {"prev": before, "next": after, "timestamp": info["timestamp"]}
      tables["sample"].insert(0, {"token": token, "scene_token": scene, **links})
      for table, name in (("ego_pose", "ego2global"), ("calibrated_sensor", "lidar2ego")):
        pose = {x: info[f"{name}_{x}"] for x in ("translation", "rotation")}
        tables[table].append({"token": token, "sensor_token": "lidar", **pose})
      data = dict.fromkeys(("token", "sample_token", "calibrated_sensor_token"), token)
      data |= {"ego_pose_token": token, "is_key_frame": True, "filename": "a.bin"}
      sweep = {"token": f"{token}+", "is_key_frame": False, "ego_pose_token": tokens[1]}
      tables["sample_data"] += [data, data | sweep]
      ego, lidar = turn(info["ego2global_rotation"]), turn(info["lidar2ego_rotation"])
      for number, (box, name) in enumerate(zip(info["gt_boxes"], info["gt_names"], strict=True)):
        centre = ego.apply(lidar.apply(box[:3]) + info["lidar2ego_translation"])
        rotation = ego * lidar * Rotation.from_euler("z", -box[6] - np.pi / 2)
        tables["sample_annotation"].append(
          {"token": f"{token}{number}", "sample_token": token, "instance_token": name}
          | {"translation": (centre + info["ego2global_translation"]).tolist(), "size": box[3:6]}
          | {"rotation": rotation.as_quat(scalar_first=True).tolist()}
        )
  folder.mkdir(exist_ok=True)
  for name, rows in tables.items():
    (folder / f"{name}.json").write_text(json.dumps(rows))
  return folder


@pytest.fixture(scope="module")
def infos():
  return json.loads(shared.path(MINI).read_text())["infos"]


def test_constant_velocity_on_the_real_drives():
  found = frames(shared.path(MINI))
  plans = [x.constant_velocity() for x in found]
  uniad, st_p3 = (metrics.scores(found, plans, x) for x in ("uniad", "st_p3"))
  assert len(found) == 67
  assert uniad["l2_by_second"] == pytest.approx([0.675, 2.158, 4.406], abs=1e-3)
  assert (uniad["l2"], st_p3["l2"]) == pytest.approx((2.413, 1.182), abs=5e-4)


def test_only_uniad_keeps_the_ends_of_drives():
  found = frames(shared.path(MINI), complete=False)
  plans = [np.zeros((6, 2))] * len(found)
  assert found[0].future[[0, -1]].round(2).tolist() == [[0.08, 4.25], [2.17, 25.36]]
  assert [metrics.scores(found, plans, x)["frames"] for x in ("uniad", "st_p3")] == [79, 69]


def test_tables_give_the_frames_of_the_infos_file(infos, tmp_path):
  tables = {x.token: x for x in frames(write_tables(infos, tmp_path))}
  for expected in frames(shared.path(MINI)):
    found = tables.pop(expected.token)
    np.testing.assert_allclose(found.history, expected.history, atol=1e-6)
    np.testing.assert_allclose(found.future, expected.future, atol=1e-6)
    np.testing.assert_allclose(found.agents(6).boxes, expected.agents(6).boxes, atol=1e-6)
    assert list(found.agents(6).kinds) == list(expected.agents(6).kinds)
  assert not tables and len(frames(tmp_path, scenes=["scene-a"])) == 33


def test_waypoints_agree_with_the_devkit(infos, tmp_path):
  geometry = pytest.importorskip("nuscenes.utils.geometry_utils", reason="needs nuscenes-devkit")

  def pose(info, name, inverse):
    rotation = geometry.Quaternion(info[f"{name}_rotation"])
    return geometry.transform_matrix(np.array(info[f"{name}_translation"]), rotation, inverse)

  place = {x["token"]: i for i, x in enumerate(infos)}
  for frame in frames(write_tables(infos, tmp_path)):
    now, *later = infos[place[frame.token] :][:7]
    back = pose(now, "lidar2ego", True) @ pose(now, "ego2global", True)
    paths = [back @ pose(x, "ego2global", False) @ pose(x, "lidar2ego", False) for x in later]
    np.testing.assert_allclose(frame.future, [x[:2, 3] for x in paths], atol=1e-6)


def test_a_parked_car_stays_where_it_is():
  frame = frames(shared.path(MINI))[50]
  now, later = (x.boxes[x.kinds == "vehicle"] for x in (frame.agents(0), frame.agents(6)))
  gaps = np.linalg.norm(now[:, None, :2] - later[:, :2], axis=-1).min(1)
  assert np.linalg.norm(frame.future[-1]) > 5 and np.median(gaps) < 0.5


def test_lyfts_tables_with_dangling_links():
  [[key]] = read_tables(folder := shared.path("driving/lyft_tables/v1.01-train"), (), "train")
  assert key.kinds == ["vehicle"] * 4 and "CAM_FRONT" in key.image_paths
  with pytest.raises(UserError, match="None of the 1 key frames"):
    frames(folder)


def test_a_frame_with_its_own_trajectories():
  [example] = NuScenes(shared.path(ONE))()
  assert example.images[0].size == (1600, 900)
  assert example.answer.startswith("[(-0.02,4.63),(-0.07,9.06)")
  assert "Speed in m/s: 9.48" in example.question
  assert "Meta action: forward, deceleration</think>" in example.solution


def test_vads_steps_are_summed_and_its_made_up_history_is_dropped(tmp_path):
  [info] = json.loads(shared.path(ONE).read_text()).values()
  info |= {f"gt_ego_{x}_trajs": np.array(info[f"gt_ego_{x}_diff"]) for x in ("his", "fut")}
  (tmp_path / "infos.pkl").write_bytes(pickle.dumps({"infos": [info | {"frame_idx": 2}]}))
  [found], [expected] = frames(tmp_path / "infos.pkl"), frames(shared.path(ONE))
  np.testing.assert_allclose(found.future, expected.future, atol=1e-5)
  np.testing.assert_allclose(found.history, expected.history[-2:], atol=1e-5)


def test_a_pickle_runs_nothing(tmp_path):
  class Trap:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / "ran"),)

  (tmp_path / "infos.pkl").write_bytes(pickle.dumps(Trap()))
  with pytest.raises(UserError, match="only arrays are loaded"):
    frames(tmp_path / "infos.pkl")
  assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["", "[1]", '{"infos": [{}]}', "3", '{"data_list": []}'])
def test_a_file_of_another_form_is_named(tmp_path, text):
  (tmp_path / "odd.json").write_text(text)
  with pytest.raises(UserError, match=r"odd\.json"):
    frames(tmp_path / "odd.json")


def test_missing_images_are_explained():
  with pytest.raises(UserError, match=r"no image .*CAM_FRONT.*cameras=\(\)"):
    NuScenes(shared.path(MINI))()


def test_drivelm_asks_only_of_what_its_cameras_see():
  front = rl4reason.DriveLm(shared.path(DRIVELM), ["CAM_FRONT"])()
  whole = rl4reason.DriveLm(shared.path(DRIVELM))()
  assert len(whole) == 790 and len(whole[0].images) == 6
  assert 0 < len(front) < 790 and not any("CAM_BACK" in x.question for x in front)


def test_drivelms_labels_word_the_thoughts_of_its_frames(tmp_path):
  [info] = json.loads(shared.path(ONE).read_text()).values()
  (tmp_path / "a.json").write_text(
    json.dumps([info | {"token": "4a0798f849ca477ab18009c3a20b7df2"}])
  )
  [example] = NuScenes(tmp_path / "a.json", (), drivelm=shared.path(DRIVELM), thoughts="long")()
  assert "In order of priority: green light, brown suv, black sedan." in example.solution


def test_the_official_validation_scenes_are_not_for_training():
  names = {f"scene-{n:04}" for n in range(1, 1111)}
  train, val = (_scenes_of(x, names, Path("v1.0-trainval")) for x in ("train", "val"))
  assert len(val) == 150 and train == names - val and {"scene-0003", "scene-0553"} <= val
  assert _scenes_of("val", names, Path("v1.0-mini")) == {"scene-0103", "scene-0916"}
  with pytest.raises(UserError, match="no scene in the split 'train'"):
    _scenes_of("train", val, Path("v1.0-trainval"))
