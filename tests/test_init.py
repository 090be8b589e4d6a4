"""`ratel init`. `test_jobs.py` and `test_servers.py` also take their jobs through it."""

import os
import re
import signal

import pytest

import harness
import signing


def init(project, script, *options, **how):
    """Gives the result and the manifest."""
    project.write({"main.py": signing.PRELUDE + script})
    result = project.command("init", *options, "--", signing.PYTHON, "main.py", **how)
    return result, (project / "ratel.toml").read_text()


def signed_run(project, **how):
    project.succeed("sign", "--key", project.key, "-o", "app.img")
    result = project.command("run", "app.img", **how)
    assert (result.status, result.stderr) == (0, "")
    return result.stdout


def entries(manifest, key):
    return re.findall(r'"(.*?)"', re.search(rf"^{key} = \[(.*?)\]$", manifest, re.M | re.S)[1])


def test_two_steps_lead_from_a_command_to_a_signed_enclave(project):
    project.write({"input": "in", "unused": "secret", "logs/old": "", "helper.py": "WORD = 'help'"})
    project.write({f"assets/{name}": name for name in "abcde"})
    script = """
import helper, json, sqlite3, tempfile
print(read("input"), helper.WORD, *(read("assets/" + name) for name in "abcd"))
write("output", "out"), write("logs/draft", "log"), os.rename("logs/draft", "logs/new")
with tempfile.TemporaryDirectory() as scratch, sqlite3.connect("data/db") as database:
    write(scratch + "/file", "x")
    database.execute("create table secrets(text)")
"""
    result, manifest = init(project, script, "--encrypt", "data")
    assert (result.status, result.stdout) == (0, "in help a b c d\n")
    assert len(manifest.splitlines()) < 70
    assert {"/usr/lib/python3.11", "assets", "helper.py", "input", "main.py"} <= set(
        entries(manifest, "trusted")
    )
    assert (entries(manifest, "plain"), entries(manifest, "encrypted")) == (
        ["logs", "output"],
        ["data"],
    )
    assert "unused" not in manifest
    assert 'shared_memory = "private"' in manifest
    assert "are now in" in result.stderr
    assert (project / "data.watched-1/db").read_bytes().startswith(b"SQLite")

    assert signed_run(project) == result.stdout
    assert b"secrets" not in (project / "data/db").read_bytes()
    assert "is there already" in project.command("init", "true").stderr
    assert (
        "holds encrypted files"
        in project.command("init", "--force", "--encrypt", "data", "true").stderr
    )
    assert (project / "ratel.toml").read_text() == manifest


def test_no_value_of_a_variable_is_copied_unasked(project):
    variables = {"TOKEN": "hunter2", "PASSED": "first", "ASKED": "yes", "PATH": "/own/bin:/usr/bin"}
    options = ["--pass-env", "PASSED", "--env", "ASKED", "--env", 'ODD.NAME=a "b"\n\\']
    script = "print([os.environ.get(name) for name in ['TOKEN', 'PASSED', 'ASKED', 'ODD.NAME']])"
    result, manifest = init(project, script, *options, env=variables)
    assert not any(value in manifest for value in ["hunter2", "first", "/own/bin"])
    assert result.stdout == str([None, "first", "yes", 'a "b"\n\\']) + "\n"
    assert signed_run(project, env=variables | {"PASSED": "second"}) == result.stdout.replace(
        "first", "second"
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_server_still_gets_its_manifest(project, number):
    def interrupt(*words):
        with project.start([project.ratel, *words]) as process:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(number)
            assert process.stdout.read() == "caught\n"
        return process.returncode

    script = "trap 'echo caught; exit 3' INT TERM; echo ready; read -r line"
    assert interrupt("init", "sh", "-c", script) == 0
    project.succeed("sign", "--key", project.key, "-o", "app.img")
    assert interrupt("run", "app.img") == 3


@pytest.mark.parametrize("forks", [True, False])
def test_public_shared_memory_is_named_if_it_is_needed(project, forks):
    script = f"""
import mmap
memory = mmap.mmap(-1, 4096)
if {forks} and os.fork():
    os.wait(), print(memory[0]), os._exit(sys.stdout.flush() or 0)
memory[0] = 7
"""
    result, manifest = init(project, script)
    assert ("needs public shared memory" in result.stderr) == forks
    assert ("the host can read and change all" in result.stderr) == forks
    assert ('shared_memory = "public"' in manifest) == forks
    assert signed_run(project) == result.stdout == ("7\n" if forks else "")


def test_what_the_run_makes_in_tmp_stays_private(project):
    path = f"/tmp/ratel-test-{os.urandom(8).hex()}"
    result, manifest = init(project, f"write({path!r}, 'secret'), print(read({path!r}))")
    os.unlink(path)
    assert f"{path} will not outlast a run" in result.stderr
    assert (entries(manifest, "plain"), signed_run(project)) == ([], "secret\n")
    assert not os.path.exists(path)


def test_odd_names_and_links_are_followed(project, tmp_path):
    project.write(
        {'a "b"\n': "1", os.fsdecode(b"odd/\xff"): "2", "../volume/file": "3", "../far": "4"}
    )
    (project / "mounted").symlink_to("../volume")
    (project / "link").symlink_to(tmp_path / "far")
    script = """print(read('a "b"\\n'), read(b"odd/\\xff"), read("mounted/file"), end=" ")
print(read("odd/../link"))
write("mounted/out", "5")"""
    for options in [[], ["-o", "../ratel.toml"]]:
        assert init(project, script, *options)[0].stdout == "1 2 3 4\n"
    assert signed_run(project) == "1 2 3 4\n"
    os.replace(tmp_path / "ratel.toml", project / "ratel.toml")
    assert signed_run(project) == "1 2 3 4\n"


def test_a_failure_is_passed_on(project):
    result, manifest = init(
        project, "sys.exit(4)", "--monitor", "wrpkru=log", "--isolate", "--sgx", "1"
    )
    assert (result.status, "ended with status 4" in result.stderr) == (4, True)
    assert all(line in manifest for line in ['wrpkru = "log"', "isolate = true", "sgx = 1"])
    for name in ["no-such-program", "./no-such-program"]:
        assert project.command("init", "-o", "other.toml", name).status == 127
    assert "other.toml" not in harness.snapshot(project.directory)
