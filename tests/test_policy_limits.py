"""Limits on a tree of processes, and the policy for strangers' programs."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

import harness
import policies
from policies import STOPPED

pytestmark = pytest.mark.parametrize("options", [[], ["--jail"]], ids=["plain", "jail"])


def test_processes_and_threads_are_counted_across_the_tree(under_policy, options):
    script = """
        import threading, time
        def threads():
            stop, started = threading.Event(), []
            try:
                while len(started) < 20:
                    thread = threading.Thread(target=stop.wait)
                    thread.start()
                    started.append(thread)
            except RuntimeError:
                pass
            stop.set()
            return len([thread.join() for thread in started])
        def descend(depth):
            child = attempt(os.fork) if depth < 9 else "no limit"
            if isinstance(child, str):
                print(depth, child, threads())
            elif child:
                os.wait()
            else:
                descend(depth + 1)
                os._exit(0)
        for _ in range(2):
            descend(1)
            print(threads())
    """
    result = under_policy({"limits": {"processes": 3, "threads": 5}}, script, options=options)
    assert result.stdout == "3 EAGAIN 2\n4\n" * 2, result


def test_bytes_written_are_counted_by_every_route(under_policy, tmp_path, options):
    script = """
        import mmap
        fd, source = os.open("out", os.O_RDWR | os.O_CREAT), os.open(sys.executable, os.O_RDONLY)
        if not os.fork():
            os._exit(os.write(fd, bytes(600)) * 0)
        os.wait()
        routes = [lambda: os.writev(fd, [bytes(300)] * 2), lambda: os.posix_fallocate(fd, 0, 5000),
                  lambda: mmap.mmap(fd, 600), lambda: os.sendfile(fd, source, 0, 5000),
                  lambda: os.write(fd, b"x")]
        sys.exit([attempt(route) for route in routes] != ["EDQUOT"] * 3 + [400, "EDQUOT"])
    """
    assert under_policy({"limits": {"written": 1000}}, script, options=options).status == 0
    assert (tmp_path / "out").stat().st_size == 1000


def test_memory_is_counted_across_the_tree(under_policy, options):
    script = """
        import time
        for _ in range({}):
            if not os.fork():
                break
        kept = b"x" * (60 << 20)
        time.sleep({})
    """
    limits = {"limits": {"memory": "150M"}}
    assert under_policy(limits, script.format(0, 0), options=options).status == 0
    result = under_policy(limits, script.format(2, 100), options=options)
    assert (result.status, result.stderr) == (
        STOPPED,
        "ratel: the policy has stopped the program at its limit on memory\n",
    )


@pytest.mark.parametrize(
    ("limit", "line", "name"),
    [
        ("cpu_time", "trap '' TERM SYS XCPU; while :; do :; done", "CPU time"),
        ("cpu_time", "while :; do /bin/true; done", "CPU time"),
        ("wall_time", "setsid sleep 1000 & kill -STOP $!; sleep 1000", "wall time"),
    ],
    ids=["spinning", "short-children", "stopped-daemon"],
)
def test_time_ends_the_whole_tree(under_policy, options, limit, line, name):
    # It returns only once every process has let go of the pipes.
    result = under_policy({"limits": {limit: "500ms"}}, ["sh", "-c", line], options=options)
    assert result.status in (STOPPED, -signal.SIGKILL)
    assert f"at its limit on {name}" in result.stderr


def test_the_limit_monitor_is_no_child_and_ends_with_the_run(start_ratel, tmp_path, options):
    def monitors():
        for name in Path("/proc").glob("[0-9]*"):
            try:
                if (name / "comm").read_text() == "ratel-limits\n" and any(
                    os.readlink(fd) == pipe for fd in (name / "fd").iterdir()
                ):
                    yield int(name.name)
            except OSError:
                pass

    policy = policies.write(tmp_path / "p.toml", limits={"wall_time": "1h"})
    script = "print(attempt(os.waitpid, -1, 0x40000000)); print(attempt(os.kill, int(input()), 0))"
    process = start_ratel(policies.python(script), ["--policy", policy, *options], text=True)
    pipe = os.readlink(f"/proc/self/fd/{process.stderr.fileno()}")
    assert process.stdout.readline() == "ECHILD\n"
    harness.wait_until(lambda: list(monitors()))
    assert process.communicate(f"{next(monitors())}\n") == ("EPERM\n", "")


@pytest.mark.parametrize("layer", ["host", "none"])
def test_no_other_process_is_within_reach(under_policy, options, layer):
    with subprocess.Popen(["sleep", "100"], process_group=0) as other:
        script = f"""
            import fcntl, resource, time
            other = {other.pid}
            routes = [lambda: os.kill(other, 0), lambda: os.killpg(other, 0),
                      lambda: os.pidfd_open(other),
                      lambda: os.setpriority(os.PRIO_PROCESS, other, 19),
                      lambda: os.sched_setaffinity(other, os.sched_getaffinity(0)),
                      lambda: resource.prlimit(other, resource.RLIMIT_CORE, (0, 0)),
                      lambda: open(f"/proc/{{other}}/environ"),
                      lambda: os.readlink(f"/proc/{{other}}/cwd"),
                      lambda: fcntl.fcntl(0, fcntl.F_SETOWN, other)]
            print({{isinstance(it, str) and it.startswith("E") for it in map(attempt, routes)}})
            if not (child := os.fork()):
                time.sleep(100)
            os.stat(f"/proc/{{child}}/status")
            os.setpgid(child, child)
            os.killpg(child, 9)
            print(os.wait()[1])
        """
        result = under_policy({"process": {"alone": True}}, script, layer, options)
        other.kill()
    assert result.stdout == f"{{{layer == 'host'}}}\n9\n", result


def test_a_strangers_program_gets_its_directory_and_no_more(run_ratel, tmp_path, options):
    (tmp_path / "allowed").mkdir()
    (tmp_path / "allowed/strangers").write_text("version = 1")
    (tmp_path / "mine").write_text("secret")
    with (tmp_path / "mine").open() as left_open:
        script = f"""
            import socket, subprocess
            print(sorted(os.environ), attempt(os.read, {left_open.fileno()}, 9),
                  read("../mine"), write("../new", ""))
            print(attempt(socket.socket().bind, ("127.0.0.1", 0)),
                  attempt(os.kill, os.getppid(), 0))
            print(write("own", "abc"), subprocess.check_output("sort own | wc -c", shell=True))
        """
        how = {
            "cwd": tmp_path / "allowed",
            "pass_fds": [left_open.fileno()],
            "env": {"TOKEN": "secret"},
        }
        result = run_ratel(policies.python(script), ["--policy", "strangers", *options], **how)
    assert result.stdout == "['LC_ALL', 'PATH'] EBADF EACCES EACCES\nEACCES EPERM\n3 b'4\\n'\n", (
        result
    )


def test_a_policy_can_ask_for_the_jail(start_ratel, options):
    process = start_ratel(["sh", "-c", "echo; read line"], ["--policy", "strangers", *options])
    process.stdout.readline()
    [child] = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    assert Path(f"/proc/{child}/comm").read_text() == "ratel-jail\n"
