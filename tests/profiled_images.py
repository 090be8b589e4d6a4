"""Profiles of signed images, made as a user makes them."""

import json
import sqlite3

import signing


def sign_for_profiling(project, command):
    """`data` is encrypted, and the host gives the arguments."""
    (project / "data").mkdir()
    project.succeed("init", "--encrypt", "data", "--", *command)
    manifest = project.manifest() | {"debug": True, "host_arguments": True, "arguments": []}
    project.write({"ratel.toml": signing.manifest_text(manifest)})
    project.sign_as_is()


def profile_image(project, arguments, options=()):
    """Gives the report and the database."""
    project.succeed("profile", "-o", "../signed.db", *options, "app.img", *arguments)
    report = json.loads(project.succeed("report", "--json", "../signed.db"))
    assert report["run"]["lost_events"] == 0
    return report, sqlite3.connect(project / "../signed.db")


def findings(report, kind):
    return [finding for finding in report["findings"] if finding["kind"] == kind]
