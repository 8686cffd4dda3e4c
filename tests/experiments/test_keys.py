"""Digests of user code follow statements and constants, and ignore comments and unreferenced code."""

import importlib
import sys
from itertools import count

import pytest

from vgosl.experiments.keys import get_class_versions, get_source_digests, hash_package, hash_user_code

SOURCE = """
SCALE = 2

def helper(x, shift=1):
    return SCALE * x + shift

def unused():
    return 0

class Model:
    def loss(self, x):
        return helper(x)

    def features(self, x):
        return -x

    def forward(self, x):
        return self.features(x)
"""
IMPORTS = """
import types, torch, numpy as np, pandas as pd, torchvision.transforms as T
from pathlib import Path
from torch import nn
"""


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    "A function that imports a text as the module `mine`, each time from a new file."
    indices = count()

    def import_module(source):
        (directory := tmp_path / str(next(indices))).mkdir()
        (directory / "mine.py").write_text(source)
        monkeypatch.syspath_prepend(directory)
        sys.modules.pop("mine", None)
        return importlib.import_module("mine")

    yield import_module
    sys.modules.pop("mine", None)


def execute_source(source):
    exec(source, namespace := {"__name__": "typed_at_a_prompt"})
    return namespace["Model"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("return helper(x)", '"Why."\n        return helper( x )  # a comment', set()),
        ("loss(self, x)", "loss(self, x: float) -> float", set()),
        ("return 0", "return 1", set()),
        ("return -x", "return x", set()),
        ("SCALE = 2", "SCALE = 3", {"SCALE"}),
        ("shift=1", "shift=2", {"helper"}),
        ("+ shift", "- shift", {"helper"}),
        ("helper(x)", "helper(self.features(x))", {"Model.loss", "Model.features"}),
        ("helper(x)", "helper(self(x))", {"Model.loss", "Model.forward", "Model.features"}),
    ],
)
def test_hash_user_code_changes_only_for_edited_training_code(import_source, old, new, expected):
    before, after = (hash_user_code(import_source(text).Model) for text in (SOURCE, SOURCE.replace(old, new)))
    assert {name for name in before | after if before.get(name) != after.get(name)} == expected


def test_hash_user_code_includes_scoring_members_on_request(import_source):
    sources = SOURCE, SOURCE.replace("return -x", "return x")
    before, after = (hash_user_code(import_source(text).Model, scoring=True) for text in sources)
    assert before["Model.features"] != after["Model.features"]


def test_hash_user_code_uses_bytecode_without_source():
    sources = SOURCE, "# a comment\n" + SOURCE, SOURCE.replace("+ shift", "- shift")
    original, commented, edited = (hash_user_code(execute_source(text)) for text in sources)
    assert original == commented != edited


@pytest.mark.parametrize(
    "constant",
    [
        "[1, {0}]",
        "np.array([{0}])",
        "nn.Dropout(0.{0})",
        "nn.Sequential(nn.Dropout(0.{0}))",
        "lambda: {0}",
        "types.SimpleNamespace(w={0})",
        "T.Compose([T.ColorJitter(0.{0})])",
        "nn.CrossEntropyLoss(torch.tensor([{0}.0]))",
        "torch.distributions.Beta({0}.0, 1.0)",
        "pd.Series([{0}])",
        "Path('runs/{0}/weights')",
    ],
)
def test_hash_user_code_covers_constant(constant):
    sources = [IMPORTS + SOURCE.replace("2", constant.format(value)) for value in (2, 2, 3)]
    original, repeated, edited = (hash_user_code(execute_source(text)) for text in sources)
    assert original == repeated != edited


@pytest.mark.parametrize(
    ("initial", "statement"),
    [
        ("[]", "LOG.append(x)"),
        ("{}", "LOG[x] = x"),
        ("{'a': []}", "LOG['a'].append(x)"),
        ("{'a': 0}", "LOG['a'] += x"),
        ("0", "global LOG; LOG += x"),
        ("__import__('types').SimpleNamespace(count=0)", "LOG.count += x"),
    ],
)
def test_hash_user_code_ignores_variable_that_the_code_modifies(import_source, initial, statement):
    source = f"LOG = {initial}" + SOURCE.replace("return helper(x)", f"{statement}; return helper(x)")
    model = import_source(source).Model
    before = hash_user_code(model), get_source_digests(model)["user"]
    model().loss(1)
    assert (hash_user_code(model), get_source_digests(model)["user"]) == before


@pytest.mark.parametrize(
    "source",
    [
        "class Model:\n    def loss(self, x):\n        from mine import helper\n        return helper(x)",
        "import mine\nclass Model:\n    def loss(self, x):\n        return mine.helper(x)",
    ],
)
def test_hash_user_code_follows_user_modules(import_source, source):
    import_source(SOURCE)
    before = hash_user_code(execute_source(source))
    import_source(SOURCE.replace("+ shift", "- shift"))
    assert hash_user_code(execute_source(source))["helper"] != before["helper"]


@pytest.mark.parametrize("constant", ["[nn.Dropout(0.{}), nn.Dropout(0.{})]", "[lambda: {}, lambda: {}]"])
def test_hash_user_code_covers_order_of_values(constant):
    sources = [IMPORTS + SOURCE.replace("2", constant.format(*values)) for values in ((1, 2), (2, 1))]
    original, swapped = (hash_user_code(execute_source(text)) for text in sources)
    assert original != swapped


def test_hash_user_code_ignores_class_attribute_that_is_appended_to(import_source):
    source = SOURCE.replace("return helper(x)", "self.log.append(x)") + "    log = []"
    before = hash_user_code(model := import_source(source).Model)
    model().loss(1)
    assert model.log == [1] and hash_user_code(model) == before


def test_source_digests_describe_loaded_code_after_file_edit(import_source):
    module, edited = import_source(SOURCE), SOURCE.replace("+ shift", "- shift")
    before = get_source_digests(module.Model)["user"]
    with open(module.__file__, "w") as file:  # noqa: PTH123
        file.write(edited)
    assert get_source_digests(module.Model)["user"] == before
    assert get_source_digests(import_source(edited).Model)["user"] != before


def test_hash_package_matches_nothing_if_modified_after_import(monkeypatch):
    assert hash_package() == hash_package()
    monkeypatch.setattr("vgosl.IMPORT_TIME", -1)
    assert hash_package() != hash_package()


def test_get_class_versions_covers_base_classes_once():
    base = type("Base", (), {"version": 2})
    assert get_class_versions(type("Derived", (base,), {})) == {"Base": 2}
    assert get_class_versions(type("Derived", (), {"version": 1})) == {}
