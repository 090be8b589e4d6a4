"""Each layer of the host and of the loader uses only those below it."""

import re

import pytest

import harness

LAYERS = {
    "psw-patches": ["os", "enclave", "services", "sandbox", "launch"],
    "loader": [
        "util",
        "config",
        "keys",
        "attestation",
        "container",
        "gramine",
        "image",
        "commands",
    ],
}


def layers_named(path, source):
    """Each `crate::NAME` in a file, and `crate` for a chain of `super` that reaches the top."""
    code = path.read_text().split("#[cfg(test)]\nmod tests {")[0]
    depth = len(path.relative_to(source).parts) - (path.name == "mod.rs")
    names = set(re.findall(r"\bcrate::(\w+|\W)", code))
    return names | {"crate"} if "super::" * depth in code else names


@pytest.mark.parametrize("crate", LAYERS)
def test_each_layer_uses_only_those_below(crate):
    source, layers = harness.ROOT / crate / "src", LAYERS[crate]
    assert {path.name for path in source.iterdir()} - {"lib.rs", "main.rs"} == set(layers)
    upward = {
        f"{path.relative_to(source)} uses {name}"
        for height, layer in enumerate(layers)
        for path in (source / layer).rglob("*.rs")
        for name in layers_named(path, source)
        if name not in layers[: height + 1]
    }
    assert not upward
