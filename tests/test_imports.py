"""Imports point one way, as docs/architecture.md has it."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "clinfer"
EVERYONES = {"arm_assembly", "cores", "errors", "exports", "mapping", "progress", "retargeting", "threads"}
INNER = {
    "graph": set(),
    "opencl": set(),
    "formats": {"executable", "graph"},
    "targets": {"executable", "opencl"},
    "executable": {"graph"},
    "kernels": {"graph", "targets.target", "targets.capabilities", "executable.tables"},
    "compiler": {"graph", "formats.model", "kernels", "targets.target", "executable"},
    "tuning": {"opencl"},
    "runtime": {"graph", "executable", "opencl"},
    "compiled": {"graph", "executable", "formats.model", "formats.files", "opencl.cache_files"},
    "c_export": {
        "graph",
        "formats.model",
        "executable",
        "compiled",
        "engine.dims",
        "engine.variables",
        "opencl.quirks",
    },
    "engine": {
        "graph",
        "formats",
        "compiled",
        "targets",
        "kernels",
        "compiler",
        "executable",
        "runtime",
        "tuning",
        "opencl",
    },
    "pictures": {"graph", "formats.model", "formats.picture", "engine.dims", "compiler.passes.rewrite"},
}
"""What each inner package may import. `formats.model` is the same for every format."""
LIBRARIES = {
    "pyopencl": ("opencl",),
    "onnx": ("formats.onnx", "onnx_backend", "compat.onnxruntime"),
    "tflite": ("formats.tflite", "compat.litert"),
    "ray": ("ray",),
    "tokenizers": ("text.tokenizer",),
    "jinja2": ("text.template",),
    "typer": ("cli",),
    "rich": ("cli",),
}
PEERS = {"onnxruntime", "ai_edge_litert", "openvino", "tinygrad", "torch"}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = [
    (".".join(file.relative_to(SOURCE).with_suffix("").parts), name)
    for file in sorted(SOURCE.rglob("*.py"))
    for name in imports_of(file)
    if name.partition(".")[0] not in sys.stdlib_module_names
]
OWN = [(module, name.removeprefix("clinfer.")) for module, name in IMPORTS if name.startswith("clinfer.")]


def within(name, packages):
    return any(name == each or name.startswith(f"{each}.") for each in packages)


@pytest.mark.parametrize("package", [*INNER, *sorted(EVERYONES)])
def test_an_inner_package_imports_only_what_is_below_it(package):
    allowed = {package, *INNER.get(package, ()), *EVERYONES}
    assert [pair for pair in OWN if within(pair[0], [package]) and not within(pair[1], allowed)] == []


def test_no_packages_import_each_other():
    needs = {}
    for module, name in OWN:
        importer, imported = module.partition(".")[0], name.partition(".")[0]
        if imported != importer:
            needs.setdefault(importer, set()).add(imported)
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("graph") < order.index("runtime") < order.index("session") < order.index("cli")


def test_libraries_stay_where_they_belong():
    used = [(module, name.partition(".")[0]) for module, name in IMPORTS]
    assert [pair for pair in used if pair[1] in PEERS] == []
    assert [pair for pair in used if pair[1] in LIBRARIES and not within(pair[0], LIBRARIES[pair[1]])] == []
