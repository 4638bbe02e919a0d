"""Imports run one way and form no cycle. Type-only imports and those inside functions count too."""

import ast
import functools
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "liger_models"
LINKED = ["kernels", "architectures", "weights"]  # top-level folders that the wheel installs inside the package
PEERS = {"transformers", "peft", "trl", "accelerate", "liger_kernel"}

# The folders and files of the package, lowest first. Each may import only those before it.
LAYERS = """
kernels architectures weights options losses functional nn model graphs lora tokenizer images
generation data saving ecosystem classifier loading export training evaluation commands trl
""".split()  # noqa: SIM905


def modules(root):
    """Module name -> its file. `rglob` does not follow the links inside the package."""
    found = {}
    for folder in PACKAGE, *LINKED:
        for path in (root / folder).rglob("*.py"):
            parts = path.relative_to(root).with_suffix("").parts
            name = ".".join(parts if folder == PACKAGE else (PACKAGE, *parts))
            found[name.removesuffix(".__init__")] = path
    return found


@functools.cache
def imports(path):
    """Each dotted name that a file imports, and whether it does so inside a function or a condition."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    return [
        (f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name, node not in tree.body)
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


def import_graph(root):
    """Module -> the package's modules that it imports. `from a import b` is an import of `a.b` if that is a module."""
    files, graph = modules(root), defaultdict(set)
    for module, path in files.items():
        for name, _ in imports(path):
            if target := next((found for found in (name, name.rpartition(".")[0]) if found in files), None):
                graph[module].add(target)
    return graph


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def upward_imports(graph):
    def rank(module):  # the package's own __init__.py holds the public names, so it is above everything
        return len(LAYERS) if module == PACKAGE else LAYERS.index(module.split(".")[1])

    return sorted((module, target) for module in graph for target in graph[module] if rank(target) > rank(module))


@pytest.fixture(scope="module")
def graph():
    return import_graph(ROOT)


def test_every_folder_and_file_has_a_layer():
    assert {name.split(".")[1] for name in modules(ROOT) if name != PACKAGE} == set(LAYERS)


def test_no_cycle(graph):
    assert (cycle := find_cycle(graph)) is None, " imports ".join(cycle)


def test_no_upward_import(graph):
    assert upward_imports(graph) == []


@pytest.mark.parametrize("context", ["if True:", "if TYPE_CHECKING:", "def later():"])
@pytest.mark.parametrize("statement", ["from liger_models.loading import f", "from liger_models import loading"])
def test_a_hidden_import_is_found(tmp_path, context, statement):
    (tmp_path / PACKAGE).mkdir()
    (tmp_path / PACKAGE / "loading.py").write_text("import liger_models.model")
    (tmp_path / PACKAGE / "model.py").write_text(f"{context}\n    {statement}")
    graph = import_graph(tmp_path)
    assert set(find_cycle(graph)) == {"liger_models.model", "liger_models.loading"}
    assert upward_imports(graph) == [("liger_models.model", "liger_models.loading")]


def test_the_model_imports_nothing_above_the_architectures(graph):
    assert {name.split(".")[1] for name in graph["liger_models.model"]} == {"kernels", "architectures"}


def test_at_most_ten_files_lie_loose():
    assert len([path for path in (ROOT / PACKAGE).glob("[!.]*") if path.is_file()]) <= 10


def test_the_package_imports_only_what_is_installed_with_it():
    for module, path in modules(ROOT).items():
        for name, _ in imports(path):
            assert name.partition(".")[0] not in (*LINKED, "scripts", "tests", "benchmarks"), f"{module} imports {name}"


def test_only_verify_and_the_adapter_for_trl_import_a_peer():
    oracle = "liger_models.evaluation.oracle"
    for module, path in modules(ROOT).items():
        for name, lazy in imports(path):
            if name.partition(".")[0] in PEERS:
                assert module in (oracle, "liger_models.trl"), f"{module} imports {name}"
            elif name.startswith(oracle):
                assert lazy and path.name == "verification.py", f"{module} imports {name}, and so transformers"
