"""`ratel check`."""

import json
import shutil

import pytest

import signing


def differences(project, *options, image="app.img", **how):
    result = project.command("check", "--json", *options, image, **how)
    found = json.loads(result.stdout)["differences"]
    assert (result.status, result.stderr) == (int(bool(found)), "")
    return sorted((it["kind"], it["path"].removeprefix(f"{project.directory}/")) for it in found)


def test_each_difference_in_the_files_is_named(project, tmp_path):
    project.write({f"d/{name}": "x" * 40_000 for name in ["changed", "short", "gone", "same"]})
    project.sign(trusted=["."], encrypted=["data"], plain=["out"])
    assert "agrees with this machine" in project.succeed("check", "app.img")
    assert not (project / "data").exists()
    shutil.copytree(project.directory, tmp_path / "copy")
    project.write({"d/changed": "x" * 39_999 + "y", "d/short": "x", "d/new\n": "", "data/a": "x"})
    project.write({"out": "", "d/same": "x" * 40_000})
    (project / "d/gone").unlink()
    assert differences(project) == [
        ("added", "d/new\n"),
        ("changed", "d/changed"),
        ("changed", "d/short"),
        ("missing", "d/gone"),
        ("not-encrypted", "data/a"),
    ]
    assert len(project.command("check", "app.img").stdout.splitlines()) == 5
    assert differences(project, "--base", tmp_path / "copy") == []


def test_the_keys_are_tried_and_the_program_is_not_run(project):
    keys = {"program": "/bin/sh", "encrypted": ["data"], "plain": ["ran"]}
    keys["arguments"] = ["-c", "echo >data/file; echo >ran"]
    project.sign(**keys)
    project.sign("other.img", **keys, product_id=1)
    project.succeed("run", "app.img")
    (project / "ran").unlink()
    assert differences(project, "--key", project.key) == []
    assert differences(project, image="other.img") == [("key", "other.img")]
    other_key = signing.new_key(project / "other.pem")
    assert differences(project, "--key", other_key) == [("signer", "app.img")]
    assert not (project / "ran").exists()


@pytest.mark.parametrize("from_end", [1, 40, 20_000])
def test_a_damaged_list_of_files_is_a_difference(project, from_end):
    project.sign()
    image = bytearray((project / "app.img").read_bytes())
    image[-from_end] ^= 0x80
    project.write({"app.img": bytes(image)})
    assert differences(project) == [("damaged", "app.img")]
    assert project.command("check", "ratel.toml").status == 125
