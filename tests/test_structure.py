"""The rules of docs/code.md."""

import ast
import graphlib

import pytest
from helpers import ROOT

PACKAGE = ROOT / "hf_multifile"
STAGES = [
    *("errors", "utils", "checks", "compat", "process", "filters", "options"),
    *("reading", "tokens", "chat", "cache", "data", "history", "training"),
    *("config", "arguments", "builder", "__init__", "cli", "__main__"),
]
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in sorted(PACKAGE.rglob("*.py"))}
# Public, although they look private: named tuples' methods, and the way out of a process without clean-up.
NOT_PRIVATE = {"_replace", "_asdict", "_make", "_fields", "_exit"}


def nodes(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text())))


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NOT_PRIVATE


def imports(module):
    """Each module of the package that it imports, with the name that it takes from there."""
    for node in nodes(module):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("hf_multifile") for alias in node.names)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hf_multifile"):
            for alias in node.names:
                parts = node.module.split(".")[1:]
                candidates = (".".join(each) for each in ([*parts, alias.name], parts, [*parts, "__init__"]))
                yield next(name for name in candidates if name in MODULES), alias.name


def test_a_stage_imports_only_from_those_before_it():
    def stage(module):
        return STAGES.index(module.split(".")[0])

    assert [(module, other) for module in MODULES for other, _ in imports(module) if stage(other) > stage(module)] == []


def test_there_is_no_import_cycle():
    graph = {module: {other for other, _ in imports(module)} for module in MODULES}
    graph["data.table"].remove("data.source")  # a source is a table, and a table only names that type
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_compat_uses_a_private_name_of_another_module():
    found = []
    for module in MODULES.keys() - {"compat"}:
        own, used = set(), {name for _, name in imports(module)}
        for node in nodes(module):
            if isinstance(node, ast.FunctionDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute):
                is_definition = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
                (own if is_definition else used).add(node.attr)
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "setattr", "hasattr"):
                used.add(getattr(node.args[1], "value", "") if isinstance(node.args[1], ast.Constant) else "")
            elif isinstance(node, ast.ImportFrom | ast.Import):
                paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
                used.update(part for path in paths for part in path.split("."))
        found += [(module, name) for name in used - own if is_private(name)]
    assert found == []


@pytest.mark.parametrize("word", ["f_back", "f_locals", "currentframe", "inspect.stack"])
def test_only_compat_looks_at_the_call_stack(word):
    assert {module for module, path in MODULES.items() if word in path.read_text()} <= {"compat"}


def test_nothing_forks():
    names = {getattr(node, "attr", getattr(node, "value", None)) for module in MODULES for node in nodes(module)}
    assert not names & {"fork", "forkpty", "forkserver"}


def test_the_map_names_every_module():
    page = (ROOT / "docs/code.md").read_text()
    assert [
        path.stem for path in MODULES.values() if not path.stem.startswith("__") and f"`{path.stem}`" not in page
    ] == []
