"""What a signed image's processes share, against a host that reads, lies and kills."""

import contextlib
import os
import signal
import socket
import subprocess
import textwrap
import time
import urllib.request
from pathlib import Path

import pytest

import harness

# It is in no file or argument, and exists only at run time.
SECRET = "SECRET = 'drowssap-7xq'[::-1].encode()\n"
SEEK = {"RATEL_TEST_HOST": "seek=" + b"qx7-password".hex()}
HELPERS = """
import fcntl, mmap, signal, socket, time
def child(work):
    if not (pid := os.fork()):
        os._exit(work() or 0)
    return pid
"""
both_ways = pytest.mark.parametrize("defended", [True, False], ids=["defended", "undefended"])


def script(text):
    return SECRET + HELPERS + textwrap.dedent(text)


@pytest.fixture
def sign_without(project, ratel_test_build):
    def sign(defence, defended=False, **keys):
        project.sign(env=project.without(ratel_test_build, "" if defended else defence), **keys)

    return sign


@contextlib.contextmanager
def running(project, *words):
    with project.start([project.ratel, *words]) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise


def start(project, text):
    return running(project, "run", "app.img", *project.script(script(text)))


def lying(project, text, behaviour):
    return project.run(script(text), env={"RATEL_TEST_HOST": behaviour})


def processes_under(directory):
    """Those whose private files lie there. The coordinator has them open too."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            if str(path.readlink()).startswith(str(directory)):
                found[int(path.parts[2])] = (path.parents[1] / "comm").read_text().strip()
        except OSError:
            continue
    return found


WAYS = {
    "memory": "memory = mmap.mmap(-1, 99); send, receive = memory.write, lambda: memory[:12]",
    "file-in-memory": "fd = os.open('/dev/shm/a', os.O_RDWR | os.O_CREAT)\n"
    "send, receive = lambda data: os.write(fd, data), lambda: os.pread(fd, 99, 0)",
    "fifo": "os.mkfifo('/tmp/a'); fd = os.open('/tmp/a', os.O_RDWR)\n"
    "send, receive = lambda data: os.write(fd, data), lambda: os.read(fd, 99)",
    **{
        name: f"server = socket.create_server({address!r}, family=socket.{family})\n"
        "def send(data):\n"
        "    (client := socket.socket(server.family)).connect(server.getsockname())\n"
        "    client.send(data)\n"
        "receive = lambda: server.accept()[0].recv(99)"
        for name, family, address in [
            ("path", "AF_UNIX", "/tmp/a"),
            ("abstract", "AF_UNIX", ""),
            ("tcp", "AF_INET", ("127.0.0.1", 0)),
        ]
    },
    "queue": "import ctypes; libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(8192)\n"
    "fd = libc.mq_open(b'/a', os.O_RDWR | os.O_CREAT, 0o600, None)\n"
    "send = lambda data: libc.mq_send(fd, data, len(data), 0)\n"
    "receive = lambda: libc.mq_receive(fd, text, 8192, None) and text.value",
    "datagram": "new = lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)\n"
    "(server := new()).bind('/tmp/a')\n"
    "send, receive = lambda data: new().sendto(data, '/tmp/a'), lambda: server.recv(99)",
}


@both_ways
def test_the_host_finds_no_secret_in_what_a_child_sends(project, sign_without, defended):
    sign_without("request-cipher", defended)
    for name, way in WAYS.items():
        text = way + "\nchild(lambda: send(SECRET) and 0), os.wait(), print(receive() == SECRET)"
        result = project.run(script(text), env=SEEK)
        is_found = "found the secret" in result.stderr
        assert (result.stdout, is_found) == ("True\n", not defended), name


@both_ways
def test_the_host_finds_no_secret_in_a_datagram_for_the_runs_own_port(
    project, sign_without, defended
):
    sign_without("stream-cipher", defended)
    text = """
        server, client = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
        server.bind(("127.0.0.1", 0))
        child(lambda: client.sendto(SECRET, server.getsockname()) and 0), os.wait()
        question, address = server.recvfrom(99)
        server.sendto(question * 2, address), print(client.recv(99) == SECRET * 2)
    """
    result = project.run(script(text), env=SEEK)
    assert (result.stdout, "found the secret" in result.stderr) == ("True\n", not defended)


def test_a_udp_port_of_the_runs_serves_outsiders_in_the_clear(project):
    project.sign()
    text = """
        (server := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 0))
        print(server.getsockname()[1])
        question, address = server.recvfrom(99)
        server.sendto(question.upper(), address)
    """
    with start(project, text) as process, socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendto(b"ping", ("127.0.0.1", int(process.stdout.readline())))
        assert client.recv(99) == b"PING"


def test_the_host_cannot_end_a_stream_with_the_signal_for_a_parents_death(project):
    project.sign()
    text = """
        import ctypes
        ours, theirs = socket.socketpair()
        def dependent():
            ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGTERM))
            print(os.getpid()), signal.pause()
        child(dependent), theirs.close(), print(attempt(ours.recv, 1))
    """
    with start(project, text) as process:
        os.kill(int(process.stdout.readline()), signal.SIGTERM)
        assert process.stdout.read() == "ECONNRESET\n"


@pytest.mark.parametrize("behaviour", ["alter-request=0", "drop-request=0"])
def test_a_request_that_the_host_changes_ends_the_run(project, sign_without, behaviour):
    sign_without("", True)
    result = lying(project, "child(lambda: 0), os.wait(), print('done')", behaviour)
    assert (result.status, result.stdout, "the host lied" in result.stderr) == (125, "", True)


@both_ways
def test_the_host_cannot_make_a_child_seem_successful(project, sign_without, defended):
    sign_without("statuses", defended)
    text = """
        import subprocess
        print(os.waitpid(child(lambda: 1), 0)[1] >> 8, subprocess.call(["sh", "-c", "exit 2"]),
              os.waitid(os.P_PID, child(lambda: 3), os.WEXITED).si_status)
    """
    assert lying(project, text, "zeroed-status").stdout == ("1 2 3\n" if defended else "0 0 0\n")
    text = "import subprocess; print(subprocess.call(['sh', '-c', 'exit 2']))"
    result = lying(project, text, "no-children")
    assert (result.status, result.stdout) == ((125, "") if defended else (0, "0\n"))


def test_a_child_that_was_reported_dead_changes_no_file(project, ratel_test_build):
    text = """
        def late():
            fd = os.open("data/balance", os.O_WRONLY)
            print(os.getpid()), input(), os.pwrite(fd, b"stale", 0), print("written")
        write("data/balance", "fresh")
        pid = child(late)
        signal.sigwait([signal.SIGUSR1])
        print(os.waitpid(pid, 0)[1])
        signal.sigwait([signal.SIGUSR1])
        print(read("data/balance"))
    """
    project.ratel = ratel_test_build
    project.sign(encrypted=["data"], signals=["SIGUSR1"])
    project.environment = project.environment | {"RATEL_TEST_HOST": "early-wait"}
    with start(project, "signal.pthread_sigmask(0, [10])\n" + textwrap.dedent(text)) as process:
        pid = int(process.stdout.readline())
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == f"{signal.SIGKILL:d}\n"
        print(file=process.stdin, flush=True)
        time.sleep(0.5)
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "fresh\n"
        os.kill(pid, signal.SIGKILL)


@both_ways
def test_the_host_cannot_keep_an_old_page_in_reach(project, sign_without, defended):
    sign_without("page-removal", defended)
    text = """
        memory = mmap.mmap(-1, 9)
        memory[0] = 1
        pid = child(lambda: time.sleep(0.2) or memory.write(b"\\2") and 0)
        memory[0], os.wait(), print(memory[0])
    """
    assert lying(project, text, "keep-pages").stdout == ("2\n" if defended else "1\n")


@both_ways
def test_the_host_cannot_end_a_stream_early(project, sign_without, defended):
    sign_without("stream-ends", defended)
    text = """
        reader, writer = os.pipe()
        child(lambda: os.write(writer, b"rm -r /tmp/x") and 0), os.close(writer), os.wait()
        print(os.read(reader, 7) + os.read(reader, 99))
    """
    expected = "b'rm -r /tmp/x'\n" if defended else "b'rm -r /'\n"
    assert lying(project, text, "early-end").stdout == expected


@pytest.mark.parametrize("is_pipe", [True, False], ids=["pipe", "socket"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda it: it.name)
def test_a_stream_whose_writer_the_host_kills_never_ends_cleanly(project, is_pipe, number):
    project.sign(signals=["SIGTERM"])
    text = f"""
        reader, writer = os.pipe() if {is_pipe} else [it.detach() for it in socket.socketpair()]
        pid = child(lambda: os.write(writer, b"half") and signal.pause())
        os.close(writer), print(os.read(reader, 9), pid), print(attempt(os.read, reader, 9))
    """
    with start(project, text) as process:
        os.kill(int(process.stdout.readline().removeprefix("b'half'")), number)
        ending = (process.communicate()[0], process.returncode)
    assert ending == (("", -signal.SIGKILL) if is_pipe else ("ECONNRESET\n", 0))


def test_only_the_pages_of_a_process_killed_from_outside_are_lost(project):
    project.sign()
    text = """
        memory = mmap.mmap(-1, 8192)
        memory[0] = memory[4096] = 1
        child(lambda: memory.write(b"\\2") and print(os.getpid(), memory[4096]) or signal.pause())
        print(os.wait()[1], memory[4096]), print(memory[0])
    """
    with start(project, text) as process:
        os.kill(int(process.stdout.readline().split()[0]), signal.SIGKILL)
        output, errors = process.communicate()
    assert (output, process.returncode, "is lost" in errors) == ("9 1\n", -signal.SIGBUS, True)


def test_others_wait_for_a_process_stopped_from_outside(project):
    project.sign()
    text = """
        memory = mmap.mmap(-1, 9)
        pid = child(lambda: memory.write(b"\\2") and print(os.getpid()) or signal.pause())
        os.waitpid(pid, os.WUNTRACED), print("stopped"), print(memory[0]), os.kill(pid, 9)
    """
    with start(project, text) as process:
        os.kill(pid := int(process.stdout.readline()), signal.SIGSTOP)
        assert process.stdout.readline() == "stopped\n"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
        os.kill(pid, signal.SIGCONT)
        assert process.stdout.read() == "2\n"


@both_ways
def test_a_signal_that_the_run_uses_is_not_open_to_the_host(project, sign_without, defended):
    sign_without("signal-senders", defended)
    text = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        pid = child(lambda: os.kill(os.getppid(), signal.SIGUSR1))
        print(signal.sigwaitinfo([signal.SIGUSR1]).si_pid == pid), input()
        print(bool(signal.sigtimedwait([signal.SIGUSR1], 0)))
    """
    with start(project, text) as process:
        assert process.stdout.readline() == "True\n"
        process.send_signal(signal.SIGUSR1)
        assert process.communicate("\n")[0] == f"{not defended}\n"


@both_ways
def test_the_host_cannot_grant_one_lock_twice(project, sign_without, defended):
    project.write({"lock": ""})
    sign_without("locks", defended, trusted=["lock"])
    text = """
        def take():
            fcntl.flock(file := open("lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        held, (reader, writer) = take(), os.pipe()
        child(lambda: held.close() or os.write(writer, b"x") and take() and print("taken"))
        os.read(reader, 1), time.sleep(0.5), print("released"), held.close(), os.wait()
    """
    expected = ["released", "taken"] if defended else ["taken", "released"]
    assert lying(project, text, "granted-locks").stdout.split() == expected


@both_ways
def test_the_host_cannot_take_the_place_of_a_server(project, sign_without, defended):
    sign_without("kept-ports", defended)
    text = """
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = server.getsockname()
        print(address[1]), input()
        attempt(lambda: socket.create_connection(address).send(SECRET))
    """
    with start(project, text) as process:
        port = int(process.stdout.readline())
        with socket.create_server(("127.0.0.1", port)) as impostor:
            process.communicate("\n")
            assert impostor.accept()[0].recv(99) == (bytes(12) if defended else b"qx7-password")


def test_a_private_port_is_refused_until_the_run_listens(project):
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        address = impostor.getsockname()
        for ports, expected in [([address[1]], "ECONNREFUSED\n"), ([], "None\n")]:
            project.sign(private_ports=ports)
            text = f"print(attempt(socket.socket().connect, {address}))"
            assert project.output(script(text)) == expected


def test_an_outsider_cannot_reach_a_private_unix_socket(project):
    project.sign()
    text = """
        server = socket.create_server("", family=socket.AF_UNIX)
        print(server.getsockname()[1:].decode()), input()
        child(lambda: socket.socket(socket.AF_UNIX).connect(server.getsockname()))
        print(server.accept()[0].recv(9))
    """
    with start(project, text) as process, socket.socket(socket.AF_UNIX) as outsider:
        outsider.connect("\0" + process.stdout.readline().strip())
        outsider.send(b"forged")
        output, errors = process.communicate("\n")
    assert (output, "from outside the run was refused" in errors) == ("b''\n", True)


def test_queues_are_the_runs_own_unless_the_manifest_lists_the_hosts(project):
    text = f"""
        import ctypes
        libc, key = ctypes.CDLL(None), {0x53000000 | os.getpid()}
        print((queue := libc.msgget(key, 0o1600)) >= 0, flush=True)
        sys.stdin.readline(), libc.msgctl(queue, 0, None)
    """

    def host_has_it():
        with start(project, text) as process:
            assert process.stdout.readline() == "True\n"
            listed = Path("/proc/sysvipc/msg").read_text()
            process.communicate("\n", harness.TIMEOUT_SECONDS)
        return f"{0x53000000 | os.getpid()} " in listed

    watched, manifest = project.init("import ctypes; ctypes.CDLL(None).msgget(1, 0)")
    assert 'host_ipc = ["message_queues"]' in watched.stderr
    assert "host_ipc" not in manifest
    project.sign()
    assert not host_has_it()
    project.sign(host_ipc=["Message_Queues"])
    assert host_has_it()


REACHING = """
import ctypes
libc, block = ctypes.CDLL(None), ctypes.create_string_buffer(12)
def move(call, pid, local):
    pieces = [(ctypes.c_size_t * 2)(ctypes.addressof(it), 12) for it in (local, block)]
    one = ctypes.c_long(1)
    assert call(pid, pieces[0], one, pieces[1], one, ctypes.c_long(0)) == 12
def overwrite_later():
    while not block.value:
        time.sleep(0.01)
    block.value = b"the child's"
    os.write(writer, b"x"), time.sleep(99)
reader, writer = os.pipe()
pid, found = child(overwrite_later), ctypes.create_string_buffer(12)
move(libc.process_vm_writev, pid, ctypes.create_string_buffer(SECRET))
os.read(reader, 1)
move(libc.process_vm_readv, pid, found)
print(found.value == SECRET), os.kill(pid, 9)
"""


@both_ways
def test_the_host_neither_reads_nor_replays_a_write_to_another_process(
    project, sign_without, defended
):
    sign_without("request-cipher", defended)
    result = project.run(script(REACHING), env=SEEK)
    assert (result.stdout, "found the secret" in result.stderr) == ("False\n", not defended)
    assert lying(project, REACHING, "replay-record").stdout == f"{not defended}\n"


def test_an_idle_run_uses_no_cpu_and_a_finished_one_leaves_nothing(project, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    project.sign()
    project.environment = project.environment | {"TMPDIR": str(scratch)}
    text = """
        memory, (reader, writer) = mmap.mmap(-1, 9), os.pipe()
        child(lambda: memory.write(b"x") and print(os.close(writer)) or len(os.read(reader, 1)))
        input(), os.close(writer), os.wait()
    """
    with start(project, text) as process:
        process.stdout.readline()
        names = processes_under(scratch)
        assert len(names) == 3
        # A service manager sends this to every process.
        os.kill(next(pid for pid in names if names[pid] == "ratel-coord"), signal.SIGTERM)

        def is_idle():
            threads = [it for pid in names for it in Path(f"/proc/{pid}/task").glob("*/schedstat")]
            before = [path.read_text() for path in threads]
            time.sleep(0.3)
            return before == [path.read_text() for path in threads]

        harness.wait_until(is_idle)
        process.communicate("\n")
    assert (process.returncode, processes_under(scratch), list(scratch.iterdir())) == (0, {}, [])


def test_a_run_ends_if_its_coordinator_is_killed(project, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    project.sign()
    project.environment = project.environment | {"TMPDIR": str(scratch)}
    with start(project, "child(lambda: 0), print(os.wait()[1]), input(), os.pipe()") as process:
        process.stdout.readline()
        (pid,) = processes_under(scratch).keys() - {process.pid}
        os.kill(pid, signal.SIGKILL)
        assert "ratel-coord" in process.communicate("\n")[1]
    assert process.returncode == 125


def test_report_data_comes_from_a_shells_child(project):
    project.sign(program="/bin/sh")
    commands = "cd /dev/attestation; echo nonce | cat > user_report_data; cat report"
    assert "nonce\n" in project.succeed("run", "app.img", "-c", commands)


MULTIPROCESSING = """
import multiprocessing
from multiprocessing import shared_memory
def reverse(text):
    return text[::-1]
def work(queue, table, name, counter):
    memory = shared_memory.SharedMemory(name)
    table["secret"] = memory.buf[:12] = queue.get()
    for _ in range(200):
        with counter.get_lock():
            counter.value += 1
    memory.close()
if __name__ == "__main__":
    context = multiprocessing.get_context(METHOD)
    with context.Pool(2) as pool, context.Manager() as manager:
        print(pool.map(reverse, [SECRET[::-1]] * 9) == [SECRET] * 9)
        memory = shared_memory.SharedMemory(create=True, size=99)
        queue, table, counter = context.Queue(), manager.dict(), context.Value("i")
        workers = [context.Process(target=work, args=(queue, table, memory.name, counter))
                   for _ in range(2)]
        [(it.start(), queue.put(SECRET)) for it in workers], [it.join() for it in workers]
        print(table["secret"] == bytes(memory.buf[:12]) == SECRET, counter.value)
        memory.close(), memory.unlink()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.by_default("fork")
def test_multiprocessing_keeps_its_secret_under_the_manifest_of_init(
    project, ratel_test_build, method
):
    project.ratel = ratel_test_build
    _, manifest = project.init(f"{SECRET}METHOD = {method!r}\n{MULTIPROCESSING}")
    assert (manifest["shared_memory"], manifest["plain"]) == ("private", [])
    assert project.signed_output(env=SEEK) == "True\nTrue 400\n"


NGINX = """
daemon off; user root; worker_processes 2; pid /tmp/nginx.pid;
events {}
http {
    access_log off;
    limit_req_zone $request_uri zone=seen:1m rate=9999r/s;
    client_body_temp_path /tmp; proxy_temp_path /tmp; fastcgi_temp_path /tmp;
    uwsgi_temp_path /tmp; scgi_temp_path /tmp;
    server {
        listen 127.0.0.1:FRONT;
        location / {
            limit_req zone=seen burst=99;
            proxy_pass http://UPSTREAM;
            proxy_hide_header X-Secret;
        }
    }
}
"""
APPLICATION = """
def application(request, respond):
    respond("200 OK", [("X-Secret", SECRET.decode())])
    return [request["PATH_INFO"].encode()]
"""
SERVICE = """
gunicorn --workers 2 --bind "$1" --log-level warning site_code:application & back=$!
nginx -p . -c nginx.conf -e stderr & front=$!
read -r line
kill $front $back
wait
"""


@pytest.mark.parametrize("upstream", ["tcp", "unix"])
def test_nginx_in_front_of_gunicorn_keeps_its_secret_under_the_manifest_of_init(
    project, ratel_test_build, tool, upstream
):
    project.ratel, front, back = ratel_test_build, harness.free_port(), harness.free_port()
    address = f"127.0.0.1:{back}" if upstream == "tcp" else "unix:back.sock"
    settings = NGINX.replace("FRONT", str(front)).replace("UPSTREAM", address)
    service = SERVICE.replace("nginx -p", f"{tool('nginx')} -p")
    project.write({"nginx.conf": settings, "site_code.py": SECRET + APPLICATION, "run.sh": service})

    def get(path):
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{front}{path}").read().decode()
        except OSError:
            return None

    def serve(*words):
        with running(project, *words) as process:
            try:
                harness.wait_until(lambda: get("/") or process.poll() is not None)
                pages = [get(f"/{number}") for number in range(30)]
            finally:
                errors = process.communicate("\n")[1]
        assert (pages, process.returncode) == ([f"/{number}" for number in range(30)], 0), errors
        return errors

    serve("init", "--", "/bin/sh", "run.sh", address)
    manifest = project.manifest()
    assert manifest["shared_memory"] == "private"
    assert manifest.get("private_ports") == ([back] if upstream == "tcp" else None)
    assert "back.sock" not in str(manifest["plain"])
    project.sign_as_is()
    project.environment = project.environment | SEEK
    assert "found the secret" not in serve("run", "app.img")


@pytest.mark.parametrize(
    ("action", "expected"), [("lambda *_: None", (0, "b''\n")), ("signal.SIG_IGN", (-9, ""))]
)
def test_ctrl_c_ends_a_stream_only_for_a_reader_that_has_caught_it(project, action, expected):
    project.sign(signals=["SIGINT"])
    text = f"""
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        reader, writer = os.pipe()
        pid = child(signal.pause)
        signal.signal(signal.SIGINT, {action}), os.close(writer)
        print(pid, flush=True), print(os.read(reader, 1))
    """
    with start(project, text) as process:
        for pid in process.pid, int(process.stdout.readline()):
            os.kill(pid, signal.SIGINT)
        output = process.communicate()[0]
        assert (process.returncode, output) == expected


@pytest.mark.parametrize("end", ["0", "os.kill(os.getpid(), 9)", "signal.pause()"])
def test_a_child_that_dies_with_its_parent_keeps_its_pages_and_ends_its_streams(project, end):
    project.sign()
    text = f"""
        import ctypes
        memory, (reader, writer), (ready, tell) = mmap.mmap(-1, 1), os.pipe(), os.pipe()
        def dependent():
            ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGKILL))
            memory[0] = 5
            os.write(tell, b"x"), signal.pause()
        def parent():
            child(dependent), os.read(ready, 1), os.write(writer, b"x")
            return {end}
        pid = child(parent)
        os.close(writer), os.read(reader, 1)
        if "pause" in {end!r}:
            os.kill(pid, 9)
        print(os.read(reader, 1), memory[0])
    """
    assert project.output(script(text)) == "b'' 5\n"


def test_a_passed_epoll_descriptor_reports_what_its_sender_watches(project):
    project.sign()
    text = """
        import select
        one, other = socket.socketpair()
        def receive():
            fd = socket.recv_fds(other, 1, 1)[1][0]
            print(select.epoll.fromfd(fd).poll() == [(one.fileno(), select.EPOLLOUT)], flush=True)
        child(receive)
        (epoll := select.epoll()).register(one, select.EPOLLOUT)
        socket.send_fds(one, [b"x"], [epoll.fileno()]), os.wait()
    """
    assert project.output(script(text)) == "True\n"


def test_a_watch_of_another_process_does_not_keep_epoll_from_timing_out(project):
    project.sign()
    text = """
        import select
        epoll, (reader, writer) = select.epoll(), os.pipe()
        child(lambda: epoll.register(writer, select.EPOLLOUT)), os.wait()
        print(epoll.poll(0.05))
    """
    assert project.output(script(text)) == "[]\n"


def test_the_placeholder_of_another_process_is_not_taken_for_its_file(project):
    text = script("""
        path = f"/proc/{os.getpid()}/fd/{os.memfd_create('')}"
        child(lambda: print(attempt(open, path, "w"), flush=True)), os.wait()
    """)
    project.sign(plain=["/proc"])
    result = project.run(text)
    assert result.stdout == "EACCES\n"
    assert "another process's /proc/PID/fd" in result.stderr
