"""MOTChallenge sequences, in full and as renumbered validation halves."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vgosl.data.loading import load_dataset
from vgosl.data.mot import read_mot_boxes

LENGTH, OFFSET = 41, 21  # the validation half is frames 22 to 41
SEQUENCES = [f"MOT17-{number:02d}" for number in (2, 4, 5, 9, 10, 11, 13)]


def make_frame(number):
    return np.random.default_rng(number).integers(256, size=(100, 24, 3), dtype=np.uint8)


def make_annotations(frame):
    "Yield the track, left, top, width, height, validity flag, class and visibility of each box in `frame`."
    visibility = 1 if frame <= 26 else 0.5
    yield 1, 3, 5, 10, 80, 1, 1, visibility
    yield 2, -3, 1, 10, 90, 1, 1, 0.9 if frame <= 26 else 0.7  # extends past the frame; never a query
    yield 3, 3, 5, 10, 79, 1, 1, visibility  # too short
    yield 4, 3, 5, 10, 80, 0, 1, visibility  # not valid
    yield 5, 3, 5, 10, 80, 1, 7, visibility  # not a pedestrian
    yield 6, 3, 5, 10, 80, 1, 1, 0.3  # never in the gallery


def write_sequence(directory, offset):
    (directory / "gt").mkdir(parents=True)
    (directory / "img1").mkdir()
    (directory / "seqinfo.ini").write_text(
        f"[Sequence]\nimDir=img1\nframeRate=5\nseqLength={LENGTH}\nimWidth=24\nimHeight=100\nimExt=.bmp\n"
    )
    lines = []
    for frame in range(offset + 1, LENGTH + 1):
        Image.fromarray(make_frame(frame)).save(directory / f"img1/{frame - offset:06d}.bmp")
        lines += [",".join(map(str, (frame - offset, *box))) for box in make_annotations(frame)]
    (directory / "gt/gt.txt").write_text("\n".join(lines))


@pytest.fixture(params=["official", "halves"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.setenv("VGOSL_DATA_ROOT", str(tmp_path))
    monkeypatch.setenv("VGOSL_CACHE", str(tmp_path / "cache"))
    is_official = request.param == "official"
    write_sequence(tmp_path / "sequence", 0 if is_official else OFFSET)
    (tmp_path / "MOT17/train").mkdir(parents=True)
    for sequence in SEQUENCES:
        for suffix in ("-DPM", "-FRCNN", "-SDP") if is_official else ("",):
            (tmp_path / f"MOT17/train/{sequence}{suffix}").symlink_to(tmp_path / "sequence")
    return tmp_path / "MOT17"


def test_load_dataset_selects_and_crops_the_validation_half(root):
    data = load_dataset(root)
    for table, boxes in [
        (data.query, [(1, frame) for frame in (31, 34, 38, 41)]),
        (data.gallery, [(track, frame) for track in (1, 2) for frame in (22, 24, 26)]),
    ]:
        expected = [(name, f"{name}/{track}", frame) for name in SEQUENCES for track, frame in boxes]
        assert list(zip(table.sequence, table.identity, table.frame, strict=True)) == expected
        for row in table.itertuples():
            region = np.s_[4:84, 2:12] if row.identity.endswith("/1") else np.s_[:90, :6]
            assert np.array_equal(Image.open(row.path), make_frame(row.frame)[region])
    assert data.train.empty and set(data.query.visibility) == {0.5} and "share a camera" in data.notes[0]


def test_load_dataset_needs_no_frames_once_crops_are_cached(root):
    expected = load_dataset(root).query
    shutil.rmtree(root.parent / "sequence/img1")
    assert load_dataset(root).query.equals(expected)
    Path(expected.path[0]).unlink()
    with pytest.raises(ValueError, match=r"0000\d\d\.bmp"):
        load_dataset(root)


def test_load_dataset_rejects_mot17_with_other_counts(root):
    # Per sequence: 20 boxes of track 6, and the 17 of track 1 that are not in the gallery.
    with pytest.raises(ValueError, match="visibility has 259 images, expected 2,000"):
        load_dataset("mot17:visibility")


@pytest.mark.parametrize("text", ["", "1,2,3", "frame,id,x,y,w,h\n1,1,1,1,1,1", "1 1 1 1 1 1"])
def test_read_mot_boxes_names_a_malformed_file(tmp_path, text):
    (tmp_path / "gt.txt").write_text(text)
    with pytest.raises(ValueError, match=r"Cannot read .*gt\.txt as comma-separated frame, track"):
        read_mot_boxes(tmp_path / "gt.txt")
