"""Folders and Python modules depend one way, as docs/design.md says."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A folder may include itself, those that it lists, and whatever those may.
USES = {
    "runtime": [],
    "options": ["runtime"],
    "python/native": ["options"],
    "dialect": [],
    "simulator": ["dialect", "runtime"],
    "lowering/passes": ["dialect"],
    "lowering/target": ["dialect", "runtime"],
    "lowering/ptx": ["lowering/passes", "lowering/target"],
    "lowering/order": ["lowering/passes", "runtime"],
    "lowering/schedule/builder": ["lowering/order", "lowering/target"],
    "lowering/schedule/program": ["lowering/schedule/builder"],
    "lowering/schedule/work": ["lowering/schedule/program"],
    "lowering/schedule/operands": ["lowering/schedule/work"],
    "lowering/schedule/guards": ["lowering/schedule/operands"],
    "lowering/schedule/forward": ["lowering/schedule/guards"],
    "lowering/schedule/backward": ["lowering/schedule/guards"],
    "lowering/schedule/cache": ["lowering/schedule/guards"],
    "lowering/schedule/tiny": ["lowering/schedule/forward", "lowering/schedule/backward"],
    "lowering/schedule/statistics": ["lowering/schedule/guards"],
    "lowering/schedule/tangents": ["lowering/schedule/guards"],
    "lowering/planner": [
        f"lowering/schedule/{name}" for name in ("tiny", "statistics", "tangents")
    ],
    "lowering": ["lowering/planner", "lowering/schedule/cache", "lowering/ptx", "options"],
    "tools": ["lowering", "simulator"],
}


def folder_of(path):
    return max((name for name in USES if str(path).startswith(f"{name}/")), key=len, default=None)


def allowed(folder):
    return {folder}.union(*map(allowed, USES[folder]))


@pytest.mark.parametrize("folder", USES)
def test_a_folder_includes_only_what_lies_below_it(folder):
    files = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.[hc]*")]
    includes = [
        (str(path), included)
        for path in files
        if folder_of(path) == folder
        for included in re.findall(r'#include "(.*)"', (ROOT / path).read_text())
        if folder_of(included)
    ]
    assert includes
    assert [pair for pair in includes if folder_of(pair[1]) not in allowed(folder)] == []


PACKAGE = ROOT / "python" / "attnc"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
# A module may import only from its own subpackage and from the layers before its own.
LAYERS = [
    "_native",
    "_fork _interruption _results _torch_private _command",
    "_capi _options _rounding _contexts _rewrite",
    "_arrays _folding _mapped",
    "_memory",
    "_numpy _simulator _plan _recent _autograd _trace",
    "_torch _kernel _merge_gradient",
    "_call _faults _write_call",
    "_stacked _merge _write_operator",
    "_buffers _shapes _statistics",
    "_operators _nested _writer",
    "_flops _parallel _transforms _statistics_operator",
    "_dtensor",
    "_dispatch",
    "_adapters _fx",
    "_program _sdpa _sage",
    "_check flex flash distributed _replace_sdpa",
    "flash3 varlen diffusers transformers vllm",
    "__init__",
]
LAYER_OF = {name: layer for layer, names in enumerate(LAYERS) for name in names.split()}


def nodes_of(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text())))


def imported_names(nodes):
    """(the whole dotted name, the name that it gets), also from imports inside functions."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((x.name, x.asname or x.name.partition(".")[0]) for x in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ((f"{node.module}.{x.name}", x.asname or x.name) for x in node.names)


def imports_of(module):
    names = [name for name, _ in imported_names(nodes_of(module)) if name.startswith("attnc")]
    inner = (name.partition(".")[2] for name in names)
    return {x if x in MODULES else x.rpartition(".")[0] or "__init__" for x in inner}


def test_python_modules_import_only_from_lower_layers():
    def top(module):
        return module.partition(".")[0]

    assert set(LAYER_OF) == set(map(top, MODULES))
    pairs = [(top(module), top(x)) for module in MODULES for x in imports_of(module)]
    assert ("_program", "_dispatch") in pairs  # which is inside a function
    assert [(a, b) for a, b in pairs if a != b and LAYER_OF[b] >= LAYER_OF[a]] == []


def test_no_python_modules_import_each_other_in_a_circle():
    order = TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names():
    """All that the package defines, and the private names of Python, transformers and vLLM."""
    names = {"_replace", "_asdict", "_fields", "_member_map_", "_value2member_map_"}
    names |= {"_attn_implementation", "_k_scale", "_v_scale"}
    for module in MODULES:
        names.add(module.rpartition(".")[2])
        for node in nodes_of(module):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store) and module != "_torch_private":
                names.add(getattr(node, "attr", None) or getattr(node, "id", None))
    return names


def private_names_of_pytorch(module, own):
    nodes = nodes_of(module)
    imported = [pair for pair in imported_names(nodes) if pair[0].partition(".")[0] == "torch"]
    found = [name for name, _ in imported if any(map(is_private, name.split(".")))]
    roots = {alias for _, alias in imported} | {"super()"}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            # A name that the package does not define is another library's, whatever it is read on.
            if node.attr not in own or ast.unparse(node).partition(".")[0] in roots:
                found.append(ast.unparse(node))
        elif isinstance(node, ast.Constant) and re.search(r"torch\._[a-zA-Z]", str(node.value)):
            found.append(node.value)
    return found


def test_one_file_has_all_private_names_of_pytorch():
    own = own_names()
    found = {module: private_names_of_pytorch(module, own) for module in MODULES}
    assert {"torch._C._nn", "forward_ad._current_level"} <= set(found.pop("_torch_private"))
    assert {module: names for module, names in found.items() if names} == {}
