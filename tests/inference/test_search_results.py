"""The text and HTML representations of search results."""

from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest

import vgosl
from vgosl.inference.search_results import Results


@pytest.fixture
def results():
    data = vgosl.load_dataset("demo")
    table = {"query_index": 0, "query_path": data.query.path[0], "row": [0, 1, 6], "distance": [0.3, 0.4, 0.9]}
    table |= {"path": [*data.gallery.path[:2], None], "label": ["<b>Ann</b>", None, "$5 & $6"]}
    return Results(table | {"match": [True, True, False]})


def parse_html(results):
    parser, tags, text = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), text.append
    parser.feed(results._repr_html_())
    return tags, text


def test_repr_shows_file_names_and_leaves_paths_unchanged(results):
    path = results.path[0]
    with pd.option_context("display.max_columns", 2, "display.max_colwidth", 8):
        assert f"…/{Path(path).name}" in repr(results)
    assert results.path[0] == path


def test_html_escapes_labels(results):
    tags, text = parse_html(results)
    assert tags.count("img") == 3 and "b" not in tags and {"<b>Ann</b>", "$5 & $6"} <= set(text)


def test_html_marks_query_without_match(results):
    assert "no match" in parse_html(results[2:])[1] and "no match" not in parse_html(results)[1]


def test_html_omits_unreadable_images(results):
    assert parse_html(results.assign(path="moved.png"))[0].count("img") == 1


def test_html_states_truncation(results):
    assert "20 of 90 results are shown." in parse_html(pd.concat([results] * 30))[1]


def test_derived_frames_render_as_tables(results):
    for frame in (results[["label"]], results[:0], results.describe(include="all"), results.isna().T):
        assert "table" in parse_html(frame)[0] and "b" not in parse_html(frame)[0]
