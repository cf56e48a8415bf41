"""Imports run one way."""

import ast

import pytest

from support import BUILT_IN, ROOT

CORE = [
    "base",
    "config",
    "hooks",
    "ops",
    "spaces",
    "batch",
    "models",
    "replay",
    "datasets",
    "xla",
    "agent",
    "envs",
    "policy",
    "loop",
    "runners",
    "runs",
]
LAYERS = [*(f"core/{name}" for name in CORE), "registry", "api", "plugins"]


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


def test_every_part_of_the_core_has_its_place():
    assert {path.parent.name for path in (ROOT / "core").glob("*/*.py")} == set(CORE)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    for path, node in nodes(layer):
        for module in imported(node):
            package = module.partition(".")[0]
            if package == "hookrl":
                assert LAYERS.index(layer_of(module)) <= LAYERS.index(layer), (path, module)
            if layer in ("core/base", "core/config", "core/hooks", "registry"):
                assert package not in ("tensorflow", "keras"), (path, module)


@pytest.mark.parametrize("layer", LAYERS[:-2])
def test_the_engine_knows_no_algorithm_by_name(layer):
    texts = {node.value for _, node in nodes(layer) if isinstance(node, ast.Constant)}
    assert not texts & set(BUILT_IN["hookrl.algorithms"])
