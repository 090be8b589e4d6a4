"""Encrypted directories against kills, full disks, other runs, other keys and a hostile host.

The volume's own tests, in Rust, put a crash after every write and tamper with every block.
"""

import os
import random
import re
import shlex
import signal
import subprocess
import textwrap
import time

import pytest

import harness
import signing
from power import lose_power

both_ways = pytest.mark.parametrize("defended", [True, False], ids=["defended", "undefended"])
BLOCK = 4096
FILL = "[write('data/' + it, sys.argv[1] * 10**5) for it in 'xy']"
READ = "print(set(read('data/x') + read('data/y')))"


def room_taken(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.iterdir())


def test_the_host_learns_no_name_and_no_attribute(project, ratel_test_build):
    project.ratel = ratel_test_build
    project.sign(encrypted=["data"])
    script = """
        import ctypes, socket
        secret = "drowssap-7xq"[::-1]
        for top in ["/app/data", "/tmp"]:
            os.chdir(top), os.mkdir(secret), os.chdir(secret), write(secret, secret)
            os.symlink(secret, "link"), os.setxattr("link", "user." + secret, secret.encode())
            os.mkfifo(secret + "-fifo"), os.open(secret + "-fifo", os.O_RDWR), os.statvfs(secret)
            socket.socket(socket.AF_UNIX).bind(secret + "-socket")
            libc = ctypes.CDLL(None)
            libc.inotify_add_watch(libc.inotify_init(), secret.encode(), 0xFFF)
            if os.fork() == 0:
                os.rename(secret, secret * 2), os.listdir(), os.sync(), os._exit(0)
            os.wait(), print(len(read(secret * 2)))
    """
    env = {"RATEL_TEST_HOST": "seek=" + b"qx7-password".hex()}
    assert project.output(script, env=env) == "12\n12\n"
    assert sorted(os.listdir(project / "data")) == ["ratel-000001", "ratel-root"]
    assert not any(b"qx7-pass" in path.read_bytes() for path in (project / "data").iterdir())


def swap_blocks(data, _):
    blocks = [data[at : at + BLOCK] for at in range(0, len(data), BLOCK)]
    blocks[-9], blocks[-10] = blocks[-10], blocks[-9]
    return b"".join(blocks)


ATTACKS = {
    "a byte": lambda data, _: data[:-40_000] + bytes([data[-40_000] ^ 1]) + data[-39_999:],
    "reordered": swap_blocks,
    "truncated": lambda data, _: data[: 20 * BLOCK],
    "older": lambda _, older: older,
    "removed": lambda *_: None,
}


def test_each_change_to_the_hosts_files_ends_the_run(project):
    project.sign(encrypted=["data"])
    segment, root = project / "data/ratel-000001", project / "data/ratel-root"
    project.output(FILL, "a")
    older = segment.read_bytes()
    project.output(FILL, "b")
    right = {path: path.read_bytes() for path in [segment, root]}
    cases = [(segment, attack) for attack in ATTACKS.values()]
    cases += [
        (root, attack) for attack in [lambda *_: None, lambda *_: b"", lambda data, _: data[1:]]
    ]
    for target, attack in cases:
        project.write(right)
        changed = attack(right[target], older)
        target.unlink() if changed is None else target.write_bytes(changed)
        result = project.run(READ)
        assert (result.status, result.stdout) == (125, ""), result
        assert "the encrypted directory /app/data was changed or damaged" in result.stderr
    project.write(right)
    assert project.output(READ) == "{'b'}\n"


@both_ways
def test_the_host_cannot_put_older_bytes_back_during_a_run(project, ratel_test_build, defended):
    project.sign(
        encrypted=["data"],
        env=project.without(ratel_test_build, "" if defended else "volume-cipher"),
    )
    script = """
        fd = os.open("data/balance", os.O_RDWR | os.O_CREAT)
        for letter in [b"a", b"b", b"c"]:
            os.pwrite(fd, letter * 4096, 0), print(), input()
        print(os.pread(fd, 1, 0))
    """
    segment = project / "data/ratel-000001"
    with project.start([project.ratel, "run", "app.img", *project.script(script)]) as process:
        for step in range(3):
            process.stdout.readline()
            if step == 0:
                older = segment.read_bytes()
            elif step == 2:
                segment.write_bytes(older)
            print(file=process.stdin, flush=True)
        assert (process.stdout.read(), process.wait()) == (("", 125) if defended else ("b'a'\n", 0))


WRITER = """
    import hashlib, random
    def record(number):
        return hashlib.shake_128(b"%d" % number).digest(9000)
    log, table = (os.open("data/" + name, os.O_RDWR | os.O_CREAT) for name in ["log", "table"])
    def work(number):
        for fd, place in [(log, number), (table, number % 5)]:
            if os.pwrite(fd, record(number), place * 9000) != 9000:
                raise OSError(errno.ENOSPC, "short")
            os.fsync(fd)
        with open("data/draft", "w") as file:
            file.write(str(number))
        os.rename("data/draft", "data/latest")
        print(number)
    def check(synced):
        for name in os.listdir("data"):
            open("data/" + name, "rb").read()
        assert all(os.pread(log, 9000, n * 9000) == record(n) for n in range(synced + 1))
        for n in range(max(0, synced - 4), synced + 1):
            assert os.pread(table, 9000, n % 5 * 9000) in (record(n), record(n + 5))
        assert synced < 0 or int(read("data/latest")) in (synced, synced + 1)
    synced = int(sys.argv[1])
    check(synced)
    for number in range(synced + 1, int(sys.argv[2])):
        work(number)
"""


def last_line_before_a_kill(process, chance):
    first = process.stdout.readline()
    assert first, process.stderr.read()
    time.sleep(chance.random() / 50)
    process.kill()
    return int((first + process.stdout.read()).split("\n")[-2])


@pytest.mark.parametrize("start", ["", "os.system('exit')\n"], ids=["alone", "with a coordinator"])
def test_a_kill_loses_no_finished_write(project, start_ratel, start):
    project.sign(encrypted=["data"])
    synced, delays = -1, random.Random(1)
    for _ in range(12):
        script = start + textwrap.dedent(WRITER).replace("os.fsync(fd)", "")
        process = start_ratel(
            [project / "app.img", *project.script(script), synced, 10**9], text=True
        )
        synced = last_line_before_a_kill(process, delays)
    project.output(WRITER, synced, 0)


def test_a_loss_of_power_loses_nothing_that_was_synced(project, ratel_test_build, start_ratel):
    project.ratel = ratel_test_build
    project.sign(encrypted=["data"])
    (flushed := project / "flushed").mkdir()
    script = textwrap.dedent(WRITER).replace("print(number)", "os.fsync(log), print(number)")
    synced, chance, env = -1, random.Random(2), {"RATEL_TEST_HOST": f"flushed={flushed}"}
    for _ in range(8):
        argv = [project / "app.img", *project.script(script), synced, 10**9]
        synced = last_line_before_a_kill(
            start_ratel(argv, test_build=True, env=env, text=True), chance
        )
        lose_power(project / "data", flushed, chance)
    project.output(WRITER, synced, 0)


@pytest.mark.parametrize("sgx", [1, 2])
def test_a_store_to_a_mapping_survives_a_later_kill(project, sgx):
    project.sign(encrypted=["data"], sgx=sgx)
    script = """
        import mmap
        write("data/a", "old"), (mapping := mmap.mmap(os.open("data/a", os.O_RDWR), 0))
        mapping[:] = b"new"
        print(), input()
    """
    root = project / "data/ratel-root"
    with project.start([project.ratel, "run", "app.img", *project.script(script)]) as process:
        process.stdout.readline()
        log = root.read_bytes()
        harness.wait_until(lambda: root.read_bytes() != log)
        process.kill()
    assert project.output("print(read('data/a'))") == "new\n"


@pytest.fixture
def on_small_disk(project, in_namespaces):
    """Runs each script in turn, with a disk of 2 MiB for `data`."""

    def on_small_disk(*scripts, **keys):
        project.sign(encrypted=["data"], **keys)
        runs = [
            shlex.join(
                map(str, [project.ratel, "run", "--backend=sim", "app.img", *project.script(it)])
            )
            for it in scripts
        ]
        mount = "mkdir data && mount -t tmpfs -o size=2m none data"
        result = project.run_anything([*in_namespaces, "sh", "-c", " && ".join([mount, *runs])])
        assert (result.status, result.stderr) == (0, ""), result
        return result.stdout

    return on_small_disk


FILL_THE_DISK = """
        fill = os.open("data/fill", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        while (outcome := attempt(os.write, fill, b"x" * 4096)) == 4096:
            pass
        print(outcome, os.fstat(fill).st_size > 1 << 20), os.close(fill)
"""


@pytest.mark.simulator
def test_on_a_full_disk_files_can_still_be_removed(on_small_disk):
    many = """
        count = next(it for it in range(10**6) if write(f"data/{it:0200}", "") == "ENOSPC")
    """
    remove = "print({os.unlink('data/' + it) for it in os.listdir('data')})"
    output = on_small_disk(FILL_THE_DISK + many, remove, FILL_THE_DISK)
    assert output == "ENOSPC True\n{None}\nENOSPC True\n"


@pytest.mark.simulator
@pytest.mark.parametrize("sgx", [1, 2])
def test_an_error_in_writing_a_mapping_back_reaches_fsync(on_small_disk, sgx):
    script = f"""
        import mmap
        write("data/a", "a" * 300_000), (fd := os.open("data/a", os.O_RDWR)), os.fsync(fd)
        {FILL_THE_DISK.strip()}
        os.ftruncate(fd, 600_000)
        with mmap.mmap(fd, 0) as mapping:
            mapping[:] = b"b" * 600_000
        os.close(fd), (fd := os.open("data/a", os.O_RDWR))
        print(attempt(os.fsync, fd), set(read("data/a")))
        os.unlink("data/fill"), print(attempt(os.fsync, fd))
    """
    output = on_small_disk(script, "print(set(read('data/a')))", sgx=sgx)
    assert output == "ENOSPC True\nENOSPC {'b'}\nNone\n{'b'}\n"


def test_a_second_run_waits_and_says_for_what(project):
    project.sign(encrypted=["data"])
    argv = [project.ratel, "run", "app.img"]
    with project.start(
        [*argv, *project.script("os.system('exit'), print(), write('data/a', input())")]
    ) as first:
        first.stdout.readline()
        second, third = (
            project.start([*argv, *project.script("print(read('data/a'))")]) for _ in range(2)
        )
        for waiting in [second, third]:
            assert (
                "since it has the encrypted directory /app/data open" in waiting.stderr.readline()
            )
        third.terminate()
        assert (third.communicate()[0], third.returncode) == ("", -signal.SIGTERM)
        first.communicate("last words\n")
    assert (second.communicate()[0], second.returncode) == ("last words\n", 0)


def test_any_number_of_runs_share_a_read_only_directory(project):
    project.sign("writer.img", encrypted=["data"])
    project.sign(encrypted=[{"path": "data", "read_only": True}])
    project.output("write('data/model', 'weights')", image="writer.img")
    before = harness.snapshot(project / "data")
    script = """
        import mmap
        mapping = mmap.mmap(os.open("data/model", os.O_RDONLY), 0, prot=mmap.PROT_READ)
        print(mapping[:], write("data/model", ""), attempt(os.unlink, "data/model")), input()
    """
    runs = [
        project.start([project.ratel, "run", "app.img", *project.script(script)]) for _ in range(3)
    ]
    assert {run.stdout.readline() for run in runs} == {"b'weights' EROFS EROFS\n"}
    assert {run.communicate("\n") for run in runs} == {("", "")}
    assert harness.snapshot(project / "data") == before


def test_a_copy_restores_a_small_change_is_small_and_freed_room_goes_back(project):
    project.sign(encrypted=["data"])
    project.output("[open(f'data/{it}', 'wb').write(os.urandom(1 << 20) * 20) for it in range(4)]")
    rsync = ["rsync", "-a", "--checksum", "--delete", "--no-whole-file", "--stats", "data/", "copy"]
    assert project.run_anything(rsync).status == 0
    project.output("os.pwrite(os.open('data/1', os.O_WRONLY), b'new', 5000)")
    sent = re.search(r"Literal data: ([\d,]+)", project.run_anything(rsync).stdout)[1]
    assert int(sent.replace(",", "")) < 200_000
    subprocess.run(
        "tar -C copy -c . | (rm -r data && mkdir data && tar -C data -x)",
        shell=True,
        cwd=project.directory,
        check=True,
    )
    script = """
        print(open("data/1", "rb").read()[5000:5003], len(os.listdir("data")))
        [os.unlink(f"data/{it}") for it in range(4)], print(), input()
    """
    with project.start([project.ratel, "run", "app.img", *project.script(script)]) as process:
        assert process.stdout.readline() + process.stdout.readline() == "b'new' 4\n\n"
        assert room_taken(project / "data") < 5 << 20
        process.communicate("\n")
    assert room_taken(project / "data") < 300_000


@pytest.mark.skipif(os.geteuid() != 0, reason="it changes owners")
def test_chown_on_the_host_passes_the_files_on(project):
    project.sign(encrypted=["data"])
    project.output("write('data/own', ''), write('data/other', ''), os.chown('data/other', 5, 6)")
    subprocess.run(["chown", "-R", "7:8", project / "data"], check=True)
    script = "print(*(os.stat('data/' + it)[4:6] for it in ['', 'own', 'other']))"
    assert project.output(script) == "(7, 8) (7, 8) (5, 6)\n"


def test_a_plain_file_in_an_encrypted_directory_is_named(project):
    project.sign(encrypted=["data"])
    project.write({"data/.gitkeep": "", "data/settings": "clear"})
    for _ in range(2):
        result = project.run("print(os.listdir('data'))")
        assert (result.stdout, 'data/settings" lies in an encrypted' in result.stderr) == (
            "[]\n",
            True,
        )
    assert (project / "data/settings").read_text() == "clear"


@pytest.mark.simulator
def test_upgrades_lose_nothing(project):
    def version(number, **keys):
        keys = {"encrypted": ["data"], "security_version": number, "product_id": 5} | keys
        project.sign(environment={"VERSION": str(number)}, **keys)

    def reading(modes=""):
        result = project.run("print(read('data/a'))", env={"RATEL_SIM": modes})
        return result.stdout.strip() or result.status, result.stderr

    def is_refused(*words, modes=""):
        value, errors = reading(modes)
        return value == 125 and all(word in errors for word in words)

    version(1)
    project.output("write('data/a', 'one')")
    version(2)
    assert reading() == reading("cpusvn=2") == ("one", "")
    assert is_refused("another machine", "provisioned key", modes="machine=1")
    version(1)
    assert reading() == ("one", "")
    version(2)
    project.output("open('data/a', 'a').write('two')")
    for other in [
        {"product_id": 6},
        {"debug": True},
        {"key": signing.new_key(project / "other.pem")},
    ]:
        version(2, **other)
        assert is_refused("another signer, product or debug setting")
    version(1)
    assert is_refused("higher security version")
    version(2)
    project.output("write('data/b', '')", env={"RATEL_SIM": "cpusvn=1"})
    assert is_refused("newer firmware")
    assert reading("cpusvn=1") == ("onetwo", "")


def test_a_directory_sealed_to_mrenclave_opens_only_in_that_enclave(project):
    keys = {"encrypted": [{"path": "data", "key": "mrenclave"}]}
    project.sign(**keys)
    project.sign("other.img", **keys, environment={"A": "b"})
    project.output("write('data/a', 'mine')")
    assert project.output("print(read('data/a'))") == "mine\n"
    result = project.run("print(read('data/a'))", image="other.img")
    assert (result.status, "by another enclave" in result.stderr) == (125, True)


def test_a_wrong_key_ends_the_run_before_the_program_starts(project):
    for number in [1, 2]:
        project.sign(f"{number}.img", encrypted=["data"], product_id=number)
    project.output("write('data/wallet', 'savings')", image="1.img")
    before = harness.snapshot(project / "data")
    result = project.run("print('started')", image="2.img")
    assert (result.status, result.stdout, harness.snapshot(project / "data")) == (125, "", before)
