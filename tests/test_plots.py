"""The image grid accepts every image type, and the theme does not affect a notebook's other plots."""

import subprocess
import sys

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
from PIL import Image

from vgosl.plots import show_images


def test_show_images_accepts_paths_images_arrays_and_masks(tmp_path, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    images = [Image.new("RGB", (32, 32), color) for color in ("blue", "orange")]
    images[0].save(path := tmp_path / "blue.png")
    batch = np.stack([np.asarray(image) for image in images])
    cases = [([path, str(path), images[0], batch[0]], 4), (batch, 2), ([batch, np.ones((1, 8, 4), bool)], 3)]
    for rows, expected_count in cases:
        show_images(rows, titles=["$5_$"])
        plt.gcf().canvas.draw()
        shown = [image.get_array() for ax in plt.gcf().axes for image in ax.images]
        assert len(shown) == expected_count and np.array_equal(shown[0], batch[0])
        plt.close()


def test_show_images_rejects_empty_list():
    with pytest.raises(ValueError, match="no images"):
        show_images([])


@pytest.mark.slow
def test_use_theme_preserves_inline_display_of_later_plots(monkeypatch, tmp_path):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    sources = [
        "import numpy as np\nfrom vgosl.plots import show_images\nshow_images([np.zeros((4, 4))])",
        "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbformat.write(notebook, path := tmp_path / "plots.ipynb")
    command = [sys.executable, "-m", "papermill", path, path, "--kernel", "python3", "--language", "python"]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
    cells = nbformat.read(path, 4).cells
    assert [sum("image/png" in each.get("data", {}) for each in cell.outputs) for cell in cells] == [1, 1]
