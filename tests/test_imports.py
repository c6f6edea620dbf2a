"""No module imports itself by way of others, even inside a function. import-linter checks only the layers."""

import ast
import graphlib
from pathlib import Path

import grimp


def test_modules_form_no_circle():
    graph = grimp.build_graph("maskwright", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # its error names the circle
    assert order.index("maskwright.run.launch") < order.index("maskwright.run.worker")


def test_the_benchmarks_import_only_what_exists():
    for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("maskwright"):
                exec(ast.unparse(node), {})
