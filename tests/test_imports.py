"""No module imports itself by way of others, even inside a function. import-linter checks only the layers."""

import graphlib

import grimp


def test_modules_form_no_circle():
    graph = grimp.build_graph("maskwright", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # its error names the circle
    assert order.index("maskwright.run.launch") < order.index("maskwright.run.worker")
