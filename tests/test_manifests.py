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
    project.sign(trusted=["code"], directory=project.directory)
    denied = project.run(script + "; print(write('code', 'x'))")
    assert denied.stdout == "EACCES EACCES EACCES ENOENT\nEROFS\n"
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
    project.sign(explain_denials=False)
    assert project.output(script) == "ENOENT ENOENT EACCES ENOENT\n"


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
    project.write({"../outside/file": "secret", "box/.keep": "", "code/a": ""})
    outside = tmp_path / "outside"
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
            copy.parent.mkdir(exist_ok=True)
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
    inside = ["/ratel", "run", "/srv/app/app.img", *project.script(script)]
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
    assert (root / "mnt/volume/file").read_bytes().startswith(b"RATELENC")


def test_an_image_finds_its_files_from_anywhere(project, tmp_path):
    project.write({"file": "found"})
    project.sign("../moved.img", trusted=["file"])
    assert project.output("print(read('file'))", image=tmp_path / "moved.img", cwd="/") == "found\n"
    project.directory.rename(tmp_path / "elsewhere")
    how = {"image": "moved.img", "cwd": tmp_path}
    assert "--base" in project.run("print(read('file'))", **how).stderr
    assert (
        project.output("print(read('file'))", options=["--base", "elsewhere"], **how) == "found\n"
    )
