"""Libraries' private APIs are used only in `*_internals.py`, and Numba's in `kernel/_simd.py`."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ("ffm_model", "pipelines")
# Modules that are private although no part of their name starts with an underscore.
PRIVATE_MODULE = re.compile(r"tensorflow\.(python|compiler)\b|numba\.core\b|.*\bworker_handlers\b")
# `os._exit` and the methods of a named tuple are public.
PUBLIC_NAMES = {"_exit", "_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_NAMES


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def find_defined_names(tree):
    """Returns the names of a module's functions, classes, variables and instance attributes."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.Name(name, ast.Store()):
                names.add(name)
            case ast.Attribute(owner, name, ast.Store()) if is_self(owner):
                names.add(name)
    return names


def find_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_attributes(tree):
    """Yields the owner and name of each attribute access, including those through `getattr`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name):
                yield owner, name
            case ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
            ):
                yield owner, name


def find_private_uses(tree, project_names):
    """Returns the private modules and attributes of libraries that a module uses.

    A private attribute is a library's unless the module defines it. One of `self` may also be
    inherited from any class that has it among `project_names`.
    """
    uses = set()
    for path in find_imports(tree):
        parts = path.split(".")
        if parts[0] not in PACKAGES and (PRIVATE_MODULE.match(path) or any(map(is_private, parts))):
            uses.add(path)
    module_names = find_defined_names(tree)
    for owner, name in find_attributes(tree):
        is_inherited = name in project_names and is_self(owner)
        if is_private(name) and name not in module_names and not is_inherited:
            uses.add(name)
    return uses


def test_only_the_designated_modules_use_private_apis():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    project_names = set().union(*map(find_defined_names, trees.values()))
    violations = {
        f"{path.relative_to(ROOT)}: {name}"
        for path, tree in trees.items()
        if not path.name.endswith(("_internals.py", "_simd.py"))
        for name in find_private_uses(tree, project_names)
    }
    assert not violations


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from tensorflow import python", {"tensorflow.python"}),
        ("import numba.core.caching", {"numba.core.caching"}),
        ("from sklearn.utils._tags import Tags", {"sklearn.utils._tags.Tags"}),
        ("from argparse import _StoreAction", {"argparse._StoreAction"}),
        ("result._state", {"_state"}),
        ("result._callbacks = ()", {"_callbacks"}),
        ("getattr(result, '_job_id', None)", {"_job_id"}),
        ("self._of_a_library_base_class()", {"_of_a_library_base_class"}),
        ("self._state", set()),
        ("self._count = other._count", set()),
        ("rows._replace(name=type(rows).__name__)", set()),
        ("from ffm_model.kernel._rows import run_rows", set()),
    ],
)
def test_private_uses_are_detected(source, expected):
    assert find_private_uses(ast.parse(source), project_names={"_state"}) == expected
