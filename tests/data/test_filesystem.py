"""Extracting zip archives."""

import zipfile

import pytest

from vgosl.data import filesystem
from vgosl.data.loading import load_dataset


@pytest.mark.parametrize("name", ["../out.jpg", "a/../../out.jpg", "..\\out.jpg", "C:/out.jpg", "{}/out.jpg"])
def test_extract_archive_rejects_path_outside_directory(tmp_path, monkeypatch, name):
    monkeypatch.setenv("VGOSL_CACHE", str(tmp_path / "cache"))
    with zipfile.ZipFile(tmp_path / "crops.zip", "w") as archive:
        archive.writestr("ann/1.jpg", "pixels")
        archive.writestr(name.format(tmp_path), "pixels")
    with pytest.raises(ValueError, match="outside its directory"):
        load_dataset(tmp_path / "crops.zip")
    assert not list(tmp_path.rglob("*.jpg"))


@pytest.mark.parametrize("defect", ["MAX_BYTES", "MAX_FILES", "truncated", "corrupt"])
def test_extract_archive_rejects_oversized_or_corrupt_zip(tmp_path, monkeypatch, defect):
    monkeypatch.setenv("VGOSL_CACHE", str(tmp_path / "cache"))
    file = tmp_path / "crops.zip"
    with zipfile.ZipFile(file, "w") as archive:
        for n in range(3):
            archive.writestr(f"ann/{n}.jpg", f"pixels {n}")
    if defect.startswith("MAX"):
        monkeypatch.setattr(filesystem, defect, 2)
    else:
        content = file.read_bytes()
        file.write_bytes(content[:100] if defect == "truncated" else content.replace(b"pixels 2", b"pixels 9"))
    with pytest.raises(ValueError, match="exceeds the limit" if defect.startswith("MAX") else "Cannot extract"):
        load_dataset(file)
    assert not list(tmp_path.rglob("*.jpg"))
