"""Numba freezes whatever compiled code names, so each cache's key must cover where that is from."""

import ast
import inspect
import runpy
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import torchkrl
from torchkrl import numba_cache

PACKAGE = Path(torchkrl.__file__).parent
CACHING = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if "cached(" in path.read_text("utf-8") and path.stem != "numba_cache"
]


@cache
def definitions(module):
    """For each of a module's names, the code that defines it or the (module, name) it imports."""
    found = {}
    for node in ast.parse(inspect.getsource(import_module(module))).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torchkrl"):
            found |= {each.asname or each.name: (node.module, each.name) for each in node.names}
        elif isinstance(node, ast.FunctionDef):  # Decorators and annotations are not compiled.
            found[node.name] = [*node.args.defaults, *node.body]
        elif isinstance(node, ast.ClassDef):
            found[node.name] = []
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (x for x in ast.walk(node) if isinstance(getattr(x, "ctx", 0), ast.Store))
            for name in (x.id for x in stored if isinstance(x, ast.Name)):
                found.setdefault(name, [node.value])
    return found


def named(module, code):
    """The (module, name) of each global in this code, up to what is handed to the cache."""
    for node in code:
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("cached"):
            yield from named(module, node.args[1:2])
        elif isinstance(node, ast.Name):
            yield module, node.id
        else:
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                owner = getattr(import_module(module), node.value.id, None)
                if inspect.ismodule(owner) and owner.__name__.startswith("torchkrl."):
                    yield owner.__name__, node.attr
            yield from named(module, ast.iter_child_nodes(node))


def files_behind(module, function):
    own = next(
        node
        for node in ast.walk(ast.parse(inspect.getsource(import_module(module))))
        if isinstance(node, ast.FunctionDef) and node.name == function.__name__
    )
    waiting, seen, files = list(named(module, own.body)), set(), set()
    while waiting:
        if (key := waiting.pop()) not in seen:
            seen.add(key)
            definition = definitions(key[0]).get(key[1])
            if isinstance(definition, tuple):
                waiting.append(definition)
            elif definition is not None:
                files.add(Path(inspect.getfile(import_module(key[0]))))
                waiting += named(key[0], definition)
    return files


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("module", CACHING)
def test_a_cache_is_keyed_on_every_file_that_its_code_draws_on(module, monkeypatch):
    own, read, keys = Path(inspect.getfile(import_module(module))), [], []
    read_bytes, cached = Path.read_bytes, numba_cache.cached

    def watched(compiler, function, *arguments, **options):
        compiled = cached(compiler, function, *arguments, **options)
        keys.append((function, {own, *read}))
        read.clear()
        return compiled

    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    monkeypatch.setattr(numba_cache, "cached", watched)
    runpy.run_module(module)
    assert keys
    for function, hashed in keys:
        files = files_behind(module, function)
        assert files and not files - hashed, function.__name__
