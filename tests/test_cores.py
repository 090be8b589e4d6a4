"""Cores: those of `--core` and of RLIMIT_CORE, and the encrypted ones of signed images."""

import os
import re
import resource
import signal
import stat
from pathlib import Path

import pytest

import debugging
import harness

QUESTIONS = """
    backtrace
    print $_siginfo._sifields._sigfault.si_addr
    thread apply all -q print own
    thread apply all -s -q frame apply all -s -q print id
    print heap
    print shared
    print hidden
    print guarded
    print counter
    info sharedlibrary
"""
CRASH = {"MODE": "crashing"}
CORE_FLAG = 0x80

usual_pattern = pytest.mark.skipif(
    Path("/proc/sys/kernel/core_pattern").read_text() != "core\n"
    or Path("/proc/sys/kernel/core_uses_pid").read_text() != "0\n"
    or resource.getrlimit(resource.RLIMIT_CORE)[1] != resource.RLIM_INFINITY,
    reason="this machine's own cores go elsewhere",
)


@pytest.fixture
def debuggee(project, compile_c):
    debugging.build(project, compile_c)
    return project


@pytest.fixture
def release(debuggee):
    debuggee.succeed("crypt", "keygen", "--pair", "owner.key")
    debugging.make_image(debuggee, "--core-key", "owner.key.pub", debug=False)
    return debuggee


def crash(project, argv, env, limit=0):
    """Gives the whole wait status, stdout and stderr."""

    def set_limit():
        resource.setrlimit(
            resource.RLIMIT_CORE, (limit, resource.getrlimit(resource.RLIMIT_CORE)[1])
        )

    with debugging.started(project, argv, env, preexec_fn=set_limit) as process:
        output, errors = process.stdout.read(), process.stderr.read()
        return os.waitpid(process.pid, 0)[1], output, errors


def run(project, *words):
    return [project.ratel, "run", *harness.naming_backend(words, project.environment)]


def examine(project, core, questions=QUESTIONS):
    said = debugging.drive(project, [*debugging.commands(questions), "./debuggee", core], {})
    # The threads come in any order, and Debian's gdb does not know all of Linux's newest notes.
    lines = re.sub(r"\$\d+ = |#\d+ ", "", debugging.transcript(said)).replace("ADDRESS in ", "")
    return sorted(
        it for it in lines.split("\n") if "xstate" not in it and not re.match(r"\d+\t", it)
    )


def native_answers(project):
    assert crash(project, ["./debuggee"], CRASH, -1)[0] == signal.SIGSEGV | CORE_FLAG
    answers = examine(project, "core")
    assert {"103", 'ADDRESS "on the heap"', 'ADDRESS "shared"'} <= set(answers)
    (project / "core").unlink()
    return answers


@usual_pattern
@pytest.mark.parametrize(
    "options", ["--sgx 2", "--sgx 1", "--jail", "--shared-memory private", "--tool icount"]
)
def test_a_core_tells_what_a_native_one_does(debuggee, options, tmp_path):
    expected, scratch = native_answers(debuggee), tmp_path / "scratch"
    scratch.mkdir()
    argv = run(debuggee, "--core", "c.%p", *options.split(), "./debuggee")
    status, _, errors = crash(debuggee, argv, CRASH | {"TMPDIR": str(scratch)})
    [core] = debuggee.directory.glob("c.*")
    assert f"ratel: wrote the core of process {core.suffix[1:]} to {core.name}\n" in errors
    assert (status, stat.S_IMODE(core.stat().st_mode)) == (signal.SIGSEGV | CORE_FLAG, 0o600)
    assert examine(debuggee, core) == expected
    assert core.stat().st_blocks * 512 < 4 << 20 < 64 << 20 < core.stat().st_size
    harness.wait_until(lambda: not any(scratch.iterdir()))


@usual_pattern
def test_a_plain_run_follows_the_limit(debuggee):
    expected, argv = native_answers(debuggee), run(debuggee, "./debuggee")
    assert crash(debuggee, argv, CRASH) == (signal.SIGSEGV, "", "")
    assert not (debuggee / "core").exists()
    assert crash(debuggee, argv, CRASH, -1) == (signal.SIGSEGV | CORE_FLAG, "", "")
    assert examine(debuggee, "core") == expected
    # Holes do not count.
    crash(debuggee, argv, CRASH, 4 << 20)
    assert examine(debuggee, "core") == expected
    crash(debuggee, argv, CRASH, 20_000)
    assert (debuggee / "core").stat().st_blocks * 512 < 40_000


@usual_pattern
@pytest.mark.parametrize("mode", ["crashing_children", "crashing_after_vfork", "filtered"])
@pytest.mark.parametrize("kind", ["plain", "signed"])
def test_a_parent_sees_the_core_flag(debuggee, mode, kind):
    native = crash(debuggee, ["./debuggee"], {"MODE": mode}, -1)
    expected = examine(debuggee, "core", "backtrace")
    if kind == "signed":
        debugging.make_image(debuggee)
    argv = run(debuggee, "--core", "c", "app.img" if kind == "signed" else "./debuggee")
    assert crash(debuggee, argv, {"MODE": mode})[:2] == native[:2]
    # No core replaces another of the same run.
    cores = sorted(debuggee.directory.glob("c*"))
    assert len(cores) == (3 if mode == "crashing_children" else 2)
    assert examine(debuggee, cores[-2], "backtrace") == expected


def test_a_signal_that_dumps_no_core_writes_none(debuggee):
    argv = run(debuggee, "--core", "c", "sh", "-c", "kill -TERM $$")
    assert (crash(debuggee, argv, {}), (debuggee / "c").exists()) == ((15, "", ""), False)


def test_a_policy_keeps_the_program_from_placing_a_core(debuggee):
    debuggee.write({"policy.toml": "[files]\nwrite = []\n"})
    argv = run(debuggee, "--policy", "policy.toml", "./debuggee")
    crash(debuggee, argv, CRASH, resource.getrlimit(resource.RLIMIT_CORE)[1])
    assert not list(debuggee.directory.glob("core*"))
    crash(debuggee, [*argv[:2], "--core", "c", *argv[2:]], CRASH)
    assert 'ADDRESS "on the heap"' in examine(debuggee, "c")


@pytest.mark.parametrize(
    ("name", "cause"), [("debuggee", "is no core"), ("none/c", "No such file"), (".", "is no core")]
)
def test_a_bad_name_is_refused_before_the_run(debuggee, name, cause):
    result = debuggee.command("run", "--core", name, "./debuggee", env=CRASH)
    assert (result.status, cause in result.stderr) == (125, True), result
    assert os.access(debuggee / "debuggee", os.X_OK)


@usual_pattern
def test_the_owner_opens_the_core_of_a_release_image(release):
    expected = native_answers(release)
    status, _, errors = crash(release, run(release, "--core", "c", "app.img"), CRASH)
    assert (status, "wrote the encrypted core" in errors) == (signal.SIGSEGV | CORE_FLAG, True)
    said = release.succeed("crypt", "core", "--key", "owner.key", "c")
    assert "debuggee) died of SIGSEGV. Its core is now in c.elf." in said
    assert examine(release, "c.elf") == expected
    assert stat.S_IMODE((release / "c.elf").stat().st_mode) == 0o600


@pytest.mark.parametrize("crashes", [False, True])
def test_the_owner_learns_which_paths_were_denied(release, crashes):
    env = {"MODE": "denied", "CRASH": "1" if crashes else None, "RATEL_CORE": "c"}
    result = release.command("run", "app.img", env=env)
    assert "secret-name" not in result.stderr
    name = "c" if crashes else "c.denied"
    assert b"secret-name" not in (release / name).read_bytes()
    said = release.succeed("crypt", "core", "--key", "owner.key", name)
    assert re.search(r"\n  reading /.*/unlisted/secret-name\n$", said)
    assert (release / f"{name}.elf").exists() == crashes


def test_a_list_of_denied_paths_never_replaces_a_core(release):
    release.command("run", "--core", "c", "app.img", env=CRASH)
    core = (release / "c").read_bytes()
    release.command("run", "--core", "c", "app.img", env={"MODE": "denied"})
    assert ((release / "c").read_bytes() == core, (release / "c.denied").exists()) == (True, True)


def test_a_core_holds_a_mapping_of_an_encrypted_file(release):
    env = {"MODE": "crashing_with_a_file"}
    release.command("run", "--core", "c", "app.img", env=env)
    release.succeed("crypt", "core", "--key", "owner.key", "c")
    assert 'ADDRESS "in a file"' in examine(release, "c.elf", "print shared")


def test_the_host_sees_a_core_only_of_a_debug_image(debuggee, ratel_test_build):
    debuggee.ratel = ratel_test_build
    env = CRASH | {"RATEL_TEST_HOST": "insists,seek=" + (b"\0" * 7 + b"on the heap").hex()}

    def outcome():
        result = debuggee.command("run", "--core", "c", "app.img", env=env)
        assert result.status == -signal.SIGSEGV
        return (debuggee / "c").exists(), "found the secret at Some(WriteCore)" in result.stderr

    debugging.make_image(debuggee, debug=False)
    result = debuggee.command("run", "--core", "c", "app.img", env=CRASH)
    assert (result.status, "core_key" in result.stderr) == (125, True)
    assert outcome() == (False, False)
    debugging.make_image(debuggee)
    assert outcome() == (True, True)
    debuggee.succeed("crypt", "keygen", "--pair", "owner.key")
    debugging.make_image(debuggee, "--core-key", "owner.key.pub", debug=False)
    assert outcome() == (True, False)


def test_a_damaged_core_is_named_and_never_passes_for_a_whole_one(release):
    release.command("run", "--core", "c", "app.img", env=CRASH)
    release.succeed("crypt", "keygen", "--pair", "other.key")
    whole, header, chunk = (release / "c").read_bytes(), 77, 65536 + 32
    first, second = whole[header:][:chunk], whole[header + chunk :][:chunk]
    for key, contents, cause in [
        ("other.key", whole, "another key"),
        ("owner.key.pub", whole, "holds no such key"),
        ("owner.key", whole[:-chunk], "cut short"),
        ("owner.key", whole[:30], "cut short"),
        ("owner.key", whole + b"x", "damaged"),
        ("owner.key", whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
        ("owner.key", whole.replace(second, first), "damaged"),
        ("owner.key", whole[:11] + b"\2" + whole[12:], "newer format"),
        ("owner.key", (release / "debuggee").read_bytes(), "not encrypted"),
        ("owner.key", b"", "no encrypted core"),
    ]:
        (release / "bad").write_bytes(contents)
        before = set(release.directory.iterdir())
        result = release.command("crypt", "core", "--key", key, "bad")
        assert (result.status, cause in result.stderr) == (125, True), result
        rest = release / "bad.elf.damaged"
        assert set(release.directory.iterdir()) - {rest} == before
        if contents == whole[:-chunk]:
            assert any("crash (" in it for it in examine(release, rest.name, "backtrace 1"))
        rest.unlink(missing_ok=True)
    result = release.command("crypt", "core", "--key", "owner.key", "c", "debuggee")
    assert (result.status, "will not replace" in result.stderr) == (125, True)
