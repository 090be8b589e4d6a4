"""`--root`, and `root` in a manifest. The oracle is `chroot`."""

import os
import re
import shutil
import textwrap

import pytest
import tomllib

import harness
import policies
import signing

TOOLS = ["cat", "dash", "env", "ln", "ls", "mkdir", "mv", "python3.11", "readlink", "rm", "uname"]
SECRET = "the host's secret"


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """Laid out as Debian's container images are, with relative and absolute links."""
    top = tmp_path_factory.mktemp("image")
    for directory in ["dev", "etc/alternatives", "proc", "run", "srv", "tmp", "var", "usr/lib64"]:
        (top / directory).mkdir(parents=True)
    library = "usr/lib/python3.11"
    unused = shutil.ignore_patterns("test", "config-*", "idlelib", "lib2to3", "pydoc_data", "*.a")
    shutil.copytree(f"/{library}", top / library, symlinks=True, ignore=unused)
    programs = [f"/usr/bin/{tool}" for tool in TOOLS]
    needed = harness.execute(["ldd", *programs], os.environ).stdout
    for file in {*programs, *(f"/usr{it}" for it in re.findall(r"=> (/lib/\S+)", needed))}:
        (top / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, top / file[1:])
    shutil.copy2("/lib64/ld-linux-x86-64.so.2", top / "usr/lib/loader")
    links = {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib64", "usr/bin/sh": "dash"}
    links |= {"usr/lib64/ld-linux-x86-64.so.2": "/lib/loader", "var/run": "/run"}
    links |= {"usr/bin/python": "/etc/alternatives/python", "etc/mtab": "/proc/mounts"}
    links |= {"etc/alternatives/python": "/usr/bin/python3.11", "var/log": "/dev/stdout"}
    for name, target in links.items():
        (top / name).symlink_to(target)
    (top / "etc/passwd").write_text("inside\n")
    return top


@pytest.fixture
def root(image, tmp_path):
    (tmp_path / "secret").write_text(SECRET)
    return shutil.copytree(image, tmp_path / "root", symlinks=True, copy_function=os.link)


def python(text, *arguments):
    return ["python", "-ISc", signing.PRELUDE + textwrap.dedent(text), *map(str, arguments)]


def test_a_script_does_what_it_does_in_a_chroot(run, run_ratel, root, image, in_namespaces, sgx):
    script = """pwd; ls / /var; cat /etc/passwd /../../etc/passwd /bin/../../etc/passwd; uname -n
        echo "$GREETING"; cd /var/run; pwd -P; mkdir -p a/b; ln -s /etc a/b/up; mv a/b c
        cat c/up/passwd; readlink -f c/up/../bin; cd -P c/up/../..; pwd -P; rm -r run/a; ls run/c
        printf '#!/usr/bin/env python\\nprint(6 * 7)' > tmp/s
        python -c 'import os; os.chmod("tmp/s", 0o755)'
        tmp/s; ls /usr/bin/gcc /home; rm -r /run/c /tmp/s; exit 3"""
    env = {"GREETING": "hello", "PYTHONDONTWRITEBYTECODE": "1"}
    native = run([*in_namespaces, "/usr/sbin/chroot", root, "sh", "-c", script], env=env)
    assert (native.status, native.stdout.count("inside"), native.stdout[-3:]) == (3, 4, "42\n")
    inside = run_ratel(["sh", "-c", script], [*sgx, "--root", "root"], env=env)
    assert (inside.status, inside.stdout, inside.stderr) == (3, native.stdout, native.stderr)


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=["plain", "jail"])
def test_no_path_leads_out(run_ratel, root, tmp_path, options):
    (root / "srv/absolute").symlink_to(tmp_path)
    (root / "srv/relative").symlink_to("../..")
    script = """
        outside, passed, other, top = sys.argv[1:]
        os.chdir(top)
        here = os.open(".", os.O_RDONLY)
        starts = [outside, "..", "srv/../..", "srv/absolute", "srv/relative", "/proc/self/cwd/..",
            f"/proc/self/fd/{here}/..", f"/proc/self/fd/{passed}", f"/dev/fd/{passed}",
            f"/proc/self/root{outside}", f"/proc/{other}/root{outside}", f"/dev/pts/../..{outside}",
            f"/proc/thread-self/root{outside}", f"/dev/shm/../..{outside}"]
        for start in starts:
            print(read(f"{start}/secret"))
            write(f"{start}/planted", "x")
        def at(fd, path):
            return os.read(os.open(path, os.O_RDONLY, dir_fd=fd), 100).decode()
        print(attempt(at, here, "../secret"), attempt(at, int(passed), "secret"), sep="\\n")
        print(attempt(lambda: os.link("../secret", "linked") or read("linked")))
        print(attempt(lambda: os.fchdir(int(passed)) or read("secret")))
        """
    passed = os.open(tmp_path, os.O_RDONLY)

    def attack(program, top, *options):
        argv = [program, *python(script, tmp_path, passed, os.getpid(), top)[1:]]
        result = run_ratel(argv, options, pass_fds=[passed])
        assert (result.status, result.stderr) == (0, "")
        return result.stdout.splitlines()

    confined = attack("python", "/", "--root", root, *options)
    assert set(confined) <= {"ENOENT", "EACCES"}
    assert not (tmp_path / "planted").exists()
    assert attack(signing.PYTHON, root) == [SECRET] * len(confined)
    os.close(passed)


def test_a_race_with_a_rename_leads_nowhere(run_ratel, root, tmp_path):
    (root / "srv/real").mkdir()
    (root / "srv/real/secret").write_text("harmless")
    (root / "srv/link").symlink_to(tmp_path)
    script = """
        if (child := os.fork()) == 0:
            while True:
                for name in "/srv/real", "/srv/link":
                    os.rename(name, "/srv/swapped"), os.rename("/srv/swapped", name)
        seen = set()
        while "harmless" not in seen:
            seen |= {read("/srv/swapped/secret") for _ in range(3000)}
        os.kill(child, 9)
        print(*seen)"""
    seen = run_ratel(python(script), ["--root", root]).stdout
    assert "harmless" in seen
    assert SECRET not in seen


def test_it_has_what_a_container_has(run_ratel, root):
    script = """
        import multiprocessing, pty, socket, subprocess
        with multiprocessing.Pool(2) as pool:
            print(pool.map(abs, [-1, -2]), os.listdir("/dev/shm"))
        leader, follower = pty.openpty()
        write(os.ttyname(follower), "hi")
        print(os.read(leader, 9), len(open("/dev/urandom", "rb").read(9)), write("/dev/null", "x"))
        print(read("/proc/meminfo")[:8], "proc" in read("/etc/mtab"), os.readlink("/proc/self/exe"))
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind("/var/run/socket"), server.listen(), client.connect("/run/socket")
        sys.stdout.flush()
        subprocess.run("echo logged > /var/log", shell=True)"""
    result = run_ratel(python(script), ["--root", root])
    expected = "[1, 2] []\nb'hi' 9 1\nMemTotal True /usr/bin/python3.11\nlogged\n"
    assert (result.status, result.stdout, result.stderr) == (0, expected, "")
    assert (root / "run/socket").is_socket()


def test_a_user_inside_the_folder_stays_there(run_ratel, root):
    assert run_ratel(["cat", "passwd"], ["--root", ".."], cwd=root / "etc").stdout == "inside\n"


def test_a_policy_speaks_of_the_hosts_paths(run_ratel, root, tmp_path):
    policy = policies.write(tmp_path / "policy.toml", files={"deny": ["root/run/**"]})
    script = "print(write('/var/run/file', 'x'), write('/srv/file', 'x'))"
    assert run_ratel(python(script), ["--root", root, "--policy", policy]).stdout == "EACCES 1\n"


def test_a_backtrace_has_symbols(run_ratel, root, compile_c):
    crash = compile_c("int main(void) { __builtin_trap(); }", "-g")
    shutil.copy(crash, root / "srv/crash")
    assert "(main+" in run_ratel(["/srv/crash"], ["--root", root, "--backtrace"]).stderr


@pytest.mark.parametrize(
    ("folder", "program", "status", "words"),
    [
        ("missing", "sh", 125, "cannot use missing as the root: No such file"),
        ("secret", "sh", 125, "tar -xf"),
        ("root", "gcc", 127, "no such program"),
        ("root", "/usr/bin/gcc", 127, "/usr/bin/gcc"),
        ("root", "/etc/passwd", 126, "permission denied"),
    ],
)
def test_mistakes_are_named(run_ratel, root, folder, program, status, words):
    result = run_ratel([program], ["--root", folder])
    assert (result.status, words in result.stderr) == (status, True), result


@pytest.fixture
def signed(run, ratel, signing_key, tmp_path):
    def signed(*words):
        for command in [
            ["init", "--root", "root", *words],
            ["sign", "--key", signing_key, "-oapp"],
        ]:
            result = run([ratel, *command])
            assert result.status == 0, result
        return tomllib.loads((tmp_path / "ratel.toml").read_text())

    return signed


def test_init_trusts_the_whole_root_but_what_is_written(
    signed, run, ratel, root, tmp_path, environment
):
    script = """
        print(read("/etc/passwd").strip(), read("/tmp/given"), write("/var/run/pid", "12"))
        print(write("/tmp/own", "x"), write("/var/run/secrets/key", "abc"), read(sys.argv[1]))"""
    (root / "tmp/given").write_text("given")
    (root / "run/secrets").mkdir()
    manifest = signed("--encrypt", "/var/run/secrets", *python(script, tmp_path / "secret"))
    assert (manifest["root"], manifest["directory"], manifest["program"]) == ("root", "/", "python")
    assert (manifest["trusted"], manifest["plain"]) == (["/", "/tmp/given"], ["/run/pid"])

    moved = tmp_path / "moved"
    moved.mkdir()
    for name in ("app", "root"):
        (tmp_path / name).rename(moved / name)
    (moved / "root/run/pid").unlink()
    command = [ratel, "run", *harness.naming_backend(["moved/app"], environment)]
    assert run(command) == harness.Result(0, "inside given 2\n1 3 ENOENT\n", "")
    assert (moved / "root/run/pid").read_text() == "12"
    assert b"abc" not in (moved / "root/run/secrets/ratel-000001").read_bytes()

    (moved / "root/etc/passwd").unlink()
    (moved / "root/etc/passwd").write_text("forged\n")
    assert run(command).status == 125
    refused = run([ratel, "run", "--root", "moved/root", "moved/app"])
    assert (refused.status, "set `root` in the manifest" in refused.stderr) == (125, True)


def test_init_keeps_the_top_trusted_though_names_change_there(
    signed, run, ratel, root, environment
):
    manifest = signed("sh", "-c", "echo one > /new; mv /new /old; cat /old /etc/passwd")
    assert manifest["plain"] == [{"pattern": "/new"}, {"pattern": "/old"}]
    assert manifest["trusted"] == ["/"]
    assert run([ratel, "run", *harness.naming_backend(["app"], environment)]) == harness.Result(
        0, "one\ninside\n", ""
    )


def test_a_manifest_names_a_root_that_is_missing(project):
    project.write_manifest(root="missing")
    assert "the root is no directory" in project.command("sign", "-o", "app.img").stderr
