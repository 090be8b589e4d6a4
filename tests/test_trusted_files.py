"""Trusted files: the host can change neither their contents nor what the program learns of them."""

import errno
import json
import os
import random
import shutil
import time

import pytest

import harness
import signing

CONTENTS = random.Random(1).randbytes(100_000)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def assert_ended(status, errors, name):
    assert (status, errors.count("\n"), f"trusted file /app/{name}" in errors) == (125, 1, True)


@pytest.mark.parametrize("way", ["os.pread(fd, 4, 90_000)", "mapping[90_000:90_004]"])
@pytest.mark.parametrize("defended", [True, False])
def test_a_change_after_open_is_caught(project, ratel_test_build, start_ratel, defended, way):
    project.write({"file": CONTENTS})
    env = project.without(ratel_test_build, "" if defended else "file-hashes")
    project.sign(trusted=["file"], env=env)
    script = f"""
        import mmap
        fd = os.open("file", os.O_RDONLY)
        mapping = mmap.mmap(fd, 0, prot=mmap.PROT_READ, flags=mmap.MAP_PRIVATE)
        print(len(os.read(fd, 10))), input(), print(len(os.pread(fd, 10, 20_000)))
        print({way})
    """
    process = start_ratel([project / "app.img", *project.script(script)], text=True)
    assert process.stdout.readline() == "10\n"
    overwrite(project / "file", 90_000, b"evil")
    output, errors = process.communicate("\n")
    assert output == ("10\n" if defended else "10\nb'evil'\n")
    if defended:
        assert_ended(process.returncode, errors, "file has changed since it was signed")


DAMAGE = {
    "changed": lambda path: overwrite(path, 1, b"!"),
    "shorter": lambda path: os.truncate(path, path.stat().st_size - 1),
    "longer": lambda path: overwrite(path, path.stat().st_size, b"\n"),
    "missing": lambda path: path.unlink(),
    "a directory": lambda path: (path.unlink(), path.mkdir()),
    "a FIFO": lambda path: (path.unlink(), os.mkfifo(path)),
}


def test_reading_mapping_or_running_a_damaged_file_ends_the_run(project, sgx):
    (project / "d").mkdir()
    for name in DAMAGE:
        shutil.copy("/bin/true", project / "d" / name)
    project.sign(trusted=["d"], sgx=int(sgx[1]))
    for name, damage in DAMAGE.items():
        damage(project / "d" / name)
    script = """
        print(os.listdir("d"), {os.stat(os.open("d/" + it, 0)).st_size for it in os.listdir("d")})
    """
    assert project.output(script) == f"{sorted(DAMAGE)} {{{os.path.getsize('/bin/true')}}}\n"
    for name in DAMAGE:
        for use in [
            "open(path, 'rb').read()",
            "import mmap; mmap.mmap(os.open(path, 0), 0, prot=mmap.PROT_READ)[0]",
            "os.execv(path, ['true'])",
        ]:
            result = project.run(f"path = {'d/' + name!r}; {use}")
            assert_ended(result.status, result.stderr, f"d/{name}")


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=["whole", "jail"])
@pytest.mark.parametrize("user", [0, 65534])
def test_any_process_ends_all_of_the_run(project, options, user, tmp_path):
    if user != 0 and os.geteuid() != 0:
        pytest.skip("only root can change its user")
    project.write({"file": "signed"})
    project.sign(trusted=["file"])
    project.write({"file": "forged"})
    script = f"""
        fd, (reader, writer) = os.open("file", os.O_RDONLY), os.pipe()
        for work in ["compute", "wait", "read", "read"]:
            if os.fork() == 0:
                while work == "compute":
                    pass
                attempt(os.setuid, {user}), os.dup2(writer, 2), os.setsid()
                os.read(fd if work == "read" else reader, 9)
        os.wait(), print("went on")
    """
    # This returns only once every process has let go of stdout.
    result = project.run(script, options=options, env={"TMPDIR": str(tmp_path)})
    assert_ended(result.status, result.stderr, "file")
    assert result.stdout == ""


@pytest.mark.parametrize("number", [errno.ENOENT, errno.EMFILE, errno.EIO, errno.EINTR])
def test_no_errno_of_the_hosts_passes_for_absence(project, ratel_test_build, number):
    project.write({"settings.ini": "[a]"})
    project.ratel = ratel_test_build
    project.sign(trusted=["settings.ini"])
    script = """
        import configparser
        parser = configparser.ConfigParser()
        print(os.getppid() and parser.read("settings.ini"))
    """
    for behaviour in ["failed-opens", "failed-reads"]:
        result = project.run(script, env={"RATEL_TEST_HOST": f"{behaviour}={number}"})
        assert (result.status, result.stdout) == (125, ""), result
        assert "/app/settings.ini" in result.stderr


def test_a_program_that_has_used_up_its_descriptors_gets_emfile(project):
    project.write({"file": ""})
    project.sign(trusted=["file"])
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (8, 8))
        print([attempt(os.open, "file", os.O_RDONLY) for _ in range(6)])
    """
    assert project.output(script) == "[3, 4, 5, 6, 7, 'EMFILE']\n"


def test_the_host_has_no_say_in_a_status(project):
    project.write({"d/file": "one"})
    project.sign(trusted=["d"])
    script = "print(*os.stat('d/file')[3:], os.stat('d/file') == os.fstat(os.open('d/file', 0)))"
    before = project.output(script)
    os.utime(project / "d/file", (1, 1))
    (project / "d/file").chmod(0o777)
    assert (project.output(script), before.endswith("True\n")) == (before, True)
    # A web server makes its ETag from the size and the time.
    project.write({"d/file": "two"})
    project.sign(trusted=["d"])
    assert project.output(script) != before


def test_a_trusted_file_belongs_to_the_user_and_keeps_its_flags(project):
    project.write({"file": ""})
    project.sign(trusted=["file"])
    script = """
        fd = os.open("file", os.O_RDONLY)
        print(os.get_blocking(fd), os.set_blocking(fd, False), os.get_blocking(fd))
        attempt(os.setuid, 65534), print(os.stat("file").st_uid == os.getuid())
    """
    assert project.output(script) == "True None False\nTrue\n"


@pytest.mark.parametrize("in_place", [False, True])
def test_an_image_can_be_replaced_under_a_run_only_by_a_rename(project, start_ratel, in_place):
    project.sign()
    script = "print('up'), input(); import json; os.fork() or print(json.dumps(1))"
    process = start_ratel([project / "app.img", *project.script(script)], text=True)
    assert process.stdout.readline() == "up\n"
    if not in_place:
        (project / "app.img").unlink()
    project.write({"app.img": "another"})
    output, errors = process.communicate("\n")
    assert (process.returncode, output) == ((125, "") if in_place else (0, "1\n"))
    assert ("not the one that was signed" in errors) == in_place


def test_a_run_says_when_a_trusted_directory_has_gained_entries(project):
    project.write({"d/e/old": ""})
    project.sign(trusted=["."], plain=[{"pattern": "d/log-#"}])
    project.write({"d/log-1": "", "d/__pycache__/a.pyc": ""})
    assert project.output("print(os.listdir('d/e'))") == "['old']\n"
    project.write({"d/e/new": ""})
    result = project.run("print(os.listdir('d/e'))")
    assert (result.stdout, f'cannot see "{project / "d/e/new"}"' in result.stderr) == (
        "['old']\n",
        True,
    )


IMPORT = "sys.path.insert(0, 'lib'); import module; print(module.VALUE)"


def compile_module(project, *options):
    """Its cache has another value than its source, so that a run shows which it has used."""
    source = project / "lib/module.py"
    project.write({"lib/module.py": "VALUE = 'cached'"})
    os.utime(source, (harness.FILE_TIME,) * 2)
    project.run_anything([signing.PYTHON, "-m", "compileall", *options, project / "lib"])
    source.write_text("VALUE = 'source'")
    os.utime(source, (harness.FILE_TIME,) * 2)
    return source


@pytest.mark.parametrize("entry", ["lib", "lib/module.py"])
def test_bytecode_is_used_only_if_it_was_current_at_signing(project, entry):
    source = compile_module(project)
    project.sign("current.img", trusted=[entry])
    os.utime(source)
    project.sign("stale.img", trusted=[entry])
    for now in [time.time(), harness.FILE_TIME]:
        os.utime(source, (now, now))
        assert project.output(IMPORT, image="current.img") == "cached\n"
        assert project.output(IMPORT, image="stale.img") == "source\n"
    shutil.rmtree(project / "lib/__pycache__")
    assert project.output(IMPORT, image="current.img") == "cached\n"


def test_bytecode_that_python_would_not_check_is_checked(project):
    compile_module(project, "--invalidation-mode", "unchecked-hash")
    project.sign(trusted=["lib"])
    assert project.output(IMPORT) == "source\n"


def test_bytecode_does_not_tie_the_measurement_to_a_checkout(project, tmp_path):
    project.write({"lib/module.py": "VALUE = 1"})
    without = project.sign(trusted=["lib"])["mrenclave"]
    seen = set()
    for number, name in enumerate(["a", "a longer name"]):
        copy = shutil.copytree(project.directory, tmp_path / name)
        os.utime(copy / "lib/module.py", (number, number))
        project.run_anything([signing.PYTHON, "-m", "compileall", copy / "lib"])
        copy = copy.rename(copy.with_suffix(".moved" * number))
        seen.add(json.loads(project.succeed("measure", "--json", cwd=copy))["mrenclave"])
        os.utime(copy / "lib/module.py")
        assert json.loads(project.succeed("measure", "--json", cwd=copy))["mrenclave"] == without
    assert len(seen - {without}) == len(seen) == 1


def test_a_file_that_is_opened_for_writing_can_be_locked_and_not_changed(project):
    project.write({"file": "text"})
    project.sign(trusted=["file"], opened_for_writing=["file"])
    script = """
        import fcntl, mmap
        fd = os.open("file", os.O_RDWR | os.O_CREAT)
        print(fcntl.lockf(fd, fcntl.LOCK_EX), os.read(fd, 9), attempt(os.write, fd, b"x"))
        print(attempt(os.ftruncate, fd, 0), attempt(mmap.mmap, fd, 0), write("file", "x"))
    """
    assert project.output(script) == "None b'text' EROFS\nEINVAL EACCES EROFS\n"
    assert (project / "file").read_text() == "text"
