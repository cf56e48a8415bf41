"""The source keeps its layout: imports run one way, and private names stay in their places."""

import ast
import functools
import graphlib
import re
import tomllib

import pytest

from support import BUILT_IN, ROOT

CORE = [
    *("base", "config", "hooks", "ops", "spaces", "xla", "batch", "models", "replay"),
    *("parts", "envs", "storage", "datasets", "policy", "teams", "loop", "runners", "runs"),
    "live",
]
LAYERS = [*(f"core/{name}" for name in CORE), "registry", "api", "plugins"]
WITHOUT_TENSORFLOW = ["core/base", "core/config", "core/hooks", "core/storage"]
MOST_FILES = 16


@functools.cache
def nodes(layer):
    files = sorted((ROOT / layer).rglob("*.py"))
    assert files
    return [(path, node) for path in files for node in ast.walk(ast.parse(path.read_text()))]


def imported(node):
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "Imports are absolute."
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def layer_of(module):
    folder = module.removeprefix("hookrl").replace(".", "/") + "/"
    return next((layer for layer in LAYERS if folder.startswith(f"/{layer}/")), "api")


def module_of(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("api.")
    return f"hookrl.{name}".removesuffix(".__init__")


def test_every_part_of_the_core_has_its_place_its_tests_and_is_shipped():
    assert {path.parent.name for path in (ROOT / "core").glob("*/*.py")} == set(CORE)
    assert {path.parent.name for path in (ROOT / "tests/core").glob("*/test_*.py")} == set(CORE)
    shipped = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {module_of(path) for path in (ROOT / "core").rglob("__init__.py")} <= set(shipped)


def test_no_folder_of_the_core_is_crowded():
    for folder in {path.parent for path in (ROOT / "core").rglob("*.py")}:
        assert len(list(folder.glob("*.py"))) <= MOST_FILES, folder


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    for path, node in nodes(layer):
        for module in imported(node):
            package = module.partition(".")[0]
            if package == "hookrl":
                assert LAYERS.index(layer_of(module)) <= LAYERS.index(layer), (path, module)
            if layer in WITHOUT_TENSORFLOW:
                assert package not in ("tensorflow", "keras"), (path, module)


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and for annotations count too."""
    everything = [pair for layer in LAYERS for pair in nodes(layer)]
    needs = {module_of(path): set() for path, _ in everything}
    for path, node in everything:
        for name in imported(node):
            needs[module_of(path)].add(name if name in needs else name.rpartition(".")[0])
    del needs["hookrl"]  # It imports each public name only when that is first used.
    assert "hookrl.core.loop.group" in needs["hookrl.core.loop.loop"]
    graphlib.TopologicalSorter(needs).prepare()  # Its error names the circle.


@pytest.mark.parametrize("layer", [x for x in LAYERS if x not in ("core/xla", "core/runners")])
def test_what_a_library_keeps_private_is_used_in_two_packages_only(layer):
    """ruff's SLF001 finds private attributes. This finds private modules."""
    for path in (ROOT / layer).rglob("*.py"):
        private = r"tensorflow\.(python|compiler)|keras\.src|ray\._"
        assert not re.search(private, path.read_text()), path


@pytest.mark.parametrize("folder", ["tests", "core"])
def test_nothing_is_patched_that_does_not_exist(folder):
    """A patch that makes its own target would go on passing after the real one has gone."""
    for path, node in nodes(folder):
        if isinstance(node, ast.keyword):
            assert node.arg not in ("create", "raising"), path


@pytest.mark.parametrize("layer", LAYERS[:-2])
def test_the_engine_knows_no_algorithm_by_name(layer):
    texts = {node.value for _, node in nodes(layer) if isinstance(node, ast.Constant)}
    assert not texts & set(BUILT_IN["hookrl.algorithms"])
