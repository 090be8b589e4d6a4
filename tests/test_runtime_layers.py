"""The rules that keep the runtime's layers apart. docs/internals/architecture.md explains them."""

import re

import pytest
import tomllib

import harness

RUNTIME = harness.ROOT / "sdk-patches"
LAYERS = ["platform", "mm", "vfs", "fs", "task", "linux", "runtime"]
# These know nothing of a running enclave, so any layer may use them.
LIBRARIES = sorted({path.name for path in RUNTIME.iterdir()} - set(LAYERS))


def layers_used_by(crate):
    manifest = tomllib.loads((RUNTIME / crate / "Cargo.toml").read_text())
    return {name.removeprefix("ratel-") for name in manifest["dependencies"]} & set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_uses_only_those_below_it(layer):
    assert layers_used_by(layer) <= set(LAYERS[: LAYERS.index(layer)])


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_uses_no_layer(library):
    assert layers_used_by(library) == set()


@pytest.mark.parametrize("crate", LAYERS[:-1] + [name for name in LIBRARIES if name != "stub"])
def test_only_the_top_layer_has_unsafe_code_or_statics(crate):
    """The stub is no library of the runtime's, but a program that runs before it."""
    source = RUNTIME / crate / "src"
    assert "#![forbid(unsafe_code)]" in (source / "lib.rs").read_text()
    static = re.compile(r"^\s*(pub(\(\w+\))? )?static ", re.MULTILINE)
    assert [path.name for path in source.rglob("*.rs") if static.search(path.read_text())] == []
