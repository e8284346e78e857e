"""What the import contracts cannot say: no modules import each other in a circle, and start-up stays light."""

import ast
import inspect
import subprocess
import sys

import grimp
import networkx as nx

from garner_ray.pipeline import STAGES


def test_no_circle_of_imports_but_a_declaration_importing_its_own_work():
    found = grimp.build_graph("garner_ray", cache_dir=None)
    declarations = {type(stage).__module__ for stage in STAGES}
    graph = nx.DiGraph()
    for module in found.modules:
        for imported in found.find_modules_directly_imported_by(module):
            lines = found.get_import_details(importer=module, imported=imported)
            is_own_work = module in declarations and imported.startswith(f"{module}.")
            if not (is_own_work and all(line["line_number"] in lines_of_functions(module) for line in lines)):
                graph.add_edge(module, imported)
    assert [sorted(circle) for circle in nx.strongly_connected_components(graph) if len(circle) > 1] == []


def lines_of_functions(module):
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return {line for function in functions for line in range(function.lineno, function.end_lineno + 1)}


def test_the_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "garner_ray", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "garner_ray.cli.commands" in loaded
    assert not loaded & {"faiss", "geopandas", "matplotlib", "pandas", "ray", "shapely", "sklearn", "torch"}
