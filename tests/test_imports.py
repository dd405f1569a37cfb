"""Imports run one way, as docs/architecture.md describes."""

import ast
import importlib.util
from pathlib import Path

import pytest
from support.servers import run_python

ROOT = Path(__file__).parents[1]

# The server's layers, from the bottom up. Each may import those below it.
LAYERS = ["kernels", "version", "telemetry", "memory", "scheduling", "ops", "parameters", "engine", "rpc", "app"]

# What each part may import from lossd, beside itself.
ALLOWED = {
    **{f"server.{layer}": ["protos", *[f"server.{each}" for each in LAYERS[:n]]] for n, layer in enumerate(LAYERS)},
    "server.kernels": [],
    "server.ops": ["protos", "server.kernels", "server.scheduling.task"],
    "server.ops.core": ["protos", "server.kernels", "server.scheduling.task"],
    "protos": [],
    "client": ["protos", "server"],
    "client._concurrency": ["protos"],
}


def files_of(part):
    path = ROOT.joinpath(*part.split("."))
    return sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


def imports(file):
    """The full name of all that a file imports, inside functions too."""
    package = ".".join(["lossd", *file.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}" for each in node.names)


def imports_of(part, *packages):
    """Those from within these packages, each with its file."""
    prefixes = tuple(f"{package}." for package in packages)
    return {(file, name) for file in files_of(part) for name in imports(file) if f"{name}.".startswith(prefixes)}


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_imports_only_those_below_it(part):
    allowed = [f"lossd.{each}" for each in (part, *ALLOWED[part])]
    assert imports_of(part, "lossd") - imports_of(part, *allowed) == set()


def test_every_part_of_the_server_is_a_layer():
    assert {path.stem for path in (ROOT / "server").iterdir() if not path.name.startswith(("_", "py."))} == set(LAYERS)


def test_only_the_transport_in_process_joins_the_client_to_the_server():
    assert {file.name for file, _ in imports_of("client", "lossd.server")} == {"in_process.py"}


def test_only_the_grpc_transport_imports_grpc():
    assert {file.parent.name for file, _ in imports_of("client", "grpc")} == {"grpc"}


def test_the_engine_loads_no_grpc():
    loaded = run_python("import sys, lossd.server; print(*sys.modules)").split()
    assert ("lossd.server.engine.engine" in loaded, "grpc" in loaded) == (True, False)


def test_kernels_know_nothing_of_protobuf():
    assert imports_of("server.kernels", "google", "grpc") == set()


def test_the_sdk_loads_no_heavy_library():
    loaded = run_python("import sys, lossd.client; print(*sys.modules)").split()
    assert "lossd.client" in loaded
    assert not {"numba", "cupy", "torch", "lossd.server"} & set(loaded)
