"""Encrypted files and shared positions, against a host that changes them."""

import random
import resource
import time

import pytest

import harness
import signing

HEADER, PAGE = 512, 4096


def test_a_position_is_shared_with_a_child(project):
    project.write({"lines": "check!\npay\n"})
    project.sign(trusted=["lines"])
    script = """
        fd = os.open("lines", os.O_RDONLY)
        if os.fork() == 0:
            os._exit(len(os.read(fd, 1)))
        os.wait(), print(os.read(fd, 99))
    """
    assert project.output(script) == "b'heck!\\npay\\n'\n"


@pytest.mark.parametrize("seed", range(1, 20))
@pytest.mark.parametrize("kind", ["encrypted", "private", "plain"])
@pytest.mark.by_default("encrypted-1", "encrypted-2", "private-3", "plain-5")
def test_files_behave_as_on_linux(project, tmp_path, kind, seed):
    workload = harness.WORKLOADS / "random_file_calls.py"
    project.sign(trusted=[workload], sgx=1 + seed % 2, **{kind: ["box"]})
    (project / "box").mkdir()
    (tmp_path / "box").mkdir()
    arguments = ["-I", workload, "box", seed, 1500]
    native = project.run_anything([signing.PYTHON, *arguments], cwd=tmp_path)
    inside = project.command("run", "app.img", *arguments)
    assert (native.status, inside.stderr) == (0, "")
    assert inside.stdout.splitlines() == native.stdout.splitlines()


def swap_pages(data):
    first, second = (slice(HEADER + n * PAGE, HEADER + (n + 1) * PAGE) for n in (3, 4))
    data[first], data[second] = data[second], data[first]
    return data


def flip(at):
    return lambda data, *_: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def with_page_of(data, source):
    return (
        data[: HEADER + 3 * PAGE] + source[HEADER + 3 * PAGE :][:PAGE] + data[HEADER + 4 * PAGE :]
    )


ATTACKS = {
    **{
        f"byte {at}": flip(at) for at in [0, 9, 14, 40, 60, 200, 511, HEADER, HEADER + PAGE, 90_000]
    },
    "reordered": lambda data, *_: swap_pages(bytearray(data)),
    "truncated": lambda data, *_: data[: HEADER + 20 * PAGE],
    "emptied": lambda *_: b"",
    "plaintext": lambda *_: b"a" * 100_000,
    "another file's page": lambda data, other, _: with_page_of(data, other),
    "an older page": lambda data, _, older: with_page_of(data, older),
    "an older header": lambda data, _, older: older[:HEADER] + data[HEADER:],
    "another file": lambda _, other, __: other,
}


def test_every_change_to_an_encrypted_file_ends_the_run(project):
    project.sign(encrypted=["data"])
    names = [*ATTACKS, "untouched", "other"]
    fill = """
        for name in sys.argv[2:]:
            os.write(os.open("data/" + name, os.O_RDWR | os.O_CREAT), sys.argv[1].encode() * 10**5)
    """
    project.output(fill, "a", *names)
    older = {name: (project / "data" / name).read_bytes() for name in names}
    project.output(fill, "b", *names)
    other = (project / "data/other").read_bytes()
    assert b"bbbbbbbb" not in other
    for name, attack in ATTACKS.items():
        path = project / "data" / name
        path.write_bytes(attack(path.read_bytes(), other, older[name]))
    for name in names:
        result = project.run("print(read('data/' + sys.argv[1])[:3])", name)
        assert (result.status, result.stdout) == ((125, "") if name in ATTACKS else (0, "bbb\n"))
        assert (f"the encrypted file /app/data/{name} " in result.stderr) == (name in ATTACKS)


@pytest.mark.parametrize("defended", [True, False])
def test_the_host_cannot_swap_files_or_directories(project, ratel_test_build, defended):
    project.sign(
        encrypted=["a", "b"],
        env=project.without(ratel_test_build, "" if defended else "file-names"),
    )
    project.output(
        "os.mkdir('a/sub')\nfor path in ['a/x', 'a/y', 'b/y', 'a/sub/z']: write(path, path)"
    )
    (project / "a/x").rename(project / "a/renamed")
    (project / "b/y").rename(project / "a/y")
    (project / "a/sub").rename(project / "a/moved")
    for path, contents in {"a/renamed": "a/x", "a/y": "b/y", "a/moved/z": "a/sub/z"}.items():
        result = project.run(f"print(read({path!r}))")
        assert (result.status, result.stdout) == ((125, "") if defended else (0, contents + "\n"))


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


def test_killing_ratel_loses_nothing_that_was_synced(project, start_ratel):
    project.sign(encrypted=["data"])
    synced, delays = -1, random.Random(1)
    for _ in range(12):
        process = start_ratel(
            [project / "app.img", *project.script(WRITER), synced, 10**9], text=True
        )
        first = process.stdout.readline()
        assert first, process.stderr.read()
        time.sleep(delays.random() / 50)
        process.kill()
        whole_lines = (first + process.stdout.read()).split("\n")[:-1]
        synced = int(whole_lines[-1])
    project.output(WRITER, synced, 0)


@pytest.mark.parametrize("kibibytes", [200, 308, 1000])
@pytest.mark.by_default("308")
def test_a_full_disk_loses_nothing_that_was_synced(project, in_namespaces, kibibytes):
    project.sign(encrypted=["data"])
    script = f"""mkdir data && mount -t tmpfs -o size={kibibytes}k none data
        synced=$("$@" -1 1000 | tail -n 1)
        "$@" "$synced" 0 && mount -o remount,size=9m data && "$@" "$synced" $((synced + 9))"""
    ratel = [project.ratel, "run", "app.img", *project.script(WRITER)]
    result = project.run_anything([*in_namespaces, "sh", "-c", script, "sh", *ratel])
    assert (result.status, len(result.stdout.split())) == (0, 8), result
    assert "[Errno 28]" in result.stderr
    assert int(result.stdout.split()[0]) > 2


def test_several_processes_share_an_encrypted_database(project, start_ratel):
    project.sign(encrypted=["data"])
    script = """
        import sqlite3
        child = os.fork()
        database = sqlite3.connect("data/bank", timeout=100, isolation_level=None)
        database.execute("pragma synchronous = off")
        database.execute("create table if not exists ledger(amount)")
        log = os.open("data/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for _ in range(50):
            database.execute("insert into ledger select ifnull(max(amount), 0) + 1 from ledger")
            os.write(log, b"line\\n")
        sys.exit(child and os.wait()[1])
    """
    for process in [start_ratel([project / "app.img", *project.script(script)]) for _ in range(2)]:
        assert (*process.communicate(), process.returncode) == (b"", b"", 0)
    script = """
        import sqlite3
        ask = sqlite3.connect("data/bank").execute
        print(*ask("select sum(amount) from ledger"), *ask("pragma integrity_check"), end=" ")
        print(len(read("data/log")))
    """
    assert project.output(script) == f"({200 * 201 // 2},) ('ok',) 1000\n"


def test_a_lock_outlasts_all_that_ratel_does_with_its_file(project):
    project.sign(encrypted=["data"])
    script = """
        import fcntl, mmap
        write("data/a", "text")
        with open("data/a", "r+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            os.stat("data/a"), os.chmod("data/a", 0o600), os.rename("data/a", "data/b")
            mapping = mmap.mmap(file.fileno(), 0)
            if os.fork() == 0:
                print(attempt(fcntl.lockf, file, fcntl.LOCK_EX | fcntl.LOCK_NB)), os._exit(0)
            os.wait()
    """
    assert project.output(script) == "EAGAIN\n"


def test_a_program_in_an_encrypted_directory_runs(project):
    project.sign(encrypted=["data"])
    assert project.output("os.system('cp /bin/cat data/cat && echo ran | data/cat')") == "ran\n"


@pytest.mark.simulator
def test_upgrades_lose_nothing(project):
    def version(number, **keys):
        keys = {"encrypted": ["data"], "security_version": number, "product_id": 5} | keys
        project.sign(environment={"VERSION": str(number)}, **keys)

    def reading(name, modes=""):
        result = project.run(f"print(read('data/{name}'))", env={"RATEL_SIM": modes})
        return result.stdout.strip() or result.status, result.stderr

    def is_refused(name, *words, modes=""):
        value, errors = reading(name, modes)
        return value == 125 and all(word in errors for word in words)

    version(1)
    project.output("write('data/old', 'one'), write('data/changed', 'one')")
    version(2)
    assert reading("old") == reading("old", "cpusvn=2") == ("one", "")
    project.output("write('data/new', 'two'), open('data/changed', 'a').write('two')")
    project.output("write('data/newer', 'three')", env={"RATEL_SIM": "cpusvn=1"})
    assert reading("changed") == ("onetwo", "")
    assert is_refused("newer", "newer firmware")
    assert is_refused("old", "another machine", "provisioned key", modes="machine=1")
    version(1)
    assert reading("old") == ("one", "")
    assert is_refused("new", "higher security version")
    assert is_refused("changed", "higher security version")
    for other in [
        {"product_id": 6},
        {"debug": True},
        {"key": signing.new_key(project / "other.pem")},
    ]:
        version(2, **other)
        assert is_refused("old", "another signer, product or debug setting")


def test_a_directory_sealed_to_mrenclave_opens_only_in_that_enclave(project):
    keys = {"encrypted": [{"path": "data", "key": "mrenclave"}]}
    project.sign(**keys)
    project.sign("other.img", **keys, environment={"A": "b"})
    project.output("write('data/a', 'mine')")
    assert project.output("print(read('data/a'))") == "mine\n"
    result = project.run("print(read('data/a'))", image="other.img")
    assert (result.status, "by another enclave" in result.stderr) == (125, True)


WALLET = """
    print("started")
    os.makedirs("data/a/b", exist_ok=True), write("data/new", sys.argv[1])
    os.replace("data/new", "data/a/b/wallet")
"""


@pytest.mark.parametrize("defended", [True, False])
def test_a_wrong_key_ends_the_run_before_the_program_starts(project, ratel_test_build, defended):
    env = project.without(ratel_test_build, "" if defended else "directory-keys")
    project.sign(encrypted=["data"], product_id=1, env=env)
    project.sign("other.img", encrypted=["data"], product_id=2, env=env)
    project.output(WALLET, "savings")
    result = project.run(WALLET, "nothing", image="other.img")
    assert (result.status, result.stdout) == ((125, "") if defended else (0, "started\n"))
    assert (project.run("print(read('data/a/b/wallet'))").stdout == "savings\n") == defended


def test_an_older_version_cannot_replace_a_newer_ones_file(project):
    for version in [1, 2]:
        project.sign(f"{version}.img", encrypted=["data"], security_version=version)
    project.output("write('data/old', 'one')", image="1.img")
    project.output(WALLET, "savings", image="2.img")
    result = project.run(WALLET, "nothing", image="1.img")
    assert (result.status, "higher security version" in result.stderr) == (125, True)
    assert project.output("print(read('data/a/b/wallet'))", image="2.img") == "savings\n"


def test_renames_by_another_process_are_no_tampering(project):
    project.sign(encrypted=["data"])
    script = """
        write("data/a", "text")
        if os.fork() == 0:
            for _ in range(150):
                os.rename("data/a", "data/b"), os.rename("data/b", "data/a")
            os._exit(0)
        seen = {"text", "ENOENT"}
        while os.waitpid(-1, os.WNOHANG)[0] == 0:
            seen.add(read("data/a"))
        print(sorted(seen))
    """
    assert project.output(script) == "['ENOENT', 'text']\n"


@pytest.mark.parametrize("way", ["link", "rename"])
def test_a_name_goes_to_the_right_file_while_another_process_replaces_it(project, way):
    project.sign(encrypted=["data"])
    script = f"""
        if os.fork() == 0:
            for _ in range(600):
                write("data/new", "text"), attempt(os.unlink, "data/" + "ab"[_ % 2])
                os.replace("data/new", "data/a")
            os._exit(0)
        seen = set()
        while os.waitpid(-1, os.WNOHANG)[0] == 0:
            if attempt(os.{way}, "data/a", "data/c") is None:
                seen.add(read("data/c")), os.unlink("data/c")
        print(*seen)
    """
    assert project.output(script) == "text\n"


def test_a_copy_into_a_file_of_the_enclaves_stays_inside(project, ratel_test_build):
    project.ratel = ratel_test_build
    project.sign(encrypted=["data"])
    script = """
        import shutil
        write("data/nonce", "TOP" + "secret".upper())
        shutil.copyfile("data/nonce", "/dev/attestation/user_report_data")
        print(open("/dev/attestation/report", "rb").read()[320:329].lower())
    """
    env = {"RATEL_TEST_HOST": "seek=" + b"TOPSECRET".hex()}
    assert project.output(script, env=env) == "b'topsecret'\n"


def test_children_with_pipes_use_up_no_descriptors(project):
    project.sign()
    script = """
        import subprocess
        print({subprocess.check_output(["env", "-i", "A=b"]) for _ in range(24)})
    """
    ratel = [project.ratel, "run", "app.img", *project.script(script)]
    result = project.run_anything(["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", *ratel])
    assert result.stdout == "{b'A=b\\n'}\n", result


def lower_the_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def test_pipes_files_and_spawns_take_none_of_ratels_descriptors(project):
    project.write({"trusted": "x"})
    (project / "data").mkdir()
    project.sign(trusted=["trusted"], encrypted=["data"])
    script = """
        import subprocess
        held = [os.pipe() for _ in range(40)]
        held += [os.open("trusted", os.O_RDONLY) for _ in range(40)]
        held += [os.open(f"data/{it}", os.O_RDWR | os.O_CREAT) for it in range(40)]
        if os.fork() == 0:
            os._exit(os.write(held[0][1], os.read(held[40], 1)))
        print(os.wait()[1] >> 8, os.read(held[0][0], 1), os.read(held[40], 1))
        outputs = [subprocess.run(["head", "trusted"], capture_output=True) for _ in range(30)]
        print({it.stdout for it in outputs})
    """
    result = project.run(script, preexec_fn=lower_the_limit)
    assert (result.stdout, result.stderr) == ("1 b'x' b''\n{b'x'}\n", "")


def test_a_copy_into_report_data_is_attested(project):
    (project / "data").mkdir()
    project.sign(encrypted=["data"])
    script = """
        write("data/nonce", "a nonce")
        target = os.open("/dev/attestation/user_report_data", os.O_WRONLY)
        print(os.sendfile(target, os.open("data/nonce", os.O_RDONLY), None, 100))
        os.close(target)
        print(open("/dev/attestation/report", "rb").read()[320:328])
    """
    assert project.run(script).stdout == "7\nb'a nonce\\x00'\n"
