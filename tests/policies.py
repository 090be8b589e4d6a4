"""Runs scripts of Python's under a policy, with all of its layers or with one."""

import textwrap

import signing

LAYERS = {
    "all": {},
    "enclave": {"RATEL_TEST_HOST": "no-host-policy,no-kernel-policy"},
    "host": {"RATEL_TEST_DISABLE": "policy", "RATEL_TEST_HOST": "no-kernel-policy"},
    "kernel": {"RATEL_TEST_DISABLE": "policy", "RATEL_TEST_HOST": "no-host-policy"},
    "none": {"RATEL_TEST_DISABLE": "policy", "RATEL_TEST_HOST": "no-host-policy,no-kernel-policy"},
}
STOPPED = -31


def write(path, **tables):
    path.write_text(signing.manifest_text({"version": 1} | tables))
    return path


def python(text):
    return [signing.PYTHON, "-S", *signing.Project.script(textwrap.dedent(text))]


def results(output):
    """From lines of a name and a value."""
    return dict(line.split(" ", 1) for line in output.splitlines())
