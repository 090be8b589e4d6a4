"""`ratel init`. `test_jobs.py` and `test_servers.py` also take their jobs through it."""

import os
import shutil
import signal

import pytest

import harness


def test_two_steps_lead_from_a_command_to_a_signed_enclave(project):
    project.write({"input": "in", "unused": "secret", "helper.py": "WORD = 'help'"})
    project.write({f"assets/{name}": name for name in "abcde"})
    script = """
        import helper, json, sqlite3, tempfile
        print(read("input"), helper.WORD, *(read("assets/" + name) for name in "abcd"))
        os.makedirs("logs", exist_ok=True)
        write("output", "out"), write("logs/draft", "log"), os.rename("logs/draft", "logs/new")
        with tempfile.TemporaryDirectory() as scratch, sqlite3.connect("data/db") as database:
            write(scratch + "/file", "x")
            database.execute("create table secrets(text)")
    """
    result, manifest = project.init(script, "--encrypt", "data")
    assert (result.status, result.stdout) == (0, "in help a b c d\n")
    expected = {"/usr/lib/python3.11", "assets", "helper.py", "input", "main.py"}
    assert expected <= set(manifest["trusted"]) - {"unused"} == set(manifest["trusted"])
    assert (manifest["plain"], manifest["encrypted"]) == (["logs", "output"], ["data"])
    assert manifest["shared_memory"] == "private"
    assert 'the plain files: "logs", "output"' in result.stderr.split("The host can still:")[1]

    assert project.signed_output() == result.stdout
    assert {b"secrets" in it.read_bytes() for it in (project / "data").iterdir()} == {False}
    project.write({"main.py": (project / "main.py").read_text().replace("output", "outpuT")})
    assert project.command("run", "app.img").status == 125


def test_no_value_of_a_variable_is_copied_unasked(project):
    variables = {"TOKEN": "hunter2", "PASSED": "first", "ASKED": "yes", "PATH": "/own/bin:/usr/bin"}
    options = ["--pass-env", "PASSED", "--env", "ASKED", "--env", 'ODD.NAME=a "b"\n\\']
    script = "print([os.environ.get(name) for name in ['TOKEN', 'PASSED', 'ASKED', 'ODD.NAME']])"
    result, manifest = project.init(script, *options, env=variables)
    assert not any(value in str(manifest) for value in ["hunter2", "first", "/own/bin"])
    assert result.stdout == str([None, "first", "yes", 'a "b"\n\\']) + "\n"
    assert project.signed_output(env=variables | {"PASSED": "second"}) == result.stdout.replace(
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

    # A signal that came just before a `read` would wait for that to end.
    script = "trap 'echo caught; exit 3' INT TERM; echo ready; while :; do :; done"
    assert interrupt("init", "sh", "-c", script) == 0
    project.sign_as_is()
    assert interrupt("run", "app.img") == 3


@pytest.mark.parametrize("version", ["1", "2"])
def test_shared_memory_is_never_made_public_unasked(project, version):
    script = """
        import mmap
        memory = mmap.mmap(-1, 4096)
        if os.fork():
            os.wait(), print(memory[0]), os._exit(sys.stdout.flush() or 0)
        memory[0] = 7
    """
    result, manifest = project.init(script, "--sgx", version)
    assert ("SGX1 cannot keep from the host" in result.stderr) == (version == "1")
    assert manifest["shared_memory"] == "private"
    assert version == "1" or project.signed_output() == result.stdout == "7\n"


def test_what_the_run_makes_in_tmp_stays_private(project):
    path = f"/tmp/ratel-test-{os.urandom(8).hex()}"
    result, manifest = project.init(f"write({path!r}, 'secret'), print(read({path!r}))")
    os.unlink(path)
    assert f'"{path}" will not outlast a run' in result.stderr
    assert (manifest["plain"], project.signed_output()) == ([], "secret\n")
    assert not os.path.exists(path)


@pytest.mark.full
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
        assert project.init(script, *options)[0].stdout == "1 2 3 4\n"
    assert project.signed_output() == "1 2 3 4\n"
    project.succeed("sign", "../ratel.toml", "--key", project.key, "-o", "../other.img")
    assert project.succeed("run", "../other.img") == "1 2 3 4\n"


def test_a_failure_is_passed_on(project):
    result, manifest = project.init(
        "sys.exit(4)", "--monitor", "wrpkru=log", "--isolate", "--sgx", "1"
    )
    assert (result.status, "ended with status 4" in result.stderr) == (4, True)
    assert (manifest["monitors"]["wrpkru"], manifest["isolate"], manifest["sgx"]) == (
        "log",
        True,
        1,
    )
    for name in ["no-such-program", "./no-such-program"]:
        assert project.command("init", "-o", "other.toml", name).status == 127
    assert "other.toml" not in harness.snapshot(project.directory)


@pytest.mark.full
def test_run_again_it_keeps_the_identity_the_comments_and_every_edit(project):
    project.write({"first": "1", "second": "2", "by hand": "", "key/a": ""})
    script = "print(read(os.environ['FILE']), sys.argv[1:])"
    _, first = project.init(script, "--env", "FILE=first", "--encrypt", "data")
    edits = {
        "security_version = 1": "security_version = 7  # after the audit",
        "trusted = [\n": 'trusted = [\n    "by hand",  # for the night job\n',
        'arguments = ["main.py"]': 'arguments = ["main.py", "-v"]',
        'encrypted = ["data"]': 'encrypted = [{ path = "data", key = "mrenclave" }]',
        '"SIGINT", ': "",
    }
    text = (project / "ratel.toml").read_text()
    for old, new in edits.items():
        text = text.replace(old, new)
    project.write({"ratel.toml": text})
    for options in [[], ["--force"], ["--encrypt", "./data/"]]:
        assert project.init(script, *options)[0].stdout == "1 []\n"
        assert (project / "ratel.toml").read_text() == text

    result = project.command("init", "--env", "FILE=second")
    assert (result.stdout, 'added to `trusted`: "second"' in result.stderr) == ("2 ['-v']\n", True)
    assert project.manifest()["product_id"] == first["product_id"] != 0
    assert all(new in (project / "ratel.toml").read_text() for new in edits.values())
    assert project.signed_output() == result.stdout
    shutil.rmtree(project / "data")
    project.succeed("init", "/bin/echo", "another")
    assert project.signed_output() == "another\n"


def test_a_damaged_manifest_is_replaced_only_by_force_and_keeps_its_identity(project):
    project.write({"ratel.toml": "product_id = 9\nsecurity_version = 4\ntrusted = [\n"})
    result = project.command("init", "true")
    assert (result.status, "--force" in result.stderr) == (125, True)
    project.succeed("init", "--force", "true")
    assert (project.manifest()["product_id"], project.manifest()["security_version"]) == (9, 4)


def test_an_option_that_is_given_again_undoes_no_edit(project):
    project.write({"io/settings": ""})
    project.succeed("init", "--plain", "io", "true")
    project.succeed("init", "--trust", "io/settings")
    project.succeed("init", "--plain", "io", "true")
    assert "io/settings" in project.manifest()["trusted"]


def test_what_is_newly_encrypted_loses_its_plain_entries(project):
    project.write({"state/other": ""})
    script = "write('state/a', 'x'), write('state/b', 'x'), os.rename('state/b', 'state/c')"
    assert len(project.init(script)[1]["plain"]) == 3
    _, manifest = project.init(script, "--encrypt", "state")
    assert (manifest["plain"], manifest["encrypted"]) == ([], ["state"])
