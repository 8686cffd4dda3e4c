"""Decoding images, in this process and in workers."""

import os

import numpy as np
import pytest
from dataset_helpers import make_image
from PIL import Image

from vgosl.data.batching import iter_image_batches
from vgosl.data.cache import hash_files
from vgosl.data.images import ImageDecodeError, decode_images, read_image


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16", "I;16B", "EXIF"])
def test_read_image_converts_mode_to_upright_rgb(tmp_path, mode):
    expected = (
        make_image(0).quantize() if mode == "P" else make_image(0).convert("L" if mode[0] in "LI" else "RGB")
    )
    file, exif = tmp_path / "image", Image.Exif()
    if mode == "EXIF":
        exif[0x0112] = 8
        expected.transpose(Image.Transpose.ROTATE_270).save(file, "JPEG", exif=exif, quality=95)
    elif mode.startswith("I"):
        values = (np.asarray(expected, np.uint16) * 257).astype(">u2" if mode.endswith("B") else "<u2")
        Image.fromarray(values).save(file, "TIFF")
    else:
        expected.convert(mode).save(file, "JPEG" if mode == "CMYK" else "PNG", quality=95)
    with Image.open(file) as opened:
        for source in (file, opened):
            assert np.abs(np.asarray(read_image(source), int) - np.asarray(expected.convert("RGB"))).mean() < 8


def test_decode_images_rejects_oversized_file_from_its_size(tmp_path):
    make_image(0).save(file := tmp_path / "scan.tif")
    os.truncate(file, 7 * 10**9)  # sparse
    for read_files in (hash_files, lambda paths: decode_images(paths, (8, 4), "bilinear")):
        with pytest.raises(ImageDecodeError, match=r"scan\.tif: it has 7,000,000,000 bytes"):
            read_files([file])


@pytest.mark.slow
def test_iter_image_batches_keeps_order_and_errors_in_workers():
    images = [np.full((6, 8, 3), index, np.uint8) for index in range(33)]
    assert np.array_equal(np.concatenate([*iter_image_batches(images, (6, 8), batch=2, workers=2)]), images)
    with pytest.raises(ImageDecodeError, match=r"absent\.jpg") as caught:
        list(iter_image_batches([*images, "absent.jpg"], (6, 8), batch=2, workers=2))
    assert list(caught.value.reasons) == ["absent.jpg"]
