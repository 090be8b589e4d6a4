"""What a manifest allows a program, and that it denies all else."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import harness
import signing


def test_a_denial_names_the_path_and_the_line_that_allows_it(project, tmp_path):
    project.write({"../outside": "secret", "beside": "near", "code": "fixed"})
    outside = str(tmp_path / "outside")
    script = f"print(read({outside!r}), read('beside'), write('new', 'x'), read('none'))"
    project.sign(trusted=["code"], directory=project.directory, explain_denials=True)
    denied = project.run(script + "; print(write('code', 'x'))")
    assert denied.stdout == "ENOENT ENOENT EACCES ENOENT\nEROFS\n"
    for verb, path, line in [
        ("reading", outside, f'trusted = ["{outside}"]'),
        ("reading", project / "beside", 'trusted = ["beside"]'),
        ("writing", project / "new", 'plain = ["new"]'),
        ("writing", project / "code", 'plain = ["code"]'),
    ]:
        assert f"{verb} {path}\nratel:   help: this line would allow it: {line}" in denied.stderr
    assert "none" not in denied.stderr
    project.sign(trusted=[outside, "beside"], plain=["new"])
    assert project.output(script) == "secret near 1 ENOENT\n"


@pytest.mark.parametrize("explains", [False, True])
def test_a_release_image_tells_the_host_no_path_that_was_denied(
    project, ratel_test_build, explains
):
    project.ratel = ratel_test_build
    project.sign(**({"explain_denials": True} if explains else {}))
    script = (
        "print(read('/etc/' + 'TOP' 'secret'.upper()), write('/' + 'TOP' 'secret'.upper(), ''))"
    )
    result = project.run(script, env={"RATEL_TEST_HOST": "seek=" + b"TOPSECRET".hex()})
    assert (result.stdout, "found the secret" in result.stderr) == ("ENOENT EACCES\n", explains)


def test_a_denial_is_mentioned_only_if_the_run_fails(project):
    project.sign(program="/bin/sh", signals=["SIGTERM"])
    for script, is_mentioned in [
        ("(: </etc/shadow) 2>/dev/null; exit 3", True),
        ("(: </etc/shadow) 2>/dev/null; exit 0", False),
        ("(: </etc/shadow) 2>/dev/null; kill $$", False),
        ("exit 3", False),
    ]:
        said = project.command("run", "app.img", "-c", script).stderr
        assert ("explain_denials = true" in said, said != "") == (is_mentioned, is_mentioned), (
            script
        )
        assert "shadow" not in said


def test_a_pattern_lets_in_only_the_names_that_match(project):
    project.write({"log-1.txt": "old", "log-x.txt": "other", "a.conf": "a", "b.conf": "b"})
    project.sign(
        trusted=[{"pattern": "*.conf"}],
        plain=[{"pattern": "log-#.txt"}, {"pattern": "tmp1"}],
        private=[{"pattern": "tmp?"}],
    )
    project.write({"c.conf": "late", "tmpa": "the host's"})
    script = """
        print(read("log-1.txt"), read("log-x.txt"), read("b.conf"), read("c.conf"), read("tmpa"))
        write("tmp1", "new"), os.rename("tmp1", "log-22.txt"), os.unlink("log-1.txt")
        os.mkdir("tmpb"), write("tmpb/file", "secret"), os.rename("tmpb", "tmpc")
        print(sorted(os.listdir()), read("tmpc/file"), write("tmp.", ""), write("log-.txt", ""))
        print(attempt(os.rename, "tmpc/file", "tmp1"), os.fsync(os.open(".", os.O_RDONLY)))
        os.symlink("/etc/shadow", "log-3.txt"), print(read("log-3.txt"))
    """
    assert project.output(script).splitlines() == [
        "old ENOENT b ENOENT ENOENT",
        "['a.conf', 'b.conf', 'log-22.txt', 'tmpc'] secret EACCES EACCES",
        "EXDEV None",
        "ENOENT",
    ]
    assert ((project / "log-22.txt").read_text(), (project / "tmpc").exists()) == ("new", False)


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=["whole", "jail"])
@pytest.mark.parametrize("isolate", [False, True])
def test_a_shared_mapping_of_a_plain_file_agrees_with_the_host(
    project, start_ratel, options, isolate
):
    project.write({"file": "...."})
    project.sign(plain=["file"], isolate=isolate)
    script = """
        import mmap
        shared = mmap.mmap(os.open("file", os.O_RDWR), 0)
        shared[0] = ord("a"); print("mapped"); input(); print(shared[:].decode())
    """
    process = start_ratel([project / "app.img", *project.script(script)], options, text=True)
    assert process.stdout.readline() == "mapped\n"
    with (project / "file").open("r+") as file:
        assert file.read(1) == "a"
        os.pwrite(file.fileno(), b"b", 1)
    assert process.communicate("\n") == ("ab..\n", "")


def test_the_counts_of_cpus_and_memory_need_no_entry(project):
    project.sign()
    script = """
        lines = lambda path, start: [it.split() for it in open(path) if it.startswith(start)]
        print(os.cpu_count(), os.sysconf("SC_NPROCESSORS_CONF"), lines("/proc/meminfo", "MemTotal"))
        print(len(lines("/proc/cpuinfo", "processor")), len(lines("/proc/stat", "cpu")))
        print(sum(name[3:].isdigit() for name in os.listdir("/sys/devices/system/cpu")))
        print(len({read(path) for path in ["/etc/mtab", "/proc/mounts", "/proc/self/mounts"]}))
    """
    native = project.run_anything([signing.PYTHON, *project.script(script)])
    assert project.output(script) == native.stdout
    script = """
        print(read("/proc/self/cgroup"), read("/sys/fs/cgroup/cpu.max").split()[1])
        print([line.split()[4] for line in open("/proc/self/mountinfo")])
    """
    assert project.output(script) == "0::/\n 100000\n['/', '/proc', '/sys/fs/cgroup']\n"


def test_the_hosts_counts_and_limits_are_checked(project, in_namespaces):
    project.sign()
    project.write({"cpus": "0-99999\n", "cgroup/cpu.max": "25000 50000\n"})
    project.write({"cgroup/memory.max": "1048576\n", "cgroup/memory.current": "4096\n"})
    mounts = "mount --bind cpus /sys/devices/system/cpu/present; mount --bind cgroup /sys/fs/cgroup"
    script = """
        print(*(read("/sys/fs/cgroup/" + name).strip() for name in ["cpu.max", "memory.max"]))
        print(read("/sys/devices/system/cpu/present"))
    """
    ratel = [project.ratel, "run", "app.img", *project.script(script)]
    result = project.run_anything([*in_namespaces, "sh", "-c", mounts + '; "$@"', "sh", *ratel])
    assert (result.status, result.stdout) == (125, "50000 100000 1048576\n")
    assert "the host lied: the contents of /sys/devices/system/cpu/present" in result.stderr


ESCAPES = """
    import socket
    outside, box = sys.argv[1], os.open("box", os.O_RDONLY)
    os.symlink(outside, "box/absolute"), os.symlink("../../outside", "box/relative")
    def read_at(path, directory):
        return attempt(lambda: open(os.open(path, os.O_RDONLY, dir_fd=directory)).read())
    def moved():
        os.makedirs("box/a/b")
        inner = os.open("box/a/b", os.O_RDONLY)
        os.rename("box/a/b", "box/b")
        return read_at("../../../outside/file", inner)
    print([
        *map(read, ["box/../../outside/file", "box/absolute/file", "box/relative/file"]),
        *map(read, ["box/hosts/file", "code/link", "code/../../outside/file"]),
        *map(read, ["/proc/self/root" + outside + "/file", "/proc/self/cwd/../outside/file"]),
        read(f"/proc/self/fd/{box}/../../outside/file"),
        read(f"/proc/{os.getppid()}/root{outside}/file"),
        read_at("../../outside/file", box),
        read_at("file", int(sys.argv[2])),
        read(f"/dev/fd/{sys.argv[2]}/file"),
        moved(),
        attempt(os.link, outside + "/file", "box/linked") or read("box/linked"),
        attempt(os.rename, outside + "/file", "box/taken") or read("box/taken"),
    ].count("secret"))
    write("box/own", "x"), write("box/absolute/made", "x"), attempt(os.mkdir, "box/relative/folder")
    attempt(os.rename, "box/own", "box/hosts/moved")
    attempt(socket.socket(socket.AF_UNIX).bind, "box/absolute/socket")
"""


@pytest.mark.parametrize("kind", ["plain", "encrypted", "nothing is denied"])
def test_no_path_leads_outside(project, tmp_path, kind):
    project.write({"../outside/file": "secret", "code/a": ""})
    outside = tmp_path / "outside"
    (project / "box").mkdir()
    (project / "box/hosts").symlink_to(outside)
    (project / "code/link").symlink_to(outside / "file")
    inherited = os.open(outside, os.O_RDONLY)
    arguments, how = [outside, inherited], {"pass_fds": [inherited]}
    if kind in ("plain", "encrypted"):
        project.sign(trusted=["code"], directory=project.directory, **{kind: ["box"]})
        result = project.run(ESCAPES, *arguments, **how)
        assert result.stdout == "0\n", result
        assert os.listdir(outside) == ["file"]
    else:
        result = project.run(ESCAPES, *arguments, image=signing.PYTHON, **how)
        assert result.stdout == "16\n", result
        assert sorted(os.listdir(outside)) == ["folder", "made", "moved", "socket"]
    os.close(inherited)


def test_only_the_listed_arguments_and_variables_come_from_the_host(project):
    keys = {"program": "/usr/bin/env", "environment": {"A": "1", "B": "2"}, "host_arguments": False}
    project.sign(**keys, host_environment=["B", "C", "D"])
    variables = {"A": "host's", "B": "3", "C": "4", "LD_PRELOAD": "", "CC": "5"}
    assert project.succeed("run", "app.img", env=variables) == "A=1\nB=3\nC=4\n"
    result = project.command("run", "app.img", "E=6")
    assert (result.status, result.stdout) == (125, "")
    assert "host_arguments = true" in result.stderr


@pytest.mark.parametrize("way", ["handler", "sigwait", "signalfd"])
def test_only_the_listed_signals_come_from_the_host(project, start_ratel, way):
    project.sign(signals=["SIGUSR2"])
    script = """
        import ctypes, signal, struct, time
        both, seen = {signal.SIGUSR1, signal.SIGUSR2}, []
        for number in both:
            signal.signal(number, lambda number, _: seen.append(number))
        if sys.argv[1] != "handler":
            signal.pthread_sigmask(signal.SIG_BLOCK, both)
        fd = sys.argv[1] == "signalfd" and ctypes.CDLL(None).signalfd(-1, struct.pack("Q", 2560), 0)
        print("ready")
        while signal.SIGUSR2 not in seen:
            if sys.argv[1] == "sigwait":
                seen.append(signal.sigwait(both))
            elif fd:
                seen.append(os.read(fd, 128)[0])
            time.sleep(0.01)
        print(*map(int, seen))
    """
    process = start_ratel([project / "app.img", *project.script(script), way], text=True)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGUSR1)
    assert "denies the signal SIGUSR1" in process.stderr.readline()
    assert 'signals = ["SIGUSR1"]' in process.stderr.readline()
    process.send_signal(signal.SIGUSR2)
    assert process.stdout.read() == f"{signal.SIGUSR2:d}\n"


def test_the_runs_own_signals_need_no_line(project):
    project.sign()
    script = """
        import signal
        for number in [signal.SIGALRM, signal.SIGUSR1, signal.SIGCHLD]:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        if os.fork() == 0:
            os._exit(os.kill(os.getppid(), signal.SIGUSR1) or 0)
        print(*(signal.sigwait([number]).name for number in [14, 10, 17]))
    """
    assert project.output(script) == "SIGALRM SIGUSR1 SIGCHLD\n"


def test_plain_code_runs_only_if_the_manifest_says_so(project):
    (project / "box").mkdir()
    shutil.copy("/bin/true", project / "box/true")
    shutil.copy("/usr/lib/x86_64-linux-gnu/libz.so.1", project / "box/library")
    script = """
        import ctypes, subprocess
        print(attempt(subprocess.call, "box/true"))
        print("loaded" if ctypes.CDLL(None).dlopen(b"box/library", 1) else "refused")
    """
    project.sign(plain=["box"])
    result = project.run(script)
    assert result.stdout == "EACCES\nrefused\n"
    assert "run_plain_code = true" in result.stderr
    project.sign(plain=["box"], run_plain_code=True)
    assert project.output(script) == "0\nloaded\n"


def test_tmp_is_private_to_one_run(project, start_ratel, tmp_path):
    project.sign(private=["/scratch"])
    (tmp_path / "spool").mkdir()
    script = """
        print(os.listdir("/tmp"), os.listdir("/scratch"))
        os.mkdir("/tmp/hidden-name"), write("/tmp/hidden-name/a", "hidden text")
        os.system("cp /tmp/hidden-name/a /scratch/b; cat /scratch/b; echo")
        input()
    """
    how = {"env": {"TMPDIR": str(tmp_path / "spool")}, "text": True}

    def start():
        process = start_ratel([project / "app.img", *project.script(script)], **how)
        assert [process.stdout.readline() for _ in range(2)] == ["[] []\n", "hidden text\n"]
        return process

    killed, other = start(), start()
    stored = list((tmp_path / "spool").rglob("*"))
    assert sum(path.is_file() for path in stored) == 4
    assert not any(
        "hidden" in path.name or (path.is_file() and b"hidden" in path.read_bytes())
        for path in stored
    )
    killed.kill()
    killed.wait()
    for process in [other, start()]:
        assert process.communicate("\n") == ("", "")
    assert os.listdir(tmp_path / "spool") == []


def test_an_image_signed_in_one_root_runs_in_another(project, tmp_path, in_namespaces, run):
    project.write({"src/greeting": "hello"})
    project.sign(
        trusted=[{"path": "/opt/code", "host": "src"}],
        plain=[{"path": "/logs", "host": "/var/log/app"}],
        encrypted=[{"path": "/data", "host": "data"}],
        host_environment=["MODE"],
        **dict.fromkeys(["resolv_conf", "hosts", "hostname"], True),
    )
    root = tmp_path / "root"
    shutil.copytree(project.directory, root / "srv/app")
    shutil.copy(project.ratel, root / "ratel")
    for name in ["mnt/volume", "mnt/logs", "var/log", "etc", "usr", "proc", "dev", "tmp"]:
        (root / name).mkdir(parents=True)
    for path in {
        real for name in project.system_files for real in [Path(name), Path(name).resolve()]
    }:
        if path.is_relative_to("/etc"):
            copy = root / path.relative_to("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
    links = {
        "srv/app/data": "/mnt/volume",
        "var/log/app": "../../mnt/logs",
        "etc/resolv.conf": "/mnt/dns",
    }
    for name, target in (links | {name: f"usr/{name}" for name in ["bin", "lib", "lib64"]}).items():
        (root / name).symlink_to(target)
    (root / "mnt/dns").write_text(
        "nameserver 127.0.0.7\r\nnameserver $(evil)\noptions debug ndots:1\n"
    )
    (root / "etc/hosts").write_text("10.0.0.2 neighbour bad!name # note\nnonsense here\n")
    script = """
        import socket
        print(read("/opt/code/greeting"), os.environ["MODE"], socket.gethostname())
        print(socket.gethostbyname("database.example"), socket.gethostbyname("neighbour"))
        print(read("/etc/resolv.conf") + read("/etc/hosts"), end="")
        write("/data/file", "secret"), write("/logs/file", "public")
    """
    options = harness.naming_backend([], project.environment)
    inside = ["/ratel", "run", *options, "/srv/app/app.img", *project.script(script)]
    result = run(
        [*in_namespaces, sys.executable, harness.WORKLOADS / "other_root.py", root, *inside],
        env={"MODE": "live"},
    )
    assert (result.status, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "hello live pod-7",
        "10.0.0.1 10.0.0.2",
        "nameserver 127.0.0.7",
        "options ndots:1",
        "10.0.0.2 neighbour",
    ]
    assert (root / "mnt/logs/file").read_text() == "public"
    assert (root / "mnt/volume/ratel-root").read_bytes().startswith(b"RATELENC")


def test_an_image_finds_its_files_from_anywhere(project, tmp_path):
    project.write({"file": "found"})
    project.sign("../moved.img", trusted=["file"])
    assert project.output("print(read('file'))", image=tmp_path / "moved.img", cwd="/") == "found\n"
    project.directory.rename(tmp_path / "elsewhere")
    how = {"image": "moved.img", "cwd": tmp_path}
    assert "ratel check" in project.run("print(read('file'))", **how).stderr
    assert (
        project.output("print(read('file'))", options=["--base", "elsewhere"], **how) == "found\n"
    )
