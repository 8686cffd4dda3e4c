"""The site lists every page, its links resolve, and its generated pages match their sources."""

import inspect
import json
import re
import shutil
from pathlib import Path
from typing import Annotated, Literal

import pytest
import yaml
from pydantic import Field, PositiveInt

import vgosl
from site_generator import reference, results
from vgosl.config import FIELDS
from vgosl.methods.registry import configure

ROOT = Path(__file__).parents[1]
NBS = ROOT / "nbs"
NOTEBOOKS = [path for path in sorted(NBS.rglob("*.ipynb")) if ".ipynb_checkpoints" not in path.parts]


def find_sidebar_notebooks(entry):
    if isinstance(entry, list):
        return [path for item in entry for path in find_sidebar_notebooks(item)]
    if isinstance(entry, dict):
        return find_sidebar_notebooks(entry.get("contents") or entry.get("auto") or entry["href"])
    paths = NBS.glob(entry) if "*" in entry else [NBS / entry]
    return [path for path in paths if path.suffix == ".ipynb" and ".ipynb_checkpoints" not in path.parts]


def test_sidebar_lists_every_notebook_once():
    sidebar = yaml.safe_load((NBS / "sidebar.yml").read_bytes())["website"]["sidebar"]
    assert sorted(find_sidebar_notebooks(sidebar)) == NOTEBOOKS


def test_links_between_pages_resolve():
    links = [
        (path, target)
        for path in NOTEBOOKS
        for cell in json.loads(path.read_bytes())["cells"]
        if cell["cell_type"] == "markdown"
        for target in re.findall(r"\]\(([^:()#]+\.(?:ipynb|qmd))[#)]", "".join(cell["source"]))
    ]
    assert links
    assert not [
        f"{path.relative_to(NBS)}: {target}"
        for path, target in links
        if not any((path.parent / filename).exists() for filename in (target, f"{target}.py"))
    ]


def test_every_public_parameter_has_description():
    names = reference.find_undocumented_names()
    assert not names, f"Add a trailing comment or a docstring to: {', '.join(names)}"


def test_api_reference_matches_runtime_signatures():
    page = reference.render_api_reference()
    assert not [name for name in vgosl.__all__ if f"{{#{name}}}" not in page]
    assert not [target for target in re.findall(r"\]\((\S+\.ipynb)\)", page) if not (NBS / target).exists()]
    functions = reference.get_public_functions()
    assert {"train", "Gallery", "Gallery.open", "Method.embed", "Run.load", "Table.save"} <= set(functions)
    for name, function in functions.items():
        expected = [
            each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")
        ]
        parameters = [each for each in reference.read_parameters(function) if each.name != "*"]
        assert [(each.name.lstrip("*"), bool(each.default)) for each in parameters] == [
            (each.name, each.default is not each.empty) for each in expected
        ], name


def test_render_call_shows_comments_defaults_and_sections():
    def resize(
        image: "bytes",  # Pixels [H, W], as `a | b`
        *,
        size: int | None = 8,  # Width | height  # noqa: RUF100
        **options,
    ) -> str:
        """Resize `image`.

        Returns:
            The path of
            the result.

        Raises:
            ValueError: If `size` < 1.
        """

    signature, prose, table, sections = reference.render_call("resize", resize, inspect.getdoc(resize))
    assert signature == "```python\nresize(image, *, size=8, **options) -> str\n```"
    assert prose.strip() == "Resize `image`."
    assert table.splitlines()[2:] == [
        r"| `image` | `bytes` |  | Pixels \[H, W\], as `a | b` |",
        r"| `size` | `int | None` | `8` | Width \| height |",
        "| `**options` |  |  |  |",
    ]
    assert sections == "**Returns:** The path of the result.\n\n**Raises:**\n\n- `ValueError`: If `size` \\< 1."


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        (PositiveInt | None, "int > 0 | None"),
        (Annotated[float, Field(ge=0, lt=1)], "float ≥ 0 and < 1"),
        (Literal["sum", "halves"], "'sum' | 'halves'"),
        (tuple[PositiveInt, ...], "tuple[int, ...]"),
    ],
)
def test_format_type_shows_bounds(hint, expected):
    assert reference.format_type(hint) == expected


@pytest.mark.parametrize("method", ["baseline", "vgosl", "spt", "dpm-spt", "vgosl-fast"])
def test_configuration_reference_lists_every_field_and_option(method):
    page = reference.render_configuration_reference()
    assert not [name for name in (method, *FIELDS, *configure(method).options) if f"\n| `{name}` |" not in page]


def test_results_pages_show_each_report_once_with_real_data_first(tmp_path):
    index = results.write_results_pages(ROOT / "reports", tmp_path)
    assert re.findall("^## (.*)", index, re.M) == ["Real data", "Demo", "Speed"]
    pages = {path: path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.qmd")}
    assert {tmp_path / url for url in re.findall(r"\((results/[^#)]+)", index)} == set(pages)
    for path, page in pages.items():
        assert all((path.parent / url).exists() for url in re.findall(r"\]\(([^:)]+\.(?:png|csv|tex))\)", page))
    for report in ("cpu/table6", "demo/table4"):
        table = (ROOT / f"reports/{report}.md").read_text(encoding="utf-8").partition("\n")[2]
        assert sum(table in page for page in pages.values()) == 1


@pytest.mark.parametrize("fields", [{"private": True}, {"overrides": {"epochs": 1}}])
def test_results_pages_omit_private_and_custom_figures(tmp_path, fields):
    (report_directory := tmp_path / "reports/cpu").mkdir(parents=True)
    record = json.loads((ROOT / "reports/demo/figure1.json").read_bytes())
    (report_directory / "figure1.json").write_text(json.dumps(record | fields))
    shutil.copy(ROOT / "reports/demo/figure1.png", report_directory)
    results.write_results_pages(tmp_path / "reports", tmp_path / "site")
    assert not list(tmp_path.glob("site/**/*.png"))
