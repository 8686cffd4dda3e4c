"""Write the site's results pages from the committed reports: real data first, then the demo, then speed."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from vgosl.escaping import escape_markdown
from vgosl.reporting.output import read_report_records, sort_report_names

# The subdirectory of results/ for each section, with the section's title and introduction.
SECTIONS = {
    "real": ("Real data", "[Findings](guides/findings.ipynb) interprets these reports."),
    "demo": ("Demo", "These use synthetic images: they show that the code runs, not that a method is better."),
    "speed": ("Speed", "[Speed](guides/speed.ipynb) describes the benchmarks and their reference code."),
}
# A profile's reports are split into pages by the prefix of their names. The first match applies.
PAGE_TITLES = {
    "table": "VGOSL tables",
    "figure": "VGOSL figures",
    "spt_table": "SPT tables",
    "spt_figure": "SPT figures",
    "": "Other experiments",
}
Records = Mapping[str, Mapping[str, Any]]


def iter_pages(report_directory: Path) -> Iterator[tuple[str, str, Records]]:
    "Yield the path below results/, the title and the report records of each page for `report_directory`."
    records, profile = read_report_records(report_directory), report_directory.name
    records = {name: records[name] for name in sort_report_names(records) if not records[name]["overrides"]}
    if profile == "benchmarks":
        yield from ((f"speed/{name}", record["title"], {name: record}) for name, record in records.items())
        return
    for prefix, title in PAGE_TITLES.items():
        if page_records := {name: records.pop(name) for name in list(records) if name.startswith(prefix)}:
            section = "demo" if profile == "demo" else "real"
            yield f"{section}/{profile}-{prefix or 'other'}", f"{title} ({profile})", page_records


def render_report(record: Mapping[str, Any], report_directory: Path, page_directory: Path) -> list[str]:
    "Return the Markdown blocks of `record`, and copy its files from `report_directory` into `page_directory`."
    if record.get("private"):
        return [
            "This report shows real people, so it is not committed. `make reports` writes it to `private/`."
        ]
    blocks, links = [], []
    (output_directory := page_directory / report_directory.name).mkdir(parents=True, exist_ok=True)
    for path in (report_directory / filename for filename in record["files"]):
        if path.suffix == ".md":
            blocks.append(path.read_text(encoding="utf-8").partition("\n")[2])  # without its title
            continue
        shutil.copy(path, output_directory)
        url = quote(f"{report_directory.name}/{path.name}")
        links.append(f"[{path.suffix[1:]}]({url})")
        if path.suffix == ".png":
            blocks += [f"![]({url})", escape_markdown(record["caption"])]
    return [*blocks, f"Files: {' · '.join(links)}"] if links else blocks


def write_results_pages(reports_directory: Path, site_directory: Path) -> str:
    "Write pages for `reports_directory` into `site_directory`/results, and return the Markdown of their index."
    report_directories = [path for path in sorted(reports_directory.glob("*/")) if path.name != "records"]
    pages = [(directory, *page) for directory in report_directories for page in iter_pages(directory)]
    index_entries: dict[str, list[str]] = {section: [] for section in SECTIONS}
    for order, (report_directory, page_name, page_title, records) in enumerate(pages):
        section, path = page_name.partition("/")[0], site_directory / f"results/{page_name}.qmd"
        url = quote(f"results/{page_name}.qmd")
        blocks = [f"---\ntitle: {json.dumps(page_title)}\norder: {order}\nbody-classes: results\n---"]
        entries = [f"- [{escape_markdown(page_title)}]({url})"]
        for name, record in records.items():
            if record["title"] != page_title:
                title, anchor = escape_markdown(record["title"]), re.sub(r"\W", "-", name)
                blocks.append(f"## {title} {{#{anchor}}}")
                entries.append(f"    - [{title}]({url}#{anchor})")
            blocks += render_report(record, report_directory, path.parent)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
        index_entries[section] += entries
    return "\n\n".join(
        f"## {title}\n\n{introduction}\n\n" + "\n".join(index_entries[section])
        for section, (title, introduction) in SECTIONS.items()
        if index_entries[section]
    )
