"""`extract_crops` on generated videos, frame directories and track files."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from vgosl import extract_crops, load_dataset
from vgosl.data.images import decode_images
from vgosl.tracking.track_files import read_crops, read_tracks

FRAME_COUNT = 8
TRACKS = "".join(
    f"{n},{track},{left},9,16,32,0.9,-1,-1,-1\n" for n in range(1, 9) for track, left in [(1, 9), (2, 41)]
)


def make_frame(number):
    "The red channel encodes the frame number, green the column and blue the row."
    rows, columns = np.mgrid[:48, :64]
    return np.dstack([np.full_like(rows, 25 * number), 3 * columns, 4 * rows]).astype(np.uint8)


def write_video(file, milliseconds=range(0, 40 * FRAME_COUNT, 40), rotation=0):
    with av.open(file, "w") as container:
        stream = container.add_stream(
            "libx264", 25, {"crf": "4"}, width=64, height=48, time_base=Fraction(1, 1000)
        )
        stream.set_display_rotation(rotation)
        for number, pts in enumerate(milliseconds, 1):
            frame = av.VideoFrame.from_ndarray(make_frame(number))
            frame.pts, frame.time_base = pts, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_tracks(text):
    Path("other.txt").write_bytes(text.encode())
    return "other.txt"


def assert_pixels(path, expected):
    actual = np.asarray(Image.open(path), int)
    assert actual.shape == expected.shape
    assert np.abs((actual - expected).mean((0, 1))).max() < 2.5  # a shift by one pixel is 3 or more


def list_files():
    return {path: path.read_bytes() for path in Path("crops").rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video("clip.mp4")
    Path("sequence/img1").mkdir(parents=True)
    Path("sequence/seqinfo.ini").write_text("[Sequence]\nimDir=img1\nframeRate=25\n")
    for number in range(1, FRAME_COUNT + 1):
        Image.fromarray(make_frame(number)).save(f"sequence/img1/{number:06d}.png")
    Path("tracks.txt").write_text(TRACKS)


@pytest.mark.parametrize("source", ["clip.mp4", "sequence"])
def test_crops_have_the_pixels_and_time_of_their_frame(source):
    crops = read_crops(extract_crops(source, "tracks.txt", "crops", camera="door"))
    assert len(crops) == 16 and set(crops.tracklet) == {f"door/{Path(source).stem}/{n}" for n in (1, 2)}
    assert np.allclose(crops.time, (crops.frame - 1) / 25)
    for row in crops.itertuples():
        assert_pixels(
            row.path, make_frame(row.frame)[8:40, slice(8, 24) if row.track == "1" else slice(40, 56)]
        )


def test_time_follows_a_variable_frame_rate_from_start_time():
    write_video("clip.mkv", milliseconds := [500, 540, 700, 1500, 1540, 1580, 3000, 3040])
    crops = read_crops(extract_crops("clip.mkv", "tracks.txt", "crops", start_time="1970-01-02T01:00+01:00"))
    assert np.allclose(crops.time.unique() - 86400, np.subtract(milliseconds, 500) / 1000)


@pytest.mark.parametrize(("frame_rate", "expected"), [(None, np.nan), (2, 3.5)])
def test_frame_directory_has_times_only_with_frame_rate(frame_rate, expected):
    crops = read_crops(extract_crops("sequence/img1", "tracks.txt", "crops", frame_rate=frame_rate))
    assert set(crops.video) == {"sequence"} and np.isclose(crops.time.iloc[-1], expected, equal_nan=True)


def test_rotated_video_is_cropped_upright():
    write_video("phone.mp4", rotation=-90)  # clockwise, as a phone records a portrait
    (path,) = read_crops(extract_crops("phone.mp4", write_tracks("2,1,1,1,20,60"), "crops")).path
    assert_pixels(path, np.asarray(Image.fromarray(make_frame(2)).rotate(-90, expand=True))[:60, :20])


def test_boxes_are_clipped_or_skipped_outside_the_frame():
    crops = read_crops(extract_crops("sequence", write_tracks("1,1,-9,31,20,40\n2,1,70,1,9,9"), "crops"))
    assert crops.frame.tolist() == [1]
    assert_pixels(crops.path[0], make_frame(1)[30:, :10])


def test_per_tracklet_keeps_the_first_and_last_visible_box():
    tracks = write_tracks(TRACKS.replace("8,2,41", "8,2,99"))
    crops = read_crops(extract_crops("clip.mp4", tracks, "crops", per_tracklet=2))
    assert crops.groupby("track").frame.agg(list).tolist() == [[1, 8], [1, 7]]


def test_first_frame_shifts_the_numbering():
    (path,) = read_crops(extract_crops("clip.mp4", write_tracks("0,1,1,1,9,9"), "crops", first_frame=0)).path
    assert_pixels(path, make_frame(1)[:9, :9])


@pytest.mark.parametrize(
    "text",
    [
        "3,7,11,6,20,40",
        "3,7,11,6,20,40,1,1,0.5\n3,8,1,1,5,5,0,7,1\n",
        "3.0,7.0,11,6,20,40,0,-1,-1,-1\n3,-1,1,1,5,5,0,-1,-1,-1\n",
        "x_min,y_min,x_max,y_max,tracker_id,frame_index\n10,5,30,45,7.0,3\n1,1,5,5,,3\n",
        "\ufeffDoor;;\r\n\r\nFrame;ID;x;y;W;H\r\n3; 7 ;10;5;20;40\r\n;;;;;\r\n",
    ],
    ids=["minimal", "ground truth", "untracked", "supervision", "spreadsheet"],
)
def test_read_tracks_gives_the_same_box_for_each_format(text):
    assert read_tracks(write_tracks(text)).to_numpy().tolist() == [[3, "7", 10, 5, 30, 45]]


@pytest.mark.parametrize("source", ["clip.mp4", "sequence"])
def test_frame_past_the_end_is_an_error_that_changes_nothing(source):
    extract_crops(source, "tracks.txt", "crops")
    expected = list_files()
    with pytest.raises(ValueError, match="frame 9, but source ends at frame 8"):
        extract_crops(source, write_tracks("1,5,1,1,9,9\n9,5,1,1,9,9"), "crops", overwrite=True)
    assert list_files() == expected


def test_failed_csv_write_restores_the_replaced_crops(monkeypatch):
    extract_crops("clip.mp4", "tracks.txt", "crops")
    expected = list_files()
    monkeypatch.setattr("vgosl.tracking.crops.write_text", lambda *_: Path("missing/crops.csv").touch())
    with pytest.raises(FileNotFoundError):
        extract_crops("clip.mp4", write_tracks("1,5,1,1,9,9"), "crops", overwrite=True)
    assert list_files() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,1,1,9,9", "pass first_frame=0"),
        ("1,-1,1,1,9,9", "run a tracker"),
        ("1,1,1,1,9,9\n1,1,2,2,9,9", "track 1 has two boxes in frame 1"),
        ("1,1,500,1,9,9", "no pixel of the 64×48 frame"),
        ("frame,id,x1,y1,x2,y2\n1,1,0.1,0.1,0.5,1.02", "fractions of the frame"),
        ("frame,id,x1,y1,x2,y2\n\n1,1,1,1,9", "bottom is '' in row 3"),
        ("frame,id,x1,y1,x2,y2\n1.5,1,1,1,9,9", "frame is 1.5 in row 2"),
        ("frame,id,x1,y1,x2,y2,camera\n1,1,1,1,9,9,a\n2,1,1,1,9,9,b", "camera column has the values a, b"),
        ("frame,id,cx,cy,w,h\n1,1,1,1,9,9", "needs the columns left and top"),
        ("frame,x1,y1,x2,y2\n1,1,1,9,9", "no header with the columns frame and track"),
    ],
)
def test_invalid_tracks_are_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        extract_crops("clip.mp4", write_tracks(text), "crops")


@pytest.mark.parametrize(
    "option", [{"per_tracklet": 1}, {"frame_rate": 0}, {"start_time": "noon"}, {"camera": ""}]
)
def test_invalid_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        extract_crops("clip.mp4", "tracks.txt", "crops", **option)


def test_truncated_video_is_rejected():
    Path("cut.mp4").write_bytes(Path("clip.mp4").read_bytes()[:500])
    with pytest.raises(ValueError, match=r"Cannot decode cut\.mp4"):
        extract_crops("cut.mp4", "tracks.txt", "crops")


def test_missing_frame_file_is_rejected():
    Path("sequence/img1/000004.png").unlink()
    with pytest.raises(ValueError, match=r"000003\.png is followed by 000005\.png"):
        extract_crops("sequence", write_tracks("5,1,1,1,9,9"), "crops")


def test_concurrent_calls_keep_all_rows_and_labels():
    cameras = ["door", "Door", "../..", "=1+1", "007", " a,b "]
    with ThreadPoolExecutor(3) as pool:
        (file,) = set(pool.map(lambda x: extract_crops("clip.mp4", "tracks.txt", "crops", camera=x), cameras))
    crops = read_crops(file)
    assert (
        crops.camera.value_counts().to_dict() == dict.fromkeys(cameras, 16) and crops.tracklet.nunique() == 12
    )
    assert {path.absolute() for path in Path("crops").rglob("*.jpg")} == set(map(Path, crops.path))
    assert crops.path.str.lower().is_unique


def test_same_camera_and_video_need_overwrite_which_keeps_other_rows():
    extract_crops("clip.mp4", "tracks.txt", "crops", camera="yard")
    file = extract_crops("clip.mp4", "tracks.txt", "crops", camera="door")
    pd.read_csv(file).assign(note="checked").to_csv(file, index=False, sep=";")
    with pytest.raises(FileExistsError, match="camera='door' and video='clip'"):
        extract_crops("clip.mp4", "tracks.txt", "crops", camera="door")
    crops = read_crops(
        extract_crops("clip.mp4", write_tracks("1,5,1,1,9,9"), "crops", camera="door", overwrite=True)
    )
    assert crops.note.tolist() == ["checked"] * 16 + [""] and len(list(Path("crops").rglob("*.jpg"))) == 17


def test_overwrite_does_not_delete_other_files():
    with pytest.raises(FileExistsError, match="is not a crop"):
        extract_crops("sequence", "tracks.txt", ".", camera="sequence", video="img1", overwrite=True)
    assert len(list(Path("sequence/img1").iterdir())) == FRAME_COUNT


def test_tracks_with_identities_load_as_a_dataset():
    tracks = pd.DataFrame(
        {"frame": [1, 2] * 4, "track": np.repeat(range(4), 2), "x1": 0, "y1": 0, "w": 9, "h": 9}
    )
    for camera in ("door", "yard"):
        extract_crops("clip.mp4", tracks.assign(identity=tracks.track + 10), "crops", camera=camera)
    data = load_dataset("crops")
    rows = pd.concat([data.train, data.query, data.gallery])
    assert rows.groupby("identity").tracklet.nunique().to_dict() == dict.fromkeys(["10", "11", "12", "13"], 2)


@pytest.mark.parametrize("source", ["clip.mp4", "sequence", "sequence/img1", "tracks.txt", "boxes.csv"])
@pytest.mark.parametrize("read", [load_dataset, lambda path: decode_images([path], (8, 4), "bilinear")])
def test_uncropped_input_says_to_crop_first(source, read):
    Path("boxes.csv").write_text("frame,track_id,x1,y1,x2,y2\n1,1,0,0,9,9\n")
    with pytest.raises(ValueError, match=r"Crop them first: vgosl\.extract_crops"):
        read(source)
