"""A gallery's search, directory updates, cameras, metadata and thresholds."""

import csv
import io
import os
import pickle
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import vgosl
from vgosl import Gallery
from vgosl.data.images import ImageDecodeError
from vgosl.inference.calibration import Calibration
from vgosl.retrieval.distances import Embeddings


def create_model(method="baseline", seed=0):
    torch.manual_seed(seed)
    options = {"backbone": "test_vit", "pretrained": False, "precision": "float32", "camera_weight": 3.0}
    return vgosl.create_model(method, identities=4, cameras=4, **options)


@pytest.fixture(scope="module")
def data():
    return vgosl.load_dataset("demo")


@pytest.fixture
def model():
    "`model.image_count` counts the embedded images, except the black one that determines the width."
    model = create_model()
    embed_pixels, model.image_count = model.embed_pixels, 0

    def count_images(pixels, cameras):
        model.image_count += len(pixels) if pixels.any() else 0
        return embed_pixels(pixels, cameras)

    model.embed_pixels = count_images
    return model


@pytest.fixture
def directory(tmp_path, data):
    (subdirectory := tmp_path / "project" / "crops é [1]" / "day 1").mkdir(parents=True)
    for index, path in enumerate(data.gallery.path[:6]):
        shutil.copy(path, subdirectory / f"{index}.PNG")
    return subdirectory.parent


def assert_synchronized(gallery, directory):
    table = gallery.table.dropna(subset="path")
    assert sorted(table.path) == sorted(map(str, directory.rglob("*.PNG")))
    assert np.allclose(gallery.vectors[table.index], create_model().embed(table.path), atol=1e-5)


def get_camera(path):
    return int(path.stem) % 3 + 1


def get_labels_by_name(gallery):
    return {
        Path(row.path).name: row.label for row in gallery.table.dropna(subset=["path", "label"]).itertuples()
    }


# Search


@pytest.mark.parametrize("method", ["baseline", "vgosl", "dpm"])
def test_search_agrees_with_metric(method, directory, data):
    model, paths = create_model(method), data.query.path[:7]
    gallery, queries = Gallery(model, directory), model.embed(paths)
    expected = model.metric.distances(torch.tensor(queries).double(), torch.tensor(gallery.vectors).double())
    for items in (paths, iter(paths), [Image.open(x).copy() for x in paths], queries, torch.tensor(queries)):
        results = gallery.search(items, k=4)
        assert np.array_equal(results.row, expected.argsort()[:, :4].ravel()) and "match" not in results
        assert np.allclose(results.distance, expected.sort()[0][:, :4].ravel())
    assert list(gallery.search(directory, k=1).query_path) == list(gallery.table.path)
    assert gallery.search([]).empty and Gallery(model).search(queries).empty


def test_search_names_queries_from_glob_and_home_directory(model, directory, monkeypatch):
    gallery = Gallery(model, directory)
    results = gallery.search(directory.rglob("*.PNG"), k=1)
    assert len(results) == 6 and list(results.query_path) == list(results.path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(directory))
    assert gallery.search("~/day 1/2.PNG", k=1).row[0] == 2


def test_csv_output_escapes_formulas(model):
    gallery = Gallery(model).add(np.eye(64)[:2], ["=1+1", -1], ids=["@a", "b"], metadata={"=note": "+x"})
    for frame in (gallery.table, gallery.search(np.eye(64)[0])):
        first, second = csv.DictReader(io.StringIO(frame.to_csv()))
        assert (first["label"], first["id"], first["'=note"], second["label"]) == ("'=1+1", "'@a", "'+x", "-1")
        assert "\n'=1+1;" in frame.set_index("label").to_csv(sep=";")
        assert frame.label[0] == "=1+1"


def test_gallery_can_be_pickled():
    gallery = pickle.loads(pickle.dumps(Gallery(create_model()).add(np.eye(64)[:2], ["Ann", "Bob"])))
    assert gallery.add(np.eye(64)[2], "Cy").search(np.eye(64)[:3], k=1).label.tolist() == ["Ann", "Bob", "Cy"]


# Directories


def test_update_embeds_only_new_content(model, directory, data):
    gallery, day = Gallery(model, directory), directory / "day 1"
    gallery.add([day / "0.PNG", day / "2.PNG"], labels=["Ann", 7]).add(gallery.vectors[0], "a vector")
    assert gallery.update() == (0, 0, 0, 0, 0) and model.image_count == 6
    ids = gallery.table.set_index("label").id

    stat = (day / "1.PNG").stat()
    shutil.copy(data.gallery.path[9], day / "1.PNG")  # with the same modification time
    os.utime(day / "1.PNG", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    (day / "0.PNG").rename(directory / "ann.PNG")
    shutil.copy(day / "2.PNG", directory / "copy.PNG")
    (day / "3.PNG").unlink()
    for old, new in (("4", "x"), ("5", "4"), ("x", "5")):
        (day / f"{old}.PNG").rename(day / f"{new}.PNG")
    assert gallery.update() == (1, 1, 3, 1, 0) and model.image_count == 7
    assert_synchronized(gallery, directory)
    table = gallery.table.dropna(subset="label").set_index("label")
    assert table.path.to_dict() == {"Ann": str(directory / "ann.PNG"), 7: str(day / "2.PNG"), "a vector": None}
    assert table.id.to_dict() == {label: ids[label] for label in table.index}


def test_labels_follow_content_when_files_are_renumbered(model, directory, data):
    files = sorted(directory.rglob("*.PNG"))
    gallery = Gallery(model, directory).add(files, labels=list("abcdef"))
    for source, target in zip(files[1:], files, strict=False):
        source.replace(target)
    shutil.copy(data.gallery.path[30], files[-1])
    assert gallery.update() == (1, 0, 5, 1, 0)
    assert list(gallery.table.sort_values("path").label) == [*"bcdef", None]
    assert model.image_count == 7


@pytest.mark.parametrize("call", ["update", "add"])
def test_overwritten_file_loses_label_until_content_returns(model, directory, data, call):
    file = directory / "day 1" / "0.PNG"
    gallery = Gallery(model, directory).add(file, "Ann", ids="ann")
    shutil.copy(data.gallery.path[30], file)
    gallery.update() if call == "update" else gallery.add(file)
    nearest = gallery.search(data.gallery.path[30], k=1).iloc[0]
    assert (nearest.path, nearest.label) == (str(file), None) and nearest.id != "ann" and len(gallery) == 6

    shutil.copy(data.gallery.path[0], directory / "restored.PNG")
    gallery.update()
    assert get_labels_by_name(gallery) == {"restored.PNG": "Ann"} and gallery.table.id.iloc[-1] == "ann"


@pytest.mark.parametrize("cameras", [None, get_camera])
def test_label_moves_to_copy_when_original_is_deleted(model, directory, tmp_path, cameras):
    file, copy = directory / "day 1" / "0.PNG", directory / "7.PNG"
    gallery = Gallery(model, directory, cameras=cameras).add(file, "Ann", ids="ann", metadata={"frame": 3})
    shutil.copy(file, copy)
    gallery.update()
    gallery.save(path := tmp_path / "saved")
    assert get_labels_by_name(gallery) == {"0.PNG": "Ann"}
    file.unlink()
    assert gallery.update() == (0, 0, 0, 1, 0)
    gallery.save(path)

    gallery = Gallery.open(model, path)
    assert gallery.update() == (0, 0, 0, 0, 0) and len(gallery) == 6
    row, camera = gallery.table.iloc[-1], cameras and cameras(copy)
    assert (row.path, row.label, row.id, row.frame, row.get("camera")) == (str(copy), "Ann", "ann", 3, camera)
    assert np.allclose(gallery.vectors[-1:], model.embed([copy], camera), atol=1e-5)


def test_copy_keeps_its_own_label_when_original_is_deleted(model, directory):
    file = directory / "day 1" / "0.PNG"
    gallery = Gallery(model, directory).add([file, shutil.copy(file, directory / "copy.PNG")], ["Ann", "Bob"])
    file.unlink()
    gallery.update()
    assert get_labels_by_name(gallery) == {"copy.PNG": "Bob"}


def test_labels_return_with_absent_subdirectory(model, directory, data, tmp_path):
    shutil.copy(data.gallery.path[30], directory / "top.PNG")
    gallery = Gallery(model, directory).add(directory / "day 1", list("abcdef"), metadata={"frame": range(6)})
    expected = gallery.table
    (directory / "day 1").rename(tmp_path / "unmounted")
    assert gallery.update().deleted == 6 and len(gallery) == 1
    gallery.save(tmp_path / "saved")

    (tmp_path / "unmounted").rename(directory / "day 1")
    gallery = Gallery.open(model, tmp_path / "saved")
    assert gallery.update().added == 6
    assert gallery.table.to_dict("records") == expected.to_dict("records")


@pytest.mark.parametrize("selector", [{"labels": "Annabel"}, {"where": lambda table: table.frame < 5}])
def test_remove_erases_label_of_absent_file(model, directory, tmp_path, selector):
    file = directory / "day 1" / "0.PNG"
    gallery = Gallery(model, directory).add(file, "Annabel", metadata={"frame": 1})
    file.rename(tmp_path / "absent")
    gallery.update()
    gallery.save(path := tmp_path / "saved")
    assert b"Annabel" in path.read_bytes()
    Gallery.open(model, path).remove(**selector).save(path)
    assert b"Annabel" not in path.read_bytes() and len(Gallery.open(model, path)) == 5


def test_unreadable_files_are_reported_and_skipped(model, directory, data, capfd):
    content = Path(data.gallery.path[9]).read_bytes()
    for name in ("cut.PNG", "cut too.PNG", "._hidden.png", "Thumbs.db"):
        (directory / name).write_bytes(content[:200])
    (directory / "link.jpg").symlink_to(directory / "nowhere")
    gallery = Gallery(model, directory)
    assert {Path(x).name for x in gallery.unreadable} == {"cut.PNG", "cut too.PNG", "link.jpg"}
    assert len(gallery) == model.image_count == 6 and "cut too.PNG" in capfd.readouterr().err

    for name in ("cut.PNG", "cut too.PNG"):
        (directory / name).write_bytes(content)
    assert gallery.update() == (2, 0, 0, 0, 1) and model.image_count == 7
    assert_synchronized(gallery, directory)

    with pytest.raises(ImageDecodeError, match=r"typo\.png"):
        gallery.add(["typo.png", data.query.path[0]], labels=["lost", "kept"])
    assert gallery.table.label.iloc[-1] == "kept" and len(gallery) == 9


def test_file_that_becomes_unreadable_keeps_its_row(model, directory):
    gallery = Gallery(model, directory).add(directory, "Ann")
    expected = gallery.table
    (directory / "day 1" / "0.PNG").write_bytes(b"truncated")
    assert gallery.update() == (0, 0, 0, 0, 1) and gallery.table.equals(expected)


def test_huge_file_is_unreadable_without_being_read(model, directory):
    with (directory / "scan.tif").open("wb") as file:
        file.truncate(7 * 10**9)  # sparse
    start = time.process_time()
    gallery = Gallery(model, directory)
    assert list(gallery.unreadable) == [str(directory / "scan.tif")] and len(gallery) == 6
    assert time.process_time() - start < 3


def test_interrupted_update_changes_nothing(model, directory, data, monkeypatch):
    gallery = Gallery(model, directory)
    expected, moved = gallery.table, shutil.copytree(directory, directory.with_name("moved"))
    shutil.copy(data.query.path[0], moved)

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(model, "embed_pixels", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        gallery.update(moved)
    with pytest.raises(FileNotFoundError, match="no directory at"):
        gallery.update(directory / "unplugged")
    assert gallery.table.equals(expected)


def test_moved_directory_is_not_embedded_again(model, directory, tmp_path):
    gallery = Gallery(model).add(directory / "day 1" / "2.PNG", "=1|<_%é")
    gallery.save(directory.parent / "saved")
    assert gallery.update(directory).added == 5
    gallery.save(directory.parent / "saved")
    project = directory.parent.rename(tmp_path / "together")
    assert_synchronized(Gallery.open(model, project / "saved"), project / directory.name)

    alone = (project / directory.name).rename(tmp_path / "alone")
    assert_synchronized(Gallery.open(model, project / "saved", alone), alone)
    gallery = Gallery.open(model, project / "saved")
    assert gallery.update(alone) == (0, 0, 0, 0, 0) and model.image_count == 6
    assert gallery.table.label[0] == "=1|<_%é"


def test_empty_mount_point_removes_nothing(model, directory):
    gallery = Gallery(model, directory).add(directory, labels="Ann")
    moved = directory.rename(directory.with_name("moved"))
    directory.mkdir()
    with pytest.raises(FileNotFoundError, match="6 were kept"):
        gallery.update()
    assert gallery.update(moved) == (0, 0, 0, 0, 0) and list(gallery.table.label) == ["Ann"] * 6


def test_handles_that_index_one_directory_merge_by_path(model, directory, data, tmp_path):
    Gallery(model, directory).save(path := tmp_path / "saved")
    first, second, day = Gallery.open(model, path), Gallery.open(model, path), directory / "day 1"
    shutil.copy(data.gallery.path[30], directory / "new.PNG")
    first.add([directory / "new.PNG", day / "0.PNG"], ["Ann", "Bob"])
    (day / "0.PNG").rename(directory / "bob.PNG")
    second.update()
    first.save(path)
    second.save(path)

    gallery = Gallery.open(model, path)
    assert len(gallery) == 7
    gallery.update()
    assert_synchronized(gallery, directory)
    assert get_labels_by_name(gallery) == {"new.PNG": "Ann", "bob.PNG": "Bob"}


def test_update_retains_label_that_another_handle_saved(model, directory, data, tmp_path):
    shutil.copy(data.gallery.path[30], directory / "top.PNG")
    Gallery(model, directory).save(path := tmp_path / "saved")
    first, second, day = Gallery.open(model, path), Gallery.open(model, path), directory / "day 1"
    first.add(day / "0.PNG", "Ann").save(path)
    day.rename(tmp_path / "unmounted")
    second.update()
    second.save(path)

    (tmp_path / "unmounted").rename(day)
    (gallery := Gallery.open(model, path)).update()
    assert get_labels_by_name(gallery) == {"0.PNG": "Ann"}


def test_update_moves_label_that_another_handle_saved(model, directory, tmp_path):
    file = directory / "day 1" / "0.PNG"
    Gallery(model, directory).add(file, "Ann").save(path := tmp_path / "saved")
    first, second = Gallery.open(model, path), Gallery.open(model, path)
    first.add(file, "Bob").save(path)
    file.rename(directory / "renamed.PNG")
    second.update()
    second.save(path)
    assert_synchronized(gallery := Gallery.open(model, path), directory)
    assert get_labels_by_name(gallery) == {"renamed.PNG": "Bob"}


def test_row_merged_by_update_survives_rewrite_of_its_segment(model, directory, tmp_path):
    Gallery(model, directory).save(path := tmp_path / "saved")
    first, second, file = Gallery.open(model, path), Gallery.open(model, path), directory / "day 1" / "0.PNG"
    second.add(file)
    first.add(file, "Ann").save(path)
    second.update()
    first.add(np.eye(64)[0]).save(path)
    second.save(path)
    assert get_labels_by_name(Gallery.open(model, path)) == {"0.PNG": "Ann"}


def test_update_ignores_replaced_or_deleted_gallery_file(model, directory, tmp_path):
    (gallery := Gallery(model, directory)).save(path := tmp_path / "saved")
    Gallery(model).add(np.eye(64)[0]).save(path)
    assert gallery.update() == (0, 0, 0, 0, 0) and len(gallery) == 6
    path.unlink()
    assert gallery.update() == (0, 0, 0, 0, 0) and not path.exists()


def test_handles_share_one_directory(model, directory, tmp_path):
    first, second, third = (Gallery.open(model, tmp_path / "saved", create=True) for _ in range(3))
    first.update(directory)
    first.save(tmp_path / "saved")
    second.add(np.eye(64)[0]).save(tmp_path / "saved")
    assert_synchronized(second, directory)
    third.update(directory / "day 1")
    with pytest.raises(ValueError, match="one directory"):
        third.save(tmp_path / "saved")


# Adding and removing


def test_add_and_remove_accept_label_containers(model, data, tmp_path):
    Gallery(model).save(tmp_path / "empty")
    gallery = Gallery.open(model, tmp_path / "empty")
    vectors, paths = model.embed(data.query.path[:4]), data.gallery.path[5:7]
    gallery.add(vectors, np.array([1, 1, 2, 3])).add(paths, pd.Series([7, None])).add(Image.open(paths[5]), "7")
    assert gallery.add(paths).table.label.tolist() == [1, 1, 2, 3, "7", 7, None]
    gallery.remove(paths[6], labels=1).remove(rows=gallery.search(vectors[3], k=1).row)
    assert gallery.table.label.tolist() == [2, "7", 7] and gallery.search(vectors[2]).distance[0] == 0


def test_remove_with_labels_none_removes_only_the_path(model, directory):
    gallery = Gallery(model, directory).add(np.eye(64)[0], "Ann")
    assert len(gallery.remove(directory / "day 1" / "0.PNG", labels=None)) == 6
    assert gallery.remove(labels=[None]).table.label.tolist() == ["Ann"]


@pytest.mark.parametrize("keep_directory", [False, True])
def test_remove_matches_directory_against_stored_paths(model, directory, data, tmp_path, keep_directory):
    day, sibling = directory / "day 1", directory / "day 10"
    sibling.mkdir()
    kept = shutil.copy(data.gallery.path[30], sibling / "kept.PNG")
    gallery = Gallery(model, directory).add(day, "Annabel")
    (day / "0.PNG").unlink()
    gallery.update()  # retains the label of 0.PNG
    shutil.rmtree(day)
    if keep_directory:
        day.mkdir()
    gallery.remove(day).save(path := tmp_path / "saved")
    assert gallery.table.path.tolist() == [str(kept)] and b"Annabel" not in path.read_bytes()
    with pytest.raises(ValueError, match=r"not in the gallery: path .*day 1'"):
        gallery.remove(day)


def test_where_restricts_other_selectors_of_remove(model):
    gallery = Gallery(model).add(np.eye(64)[:4], list("aabb"), ids=range(4), metadata={"camera": [1, 2, 1, 2]})
    gallery.remove(labels=[], where=lambda table: table.camera == 1)
    assert gallery.remove(labels="a", where=lambda table: table.camera == 1).table.id.tolist() == [1, 2, 3]
    assert gallery.remove(where=gallery.table.camera == 2).table.id.tolist() == [2]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ({"labels": [1, "1"]}, "label '1'"),
        ({"paths": "x.png"}, "x.png"),
        ({"rows": [2]}, "row 2"),
        ({"ids": 5}, "id 5"),
    ],
)
def test_remove_rejects_unknown_values(model, selector, message):
    gallery = Gallery(model).add(np.eye(64)[:2], 1)
    with pytest.raises(ValueError, match=f"not in the gallery: .*{message}"):
        gallery.remove(**selector)
    assert len(gallery) == 2


@pytest.mark.parametrize("use_files", [False, True])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [1]}, "labels has 1 values for 2"),
        ({"labels": [0.5, 1]}, "text or integers"),
        ({"labels": {"a": 1, "b": 2}}, "order of the images"),
        ({"ids": [1, 1]}, "distinct"),
        ({"ids": [1, None]}, "not missing"),
        ({"ids": [1, "used"]}, "'used' are already in the gallery"),
        ({"cameras": [1, 2, 3]}, "cameras has 3"),
        ({"metadata": [1, 2]}, "DataFrame or a dict"),
        ({"metadata": {"label": 1}}, "Rename the metadata column 'label'"),
        ({"metadata": {"frame": [1]}}, r"metadata\['frame'\] has 1 values"),
        ({"metadata": {"box": [(1, 2), (3, 4)]}}, r"'box' contains \(1, 2\)"),
        ({"metadata": {"time": 3}}, "'time' has type datetime64"),
        ({"metadata": {"time": pd.Timestamp("2027", tz="UTC")}}, "'time' has type datetime64"),
        ({"metadata": {"end": [pd.Timestamp("2027"), pd.Timestamp("2027", tz="UTC")]}}, "time zone"),
        ({"pooled": "yes"}, "pooled"),
    ],
)
def test_add_rejects_invalid_arguments_and_adds_nothing(model, data, use_files, arguments, message):
    gallery = Gallery(model).add(np.eye(64)[0], ids="used", metadata={"time": pd.Timestamp("2027")})
    expected = gallery.table
    with pytest.raises((TypeError, ValueError), match=message):
        gallery.add(data.query.path[:2] if use_files else np.eye(64)[:2], **arguments)
    assert gallery.table.equals(expected)


def test_remove_rejects_empty_path(model, directory, monkeypatch):
    monkeypatch.chdir(directory)
    with pytest.raises(ValueError, match="empty string"):
        Gallery(model, directory).remove("")


def test_add_rejects_vectors_of_another_metric(model):
    with pytest.raises(ValueError, match="another model"):
        Gallery(model).add(Embeddings(np.eye(64), create_model("dpm").metric))


def test_embed_names_empty_box(model):
    frame = np.zeros((60, 80, 3), np.uint8)
    with pytest.raises(ValueError, match=r"Box 1, \[20.0, 5.0, 20.0, 45.0\], contains no pixel"):
        model.embed(frame, boxes=[[10, 5, 30, 45], [20, 5, 20, 45]])


def test_path_in_place_of_model_is_rejected(model, directory):
    for call in (
        lambda: Gallery(directory),
        lambda: vgosl.compare(directory, "a.png", "b.png"),
        lambda: vgosl.calibrate(directory, "demo"),
        lambda: vgosl.save_model(directory, model),
    ):
        with pytest.raises(TypeError, match="Expected a model"):
            call()


# Metadata


def test_metadata_round_trips_through_file(model, tmp_path):
    metadata = pd.DataFrame(
        {
            "nanoseconds": [2**62 + 1, 3],
            "score": np.float32([0.5, np.nan]),
            "reviewed": [True, False],
            "site": pd.Categorical(["007", "é\udc80"]),
            "count": pd.array([1, None], "Int64"),
            "naive": np.array(["2027-01-09T12:00:00.000001", "NaT"], "datetime64[ns]"),
            "aware": pd.date_range("2027-01-09 13:00", periods=2, tz="Europe/Paris"),
        },
        index=[9, 4],
    )
    gallery = Gallery(model).add(np.eye(64)[:2], metadata=metadata).add(np.eye(64)[2], metadata={"score": 2})
    gallery.save(tmp_path / "saved")
    table = Gallery.open(model, tmp_path / "saved").table
    assert table.equals(gallery.table)
    assert table.nanoseconds.tolist() == [2**62 + 1, 3, None] and table.reviewed.tolist() == [True, False, None]
    assert table.site.tolist() == ["007", "é\udc80", None] and table["count"].tolist() == [1, None, None]
    assert np.array_equal(table.score, [0.5, np.nan, 2], equal_nan=True)
    assert table.naive.tolist() == [pd.Timestamp("2027-01-09 12:00:00.000001"), pd.NaT, pd.NaT]
    assert table.aware[0] == datetime(2027, 1, 9, 12, tzinfo=UTC)


def test_where_accepts_masks_as_loc_does(model):
    gallery, query = Gallery(model), np.eye(64)[0]
    assert gallery.search(query, where=lambda table: table.camera != 3).empty
    table = gallery.add(np.eye(64)[:3], ids=range(3), metadata={"camera": [3, 1, 2]}).table
    mask = table.camera != 3
    for where in (mask, mask.to_numpy(), mask.tolist(), mask[::-1], pd.array([None, True, True], "boolean")):
        assert gallery.search(query, k=2, where=where).id.tolist() == [1, 2]
    for where in ([True], [0, 1, 2], True, "camera != 3", lambda table: table[mask], mask.set_axis([4, 5, 6])):
        with pytest.raises(ValueError, match="one Boolean for each of the 3 rows"):
            gallery.search(query, where=where)


def test_table_is_a_copy(model):
    gallery = Gallery(model).add(np.eye(64)[0], "Ann")
    table = gallery.table
    table.loc[0, "label"] = "Bob"
    assert gallery.table.label[0] == "Ann"


# Cameras


def test_cameras_reach_the_model_in_every_call(model, directory):
    files = sorted(directory.rglob("*.PNG"))
    cameras = [1, 2, 3, 1, 2, 3]
    expected = model.embed(files, cameras)
    assert not np.allclose(expected, model.embed(files), atol=1e-3)
    for gallery in (
        Gallery(model, directory, cameras=get_camera),
        Gallery(model, directory, cameras=cameras),
        Gallery(model).add(files, cameras=np.array(cameras)),
        Gallery(model).add((Image.open(x) for x in files), cameras=iter(cameras)),
    ):
        assert np.allclose(gallery.vectors, expected, atol=1e-5) and gallery.table.camera.tolist() == cameras
        assert gallery.search(directory, k=1, cameras=get_camera).distance.max() < 1e-4
    assert gallery.identify(files[1], cameras=2, threshold=1e-4) == [1]
    assert gallery.identify(files[1], threshold=1e-4) == [None]


def test_cached_vector_is_not_reused_under_another_camera(model, directory):
    file = directory / "day 1" / "0.PNG"
    copy = shutil.copy(file, directory / "copy.PNG")
    gallery = Gallery(model).add([file, copy], ["Ann", "Bob"], cameras=[1, 2])
    assert np.allclose(gallery.vectors, create_model().embed([file, file], [1, 2]), atol=1e-5)

    assert gallery.update(directory, cameras=2) == (5, 1, 0, 0, 0)
    assert np.allclose(gallery.vectors, create_model().embed(gallery.table.path, 2), atol=1e-5)
    assert get_labels_by_name(gallery) == {"0.PNG": "Ann", "copy.PNG": "Bob"} and model.image_count == 7


def test_update_requires_cameras_for_new_images_after_open(model, directory, data, tmp_path):
    gallery = Gallery(model, directory, cameras=get_camera)
    gallery.save(tmp_path / "saved")
    reopened = Gallery.open(model, tmp_path / "saved")
    (directory / "day 1" / "1.PNG").rename(directory / "7.PNG")
    assert reopened.update() == (0, 0, 1, 0, 0) and model.image_count == 6

    shutil.copy(data.gallery.path[30], directory / "8.PNG")
    with pytest.raises(ValueError, match=r"8\.PNG.*update\(cameras="):
        reopened.update()
    gallery.update()
    reopened.update(cameras=get_camera)
    for handle in (gallery, reopened):
        paths = list(map(Path, handle.table.path))
        assert len(paths) == 7 and np.allclose(
            handle.vectors, model.embed(paths, map(get_camera, paths)), atol=1e-5
        )


def test_unreadable_file_does_not_shift_cameras(model, directory):
    files = sorted(directory.rglob("*.PNG"))
    files[0].write_bytes(b"truncated")
    gallery = Gallery(model, directory, cameras=[1, 2, 3, 1, 99, None])
    assert np.allclose(gallery.vectors, model.embed(files[1:], [2, 3, 1, 99, None]), atol=1e-5)


def test_unknown_camera_labels_are_rejected(model, directory):
    for call in (Gallery(model).update, Gallery(model).add, Gallery(model).search):
        with pytest.raises(ValueError, match="cam1"):
            call(directory, cameras="cam1")


# Thresholds


@pytest.fixture(scope="module")
def calibration_record(data):
    vgosl.calibrate(model := create_model(), data)
    return model.calibration


@pytest.fixture
def kind_thresholds(model, calibration_record, monkeypatch):
    "Thresholds by (pooled query, pooled row), far enough apart to place vectors between them."
    model.calibration = calibration_record
    thresholds = {(False, False): 0.4, (False, True): 0.3, (True, False): 0.2, (True, True): 0.1}
    monkeypatch.setattr(Calibration, "get_search_threshold", lambda self, size, *kinds: thresholds[kinds])
    return thresholds


def create_vectors(model, offsets, pooled):
    return Embeddings(np.outer(offsets, np.eye(64)[0]), model.metric, pooled=pooled)


def test_threshold_decreases_with_searched_rows(model, calibration_record, data):
    gallery, (near, far) = Gallery(model), model.embed(data.query.path[:2]) * np.float32([[1], [-1]])
    model.calibration = calibration_record
    assert gallery.identify([near, far]) == [None, None]
    small_threshold = gallery.add(near, labels=0).threshold
    assert gallery.identify([near, far]) == [0, None]
    assert gallery.add([near] * 100).threshold < small_threshold and gallery.search(near).match.all()

    shifted = near + 0.999 * small_threshold * np.eye(64)[0]
    assert gallery.identify(shifted, pooled=False) == [None]
    assert gallery.identify(shifted, pooled=False, where=lambda table: table.label == 0) == [0]


@pytest.mark.parametrize("calibrated", [False, True])
def test_missing_threshold_names_the_parameter(model, calibration_record, calibrated):
    model.calibration = calibration_record if calibrated else None
    gallery, query = Gallery(model).add(np.eye(64)[[0] * 5000], "Ann", pooled=False), np.eye(64)[0]
    with pytest.raises(ValueError, match=r"Pass threshold=, or run vgosl\.calibrate") as error:
        gallery.identify(query)
    results = gallery.search(query)
    assert "match" not in results and gallery.threshold is None
    for read_match in (lambda: results.match, lambda: results[:1]["match"]):
        with pytest.raises((AttributeError, KeyError), match=str(error.value)[:50]):
            read_match()
    assert gallery.identify([query, -query], threshold=0.5) == ["Ann", None]
    assert gallery.search([query, -query], k=1, threshold=0.5).match.tolist() == [True, False]


@pytest.mark.parametrize("threshold", [-1, np.nan, "0.5", True])
def test_invalid_threshold_is_rejected(model, threshold):
    with pytest.raises(ValueError, match="threshold must be a distance"):
        Gallery(model).search(np.eye(64)[0], threshold=threshold)


def test_each_comparison_uses_threshold_of_its_kind(model, kind_thresholds, tmp_path):
    Gallery(model).add(list(create_vectors(model, [0, 0], [True, False])), ["pooled", "single"]).save(
        tmp_path / "saved"
    )
    gallery = Gallery.open(model, tmp_path / "saved")
    assert gallery.vectors.pooled.tolist() == [True, False] and gallery.threshold == 0.3
    offsets, flags = [0.05, 0.15, 0.25, 0.35, 0.45] * 2, [False] * 5 + [True] * 5
    queries = create_vectors(model, offsets, flags)
    expected = [
        x < kind_thresholds[flag, row] for x, flag in zip(offsets, flags, strict=True) for row in (True, False)
    ]
    assert gallery.search(queries).match.tolist() == expected
    assert gallery.identify(queries) == ["pooled"] * 3 + ["single", None, "pooled", "single", None, None, None]
    assert gallery.identify(queries[3], where=[True, False]) == [None]


def test_plain_arrays_get_lowest_threshold_unless_kind_is_given(model, kind_thresholds, capfd):
    row, queries = np.zeros(64), np.asarray(create_vectors(model, [0.05, 0.15, 0.25, 0.35], None))
    for row_kind, query_kind, match_count in [
        (None, None, 1),
        (False, None, 2),
        (None, False, 3),
        (False, False, 4),
    ]:
        gallery = Gallery(model).add(row, pooled=row_kind)
        assert gallery.search(queries, pooled=query_kind).match.sum() == match_count
        assert gallery.identify(queries, pooled=query_kind).count(0) == match_count
        assert capfd.readouterr().err.count("Pass pooled=True") == (None in (row_kind, query_kind))
