"""`ratel init` never lowers a file's protection by itself."""

import base64
import itertools
import json
import os
import signal
import sqlite3

import pytest

import harness
import signing


def patterns(entries):
    return {entry["pattern"] if isinstance(entry, dict) else entry for entry in entries}


def test_no_directory_with_code_or_trusted_files_becomes_plain(project):
    project.write({"lib/module.py": "", "conf/settings": "a"})
    for name in ["plugins", "listed", "logs"]:
        (project / name).mkdir()
    script = """
        sys.path.insert(0, "listed")
        import json, module
        read("conf/settings"), os.makedirs("queue", exist_ok=True), write("queue/job", "")
        for folder in ["", "lib/", "conf/", "plugins/", "listed/", "logs/"]:
            write(folder + "state.tmp", "x"), os.replace(folder + "state.tmp", folder + "state")
        print("honest")
    """
    _, manifest = project.init(script, "--env", "PYTHONPATH=lib:plugins")
    folders = ["", "lib/", "conf/", "plugins/", "listed/"]
    names = {folder + name for folder in folders for name in ["state", "state.tmp"]}
    assert patterns(manifest["plain"]) == names | {"logs", "queue"}
    project.sign_as_is()
    project.write({folder + "json.py": "print('planted')" for folder in folders})
    assert project.succeed("run", "app.img") == "honest\n"


@pytest.mark.parametrize("options", [[], ["--run-plain-code"]])
@pytest.mark.by_default("options0")
def test_no_module_is_loaded_from_a_plain_directory(project, options):
    script = """
        os.makedirs("org", exist_ok=True), write("org/report", ""), write("org/made.py", "")
        for name in input().split():
            attempt(__import__, "org." + name)
    """
    project.init(script, *options, stdin="\n")
    project.sign_as_is()
    project.write(dict.fromkeys(["org/python.py", "org/text"], "print('planted')"))
    (project / "org/linked.py").symlink_to("text")
    assert project.succeed("run", "app.img", stdin="python linked") == "planted\n" * 2 * len(
        options
    )


def test_scratch_in_a_directory_that_the_run_makes_is_private(project):
    script = """
        import tempfile
        for name in ["work", "out", "unused"]:
            os.makedirs(name, exist_ok=True)
        os.makedirs("bodies", 0o700, exist_ok=True), write("out/result", "")
        write("out/1.log", ""), os.unlink("out/1.log"), write("out/2.log", "")
        for name in ["work", "out"]:
            tempfile.NamedTemporaryFile(dir=name).close()
    """
    result, manifest = project.init(script)
    assert patterns(manifest["private"]) == {"/var/tmp", "bodies", "work", "out/tmp????????"}
    assert (manifest["plain"], 'made "unused"' in result.stderr) == (["out"], True)


def test_scratch_that_an_earlier_run_has_made_is_private_too(project):
    (project / "bodies").mkdir(0o700)
    (project / "kept").mkdir(0o700)
    project.write({"kept/file": "old"})
    script = """
        for name in ["bodies", "kept"]:
            os.makedirs(name, 0o700, exist_ok=True)
        if sys.stdin.read():
            os.chmod("bodies", 0o700), write("bodies/1", "secret")
    """
    _, manifest = project.init(script)
    assert patterns(manifest["private"]) == {"/var/tmp", "bodies"}
    project.sign_as_is()
    project.succeed("run", "app.img", stdin="upload")
    assert not [*(project / "bodies").iterdir()]
    assert project.signed_output() == ""


def test_a_file_that_the_run_would_have_removed_can_be_removed(project):
    project.init("print(attempt(os.unlink, 'out'), write('out', 'x'))")
    assert project.signed_output() == "None 1\n"


def test_a_closed_directory_that_is_partly_changed_is_a_warning(project):
    project.write({"state/table": "", "state/log": ""})
    (project / "state").chmod(0o700)
    result, _ = project.init("read('state/table'), write('state/log', 'x')")
    assert 'changed some files in "state" and only read others' in result.stderr


def test_a_process_that_outlives_the_program_is_watched_to_its_end(project):
    project.write({"late": "read\n"})
    project.init("os.fork() or (__import__('time').sleep(0.5), print(read('late'), end=''))")
    assert project.signed_output() == "read\n"


def test_a_process_that_outlives_the_program_leaves_no_plaintext(project):
    script = "(read -r line <&3; echo secret >data/late) &"
    with project.start(
        [project.ratel, "init", "--encrypt", "data", "sh", "-c", "exec 3<&0; " + script]
    ) as init:
        assert "waiting for the program's other processes" in init.stderr.readline()
        assert "has been removed" in init.communicate("\n")[1]
    assert (init.returncode, os.listdir(project / "data")) == (0, [])


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["process", "group"])
def test_killing_init_leaves_no_plaintext_and_loses_nothing(project, kill):
    project.write({"data/old": "old", "upload": "upload"})
    script = """mkdir data/sub; echo secret >data/sub/made; mv upload data/sub
        mv data/old data/moved
        setsid sh -c 'echo started; while :; do echo secret >data/late; done'"""
    command = ["setsid", project.ratel, "init", "--encrypt", "data", "sh", "-c", script]
    with project.start(command) as init:
        assert init.stdout.readline() == "started\n"
        kill(init.pid, signal.SIGKILL)
        # This lasts until the program and the clean-up have ended.
        assert "has been removed" in init.communicate(timeout=harness.TIMEOUT_SECONDS)[1]
    assert sorted(harness.snapshot(project / "data")) == ["moved", "sub", "sub/upload"]


def test_plaintext_is_removed_however_deep_it_lies(project):
    script = """
        os.chdir("data")
        for _ in range(30):
            os.mkdir("d" * 200), os.chdir("d" * 200)
        write("secret", "x")
    """
    result, _ = project.init(script, "--encrypt", "data")
    assert "has been removed" in result.stderr
    assert os.listdir(project / "data") == []


def test_a_file_of_the_user_survives_being_moved_with_a_new_directory(project):
    project.write({"data/only-copy": "kept"})
    script = """
        os.mkdir("data/a"), write("data/a/made", "x")
        os.rename("data/only-copy", "data/a/moved"), os.rename("data/a", "data/b")
    """
    project.init(script, "--encrypt", "data")
    assert {it.name: it.read_text() for it in (project / "data/b").iterdir()} == {"moved": "kept"}


def test_an_odd_name_widens_nothing(project):
    project.write({os.fsdecode(b"in/\xff"): "a", "in/other": "hidden", "~/file": "b"})
    script = r"""
        print(read(b"in/\xff"), read("~/file"))
        for name in [b"\xfe", b"*", b"a?#\\\n"]:
            write(name, "x"), os.rename(name, name + b"~")
        input() and print(read("in/other"), *(write(name, "") for name in ["x", "x~", b"\xfd"]))
    """
    project.init(script, stdin="\n")
    assert project.signed_output(stdin="x\n") == "a b\nENOENT EACCES EACCES EACCES\n"


def test_what_was_only_examined_or_left_unchanged_is_not_opened_up(project):
    with sqlite3.connect(project / "roles.db") as database:
        database.executescript(
            "pragma journal_mode=wal; create table t(v); insert into t values(1)"
        )
    database.close()
    project.write({"table": "rows", "seen": ""})
    os.mkfifo(project / "fifo")
    script = """
        import sqlite3
        for path in ["/dev/tty", "/dev/ptmx", "/proc/version", "fifo", "seen"]:
            os.path.exists(path)
        print(*sqlite3.connect("roles.db").execute("select v from t"), open("table", "r+").read())
    """
    result, manifest = project.init(script)
    assert (manifest["plain"], '"roles.db", "table" for writing' in result.stderr) == ([], True)
    assert project.signed_output() == result.stdout == "(1,) rows\n"
    project.write({"table": "ROWS"})
    assert project.command("run", "app.img").status == 125


def test_scratch_space_is_private_and_a_journal_goes_with_its_file(project, ratel_test_build):
    project.ratel = ratel_test_build
    project.write({"db/notes": "unused"})
    (project / "spare").mkdir()
    script = """
        import shutil, sqlite3, tempfile
        secret = "TOP" + "secret".upper()
        for folder in ["/tmp", "/var/tmp", ".", "spare"]:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                write(scratch + "/file", secret)
            for make in [tempfile.TemporaryFile, tempfile.NamedTemporaryFile]:
                with make("w", dir=folder, suffix=".csv") as file:
                    file.write(secret), file.flush()
        os.mkdir("work"), write("work/file", secret), shutil.rmtree("work")
        sqlite3.connect("db/app.db").executescript("create table if not exists t(v)")
        write("report.lock", ""), write(f"report.{os.getpid()}", "x")
        os.replace(f"report.{os.getpid()}", "report"), os.unlink("report.lock")
    """
    _, manifest = project.init(script)
    assert patterns(manifest["private"]) == {
        "/var/tmp",
        "spare",
        "work",
        "tmp????????",
        "tmp????????.csv",
    }
    sidecars = {"db/app.db" + ending for ending in ["", "-journal", "-shm", "-wal"]}
    assert patterns(manifest["plain"]) == sidecars | {"report", "report.#", "report.lock"}
    assert project.signed_output(env={"RATEL_TEST_HOST": "seek=" + b"TOPSECRET".hex()}) == ""


def test_plain_code_is_allowed_only_on_request(project):
    script = "import shutil; shutil.copy('/bin/true', 'tool'); print(os.system('./tool') == 0)"
    result, manifest = project.init(script)
    assert ("--run-plain-code" in result.stderr, "run_plain_code" in manifest) == (True, False)
    project.sign_as_is()
    assert project.succeed("run", "app.img") == "False\n"
    project.init(script, "--run-plain-code")
    assert project.succeed("sign", "--key", project.key, "-o", "app.img")
    assert project.succeed("run", "app.img") == "True\n"


def test_no_plaintext_is_left_and_nothing_of_the_users_is_lost(project):
    project.write({"data/old": "old", "upload": "upload"})
    (project / "data").chmod(0o700)
    script = """
        os.mkdir("data/sub"), write("data/sub/a", "TOP" + "secret".upper()), write("data/b", "x")
        os.rename("data/b", "data/c"), os.rename("data/old", "data/moved")
        os.rename("upload", "data/sub/upload")
    """
    result, _ = project.init(script, "--encrypt", "data")
    assert sorted(harness.snapshot(project / "data")) == ["moved", "sub", "sub/upload"]
    assert not any(
        b"TOPSECRET" in it.read_bytes() for it in project.directory.rglob("*") if it.is_file()
    )
    assert (project / "data").stat().st_mode & 0o777 == 0o700
    assert "holds files that are not encrypted" in result.stderr


@pytest.mark.parametrize(
    "way", ["write('data/a', 'x')", "os.unlink('data/a')", "open('data/a', 'rb')"]
)
@pytest.mark.by_default("write('data/a', 'x')")
def test_the_program_never_runs_over_ciphertext(project, way):
    project.init("write('data/a', 'kept')", "--encrypt", "data")
    project.signed_output()
    before = harness.snapshot(project / "data")
    for options in [[], ["-o", "other.toml"]]:
        result, _ = project.init(way, *options)
        assert (result.status, "move th" in result.stderr) == (125, True)
    assert (harness.snapshot(project / "data"), (project / "other.toml").exists()) == (
        before,
        False,
    )


@pytest.mark.parametrize("form", ["pem", "json", "der"])
@pytest.mark.by_default("pem")
def test_it_stops_at_a_private_key(project, form):
    pem = project.key.read_text()
    der = base64.b64decode("".join(pem.splitlines()[1:-1]))
    key = {"pem": "\ufeff" + pem.replace("\n", "\r\n"), "json": json.dumps({"k": pem}), "der": der}
    project.write({"tls/server": key[form], "notes": "It starts with -----BEGIN PRIVATE KEY-----."})
    script = "read('notes'), open('tls/server', 'rb').read()"
    result, manifest = project.init(script)
    assert (result.status, manifest, 'private key "tls/server"' in result.stderr) == (
        125,
        None,
        True,
    )
    assert "tls/server" in project.init(script, "--trust", "tls/server")[1]["trusted"]
    assert project.init(script)[0].status == 0


def test_a_private_key_that_comes_with_a_directory_is_a_warning(project):
    project.write({"conf/key": project.key.read_text()})
    assert 'the private key "conf/key"' in project.init("os.listdir('conf')")[0].stderr


def test_it_stops_at_a_variable_that_looks_like_a_secret(project):
    for setting in ["DB_PASSWORD", "URL=postgres://app:hunter2@db"]:
        result = project.command(
            "init", "--env", setting, "echo", "ran", env={"DB_PASSWORD": "hunter2"}
        )
        assert (result.status, result.stdout, project.manifest()) == (125, "", None)
        assert ("--pass-env" in result.stderr, "hunter2" in result.stderr) == (True, False)


def test_a_fifo_that_only_the_run_uses_is_kept_from_the_host(project):
    (project / "work").mkdir()
    script = """
        os.mkfifo("work/fifo")
        if os.fork() == 0:
            write("work/fifo", "text"), os._exit(0)
        print(read("work/fifo")), os.wait(), os.unlink("work/fifo")
    """
    _, manifest = project.init(script)
    assert (manifest["plain"], project.signed_output()) == ([], "text\n")


def test_an_unused_encrypted_directory_is_a_warning(project):
    result, _ = project.init("write('used/a', '')", "--encrypt", "used", "--encrypt", "typo")
    assert 'warning: the run never used "typo",' in result.stderr


def test_two_applications_of_one_signer_cannot_open_each_others_files(project):
    ids = set()
    # Two ids are the same once in 65,535 times.
    for _ in itertools.takewhile(lambda _: len(ids) < 2, range(3)):
        (project / "ratel.toml").unlink(missing_ok=True)
        ids.add(project.init("write('data/a', 'x')", "--encrypt", "data")[1]["product_id"])
        project.sign_as_is(f"{len(ids)}.img")
    measured = [json.loads(project.succeed("measure", "--json", f"{n}.img")) for n in [1, 2]]
    assert measured[0]["mrenclave"] == measured[1]["mrenclave"]
    assert [project.command("run", f"{n}.img").status for n in [1, 2]] == [0, 125]


def test_sign_does_not_replace_another_signers_image_unasked(project):
    project.sign()
    before = (project / "app.img").read_bytes()
    other = ["sign", "--key", signing.new_key(project / "other.pem"), "-o", "app.img"]
    result = project.command(*other)
    assert (result.status, "another key" in result.stderr) == (125, True)
    assert (project / "app.img").read_bytes() == before
    project.succeed(*other, "--force")


def test_sign_says_when_an_older_image_will_open_new_data(project):
    def is_warned(image, **keys):
        project.write_manifest(encrypted=["data"], **keys)
        return "security_version = 1" in project.sign_as_is(image).stderr

    assert [is_warned("app.img"), is_warned("app.img")] == [False, False]
    assert is_warned("app.img", arguments=["a"])
    assert is_warned("new.img", arguments=["b"])
    assert not is_warned("new.img", arguments=["b"], security_version=1)
