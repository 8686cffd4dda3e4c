"""Generated train, query and gallery splits."""

import numpy as np
import pytest

from vgosl.data.dataset import Dataset, make_split_frame
from vgosl.data.splits import hold_out_identities, split_identities


def make_random_frame(seed, camera_count, image_count=150, identity_count=50):
    "Return rows in which some identities have one image, or one camera."
    rng = np.random.default_rng(seed)
    identities, cameras = rng.integers([identity_count, camera_count], size=(image_count, 2)).T
    return make_split_frame([f"{index}.jpg" for index in range(image_count)], identities, cameras)


@pytest.mark.parametrize("camera_count", [1, 2, 3, 6])
def test_hold_out_identities_gives_every_query_a_match(camera_count):
    frame = make_random_frame(camera_count, camera_count)
    data = hold_out_identities(Dataset("random", frame, make_split_frame(), make_split_frame()), 0.5)
    assert data.query.identity.nunique() > 15
    for row in data.query.itertuples():
        is_other_camera = (data.gallery.camera != row.camera) | (camera_count == 1)
        assert ((data.gallery.identity == row.identity) & is_other_camera).any()


@pytest.mark.parametrize("seed", range(4))
def test_split_identities_keeps_each_split_as_dataset_grows(seed):
    frame = make_random_frame(seed, 3, image_count=1200, identity_count=300)
    final_train = set(split_identities(frame)[0].identity)
    assert 0.68 < len(final_train) / frame.identity.nunique() < 0.82
    for row_count in (150, 300, 600):  # identities are added, and existing ones gain images and cameras
        train, _, _ = split_identities(frame[:row_count])
        assert set(train.identity) == final_train & set(frame.identity[:row_count])


@pytest.mark.parametrize("identity_count", [3, 4, 5])
def test_split_identities_keeps_both_splits_of_small_dataset(identity_count):
    for first in range(0, 100, 5):
        identities = [*range(first, first + identity_count)] * 2
        train, query, _ = split_identities(make_split_frame(list("abcdefghij")[: len(identities)], identities))
        assert query.identity.nunique() >= 2 and train.identity.nunique() >= min(2, identity_count - 2)


def test_split_identities_rejects_one_tracklet_per_identity():
    frame = make_random_frame(0, 1)
    with pytest.raises(ValueError, match="no identity has two tracklets"):
        split_identities(frame.assign(tracklet=frame.identity))


def test_split_identities_drops_cameras_if_no_identity_has_two():
    frame = make_random_frame(0, 1)
    assert split_identities(frame.assign(camera=frame.identity))[1].camera.isna().all()
