"""Encrypted and private directories behave as Linux's do, from several processes at once."""

import os
import shutil
import tempfile
import textwrap
from pathlib import Path

import pytest

import harness
import signing

both_kinds = pytest.mark.parametrize("kind", ["encrypted", "private"])


@pytest.fixture
def same_as_linux(project):
    """Runs Python's arguments natively and in an image, where `box` is of some kind."""

    def same_as_linux(arguments, kind="encrypted", **keys):
        project.sign(**{kind: ["box"]}, **keys)
        # Some scripts change their user, who could not enter `tmp_path`.
        with tempfile.TemporaryDirectory() as top:
            for box in [Path(top, "box"), project / "box"]:
                box.mkdir()
            os.chmod(top, 0o755)
            native = project.run_anything([signing.PYTHON, *arguments], cwd=top)
        inside = project.command("run", "app.img", *arguments)
        assert (native.status, native.stderr, inside.stderr) == (0, "", "")
        for ours, linuxs in zip(
            inside.stdout.splitlines(), native.stdout.splitlines(), strict=False
        ):
            assert ours == linuxs
        assert (inside.status, inside.stdout) == (0, native.stdout)
        return native.stdout

    return same_as_linux


@pytest.fixture
def script_as_on_linux(project, same_as_linux):
    prelude = "import ctypes, fcntl, mmap, select, signal, socket, struct, time\nos.chdir('box')\n"
    return lambda text, **keys: same_as_linux(
        project.script(prelude + textwrap.dedent(text)), **keys
    )


@pytest.mark.parametrize("seed", range(1, 20))
@pytest.mark.parametrize("processes", [1, 3])
@both_kinds
@pytest.mark.by_default("encrypted-1-1", "encrypted-1-4", "encrypted-3-2", "private-3-3")
def test_random_calls(same_as_linux, kind, processes, seed):
    workload, sgx = harness.WORKLOADS / "random_file_calls.py", 1 if seed % 4 == 0 else 2
    arguments = ["-I", workload, "box", seed, 2500, processes, f"sgx{sgx}"]
    same_as_linux(arguments, kind, trusted=[workload], sgx=sgx)


@pytest.mark.skipif(os.geteuid() != 0, reason="it changes its user")
def test_the_rights_of_other_users(script_as_on_linux):
    script_as_on_linux("""
        os.umask(0), os.chmod(".", 0o777)
        for name, mode in dict(closed=0o700, sticky=0o1777, shared=0o2777, listed=0o744).items():
            os.mkdir(name)
            write(name + "/roots", "text")
            os.chown(name, 0, 77)
            os.chmod(name, mode)
        for name, mode in dict(secret=0o600, ours=0o060, privileged=0o6777).items():
            write(name, "text"), os.chown(name, 0, 55), os.chmod(name, mode)
        os.setxattr("ours", "trusted.a", b"1"), os.setxattr("ours", "user.a", b"2")
        os.setgroups([55]), os.setgid(1001), os.setuid(1000)
        def facts(path):
            found = os.lstat(path)
            return oct(found.st_mode), found.st_uid, found.st_gid
        for path in [
            "closed/roots",
            "listed/roots",
            "secret",
            "ours",
            "sticky/roots",
            "privileged",
        ]:
            print(
                path, read(path), write(path, "new"), os.access(path, os.W_OK), attempt(facts, path)
            )
            print(
                attempt(os.chmod, path, 0o777),
                attempt(os.utime, path),
                attempt(os.utime, path, (1, 2)),
            )
            print(
                attempt(os.chown, path, 1000, -1),
                attempt(os.listxattr, path),
                attempt(os.unlink, path),
            )
        print(attempt(os.listdir, "closed"), os.listdir("listed"), attempt(os.chdir, "listed"))
        print(
            attempt(os.rename, "sticky/roots", "mine"),
            attempt(os.rename, "closed", "shared/closed"),
        )
        os.mkdir("shared/own")
        write("shared/file", "")
        print(facts("shared/own"), facts("shared/file"))
        for group in [55, 77, 56]:
            print(
                attempt(os.chown, "shared/file", -1, group),
                attempt(os.chmod, "shared/file", 0o2755),
            )
        for mask in [0o222, 0o477]:
            os.umask(mask)
            print(os.write(os.open(str(mask), os.O_CREAT | os.O_WRONLY), bytes(20 << 20)))
            print(facts(str(mask)), attempt(os.open, str(mask), os.O_RDWR))
    """)


def test_a_slash_or_a_dot_at_the_end_of_a_path(script_as_on_linux):
    script_as_on_linux("""
        import shutil
        names = ["file", "folder", "link", "dangling", "new"]
        odd = [it + "/" for it in names] + ["folder/.", "folder/deep/.."]
        cases = [
            (call, path) for call in [os.unlink, os.rmdir, os.mkdir, os.mkfifo] for path in odd
        ]
        for call in [os.rename, os.link, os.symlink]:
            cases += [(call, it, path) for it in ["file", "link", "other"] for path in odd]
        for call, *paths in cases + [(os.rename, path, "moved") for path in odd]:
            os.makedirs("top/folder/deep"), os.chdir("top"), os.mkdir("other"), write("file", "")
            os.symlink("folder", "link"), os.symlink("nothing", "dangling")
            print(call.__name__, paths, attempt(call, *paths), sorted(os.listdir()))
            os.chdir(".."), shutil.rmtree("top")
    """)


def test_times_change_only_when_they_should(script_as_on_linux):
    script_as_on_linux("""
        os.mkdir("folder"), write("folder/a", "text")
        def moved(label, action, path="folder/a"):
            os.utime(path, (1000, 2000)), (before := os.stat(path)), time.sleep(0.02), action()
            now = os.stat(path)
            print(
                label,
                now.st_atime != 1000,
                now.st_mtime != 2000,
                now.st_ctime_ns != before.st_ctime_ns,
            )
        fd = os.open("folder/a", os.O_RDWR)
        moved("stat", lambda: os.fstat(fd))
        moved("read", lambda: os.pread(fd, 1, 0))
        moved("O_NOATIME", lambda: os.read(os.open("folder/a", os.O_NOATIME), 1))
        moved("write", lambda: os.write(fd, b"x"))
        moved("empty write", lambda: os.write(fd, b""))
        moved("truncate", lambda: os.ftruncate(fd, 2))
        moved("chmod", lambda: os.fchmod(fd, 0o600))
        moved("link", lambda: os.link("folder/a", "b"))
        moved("rename", lambda: os.rename("b", "c"))
        moved("xattr", lambda: os.setxattr(fd, "user.a", b""))
        moved("its directory", lambda: (os.rename("folder", "other"), os.rename("other", "folder")))
        moved("a new entry", lambda: os.mkfifo("folder/fifo"), "folder")
    """)


@both_kinds
def test_inotify(script_as_on_linux, kind):
    output = script_as_on_linux(
        """
        libc = ctypes.CDLL(None)
        os.mkdir("folder"), write("folder/old", ""), (watcher := libc.inotify_init())
        print(
            [
                libc.inotify_add_watch(watcher, it, 0xFFF)
                for it in [b"folder", b"folder/old", b"folder"]
            ]
        )
        def drain():
            cookies = {0: 0}
            while select.select([watcher], [], [], 0)[0]:
                queued = os.read(watcher, 40)
                while queued:
                    watch, mask, cookie, length = struct.unpack_from("iIII", queued)
                    print(
                        watch,
                        hex(mask),
                        cookies.setdefault(cookie, len(cookies)),
                        queued[16:][:length],
                    )
                    queued = queued[16 + length :]
        if os.fork() == 0:
            time.sleep(0.1)
            write("folder/new", "text")
            read("folder/new")
            os.chmod("folder/old", 0o600)
            os.rename("folder/old", "folder/moved")
            os.mkdir("folder/a")
            os.rmdir("folder/a")
            os._exit(0)
        print(attempt(os.read, watcher, 8), os.read(watcher, 32)), os.wait(), drain()
        os.unlink("folder/moved"), drain(), print(libc.inotify_rm_watch(watcher, 1)), drain()
        print(
            libc.inotify_rm_watch(watcher, 1),
            libc.inotify_add_watch(watcher, b"folder", 0x80000200),
        )
        os.unlink("folder/new"), os.rmdir("folder"), drain()
        """,
        kind=kind,
    )
    assert output.count("0x8000 ") == 3


def test_one_inotify_instance_watches_plain_and_encrypted_files(project):
    (project / "open").mkdir()
    project.sign(encrypted=["data"], plain=["open"])
    script = """
        import ctypes, struct
        libc = ctypes.CDLL(None)
        watcher = libc.inotify_init()
        print([libc.inotify_add_watch(watcher, it, 0x100) for it in [b"open", b"data", b"open"]])
        for path in ["data/a", "open/b"]:
            write(path, ""), print(*struct.unpack_from("i12xc", os.read(watcher, 99)))
        libc.inotify_rm_watch(watcher, 1), print(*struct.unpack_from("iI", os.read(watcher, 99)))
    """
    assert project.output(script) == "[1, 2, 1]\n2 b'a'\n1 b'b'\n1 32768\n"


def test_a_lease_is_broken_with_a_signal(script_as_on_linux):
    script_as_on_linux("""
        write("file", "text")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO, signal.SIGUSR1])
        fd, other = (os.open("file", os.O_RDONLY) for _ in range(2))
        lease = lambda kind: attempt(fcntl.fcntl, fd, fcntl.F_SETLEASE, kind)
        print(lease(fcntl.F_WRLCK), lease(fcntl.F_UNLCK), os.close(other), lease(fcntl.F_WRLCK))
        for flags, answer in [(os.O_RDONLY, fcntl.F_RDLCK), (os.O_WRONLY, fcntl.F_UNLCK)]:
            if os.fork() == 0:
                refused = attempt(os.open, "file", flags | os.O_NONBLOCK)
                os.open("file", flags), os._exit(refused == "EAGAIN")
            told = signal.sigwaitinfo([signal.SIGIO, signal.SIGUSR1])
            time.sleep(0.1), print(told.si_signo, told.si_code, os.waitpid(-1, os.WNOHANG))
            print(fcntl.fcntl(fd, fcntl.F_GETLEASE), lease(answer), os.wait()[1])
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGUSR1), lease(answer)
    """)


@both_kinds
def test_long_appends_and_shared_positions_are_atomic(script_as_on_linux, kind):
    script_as_on_linux(
        """
        shared = os.open("shared", os.O_RDWR | os.O_CREAT)
        for letter in b"abc":
            if os.fork() == 0:
                own = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                [os.write(fd, bytes([letter]) * 300_000) for _ in range(20) for fd in (own, shared)]
                os._exit(0)
        [os.wait() for _ in range(3)]
        for file in [open("log", "rb"), open("shared", "rb")]:
            print(sorted(bytes(set(it)) for it in iter(lambda: file.read(300_000), b"")))
        """,
        kind=kind,
    )


@both_kinds
def test_fifos_sockets_holes_and_limits(script_as_on_linux, kind):
    script_as_on_linux(
        """
        import resource
        os.mkdir("old")
        os.mkfifo("old/fifo", 0o640)
        (server := socket.socket(socket.AF_UNIX)).bind("old/socket")
        server.listen(), os.rename("old", "new")
        if os.fork() == 0:
            write("new/fifo", "by fifo")
            (client := socket.socket(socket.AF_UNIX)).connect("new/socket")
            client.send(b"by socket"), os._exit(0)
        with open("new/fifo") as fifo:
            print(fifo.read(), os.fstat(fifo.fileno()).st_ino == os.stat("new/fifo").st_ino)
        print(server.accept()[0].recv(99), os.wait()[1], oct(os.stat("new/fifo").st_mode))
        fd = os.open("n" * 255, os.O_RDWR | os.O_CREAT)
        [os.pwrite(fd, b"x" * 4096, it << 20) for it in (1, 5000)], os.ftruncate(fd, 6000 << 20)
        print(
            [
                attempt(os.lseek, fd, it << 20, how)
                for it in (0, 1, 2, 5000, 5001, 6000)
                for how in (3, 4)
            ]
        )
        print(
            os.fstat(fd).st_blocks, [os.link("n" * 255, str(it)) for it in range(300)].count(None)
        )
        signal.signal(signal.SIGXFSZ, lambda *_: print("SIGXFSZ"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        fd = os.open("limited", os.O_RDWR | os.O_CREAT)
        print(
            [attempt(os.write, fd, bytes(4096)) for _ in range(3)], attempt(os.ftruncate, fd, 5001)
        )
        """,
        kind=kind,
    )


def test_a_listing_goes_on_while_entries_come_and_go(script_as_on_linux):
    script_as_on_linux("""
        [write(f"old-{it}", "") for it in range(3000)]
        seen = []
        for entry in os.scandir():
            if entry.name.startswith("old"):
                seen.append(entry.name), os.rename(entry.name, f"new-{len(seen)}")
        print(len(seen), len(set(seen)), len(os.listdir()))
    """)


def test_a_working_directory_follows_the_renames_of_another_process(script_as_on_linux):
    script_as_on_linux("""
        os.mkdir("a"), write("a/file", "text")
        if os.fork() == 0:
            [(os.rename("a", "b"), os.rename("b", "a")) for _ in range(1000)], os._exit(0)
        seen = {"text"}
        while attempt(os.chdir, "a"):
            pass
        while os.waitpid(-1, os.WNOHANG)[0] == 0:
            seen.add(read("file"))
        print(seen)
    """)


def test_sqlite_keeps_a_write_ahead_log_from_several_processes(script_as_on_linux):
    script_as_on_linux("""
        import sqlite3
        def connect():
            database = sqlite3.connect("bank", timeout=100, isolation_level=None)
            return database.executescript(
                "pragma mmap_size = 9999999; pragma wal_autocheckpoint = 20"
            )
        connect().executescript(
            "pragma journal_mode = wal; create table ledger(amount)"
        ).connection.close()
        for _ in range(3):
            if os.fork() == 0:
                ask = connect().execute
                [
                    ask("insert into ledger select ifnull(max(amount), 0) + 1 from ledger")
                    for _ in range(60)
                ]
                os._exit(0)
        print([os.wait()[1] for _ in range(3)])
        ask = connect().execute
        print(
            *ask("select sum(amount) from ledger"),
            *ask("pragma integrity_check"),
            *ask("pragma journal_mode"),
        )
    """)


def test_lmdb_works_from_several_processes(project, compile_c):
    shutil.copy(compile_c(harness.WORKLOADS / "lmdb_counter.c", "-l:liblmdb.a"), project / "count")
    project.succeed("init", "--encrypt", "data", "--", "./count", "data")
    assert [project.signed_output() for _ in range(2)] == ["150\n", "300\n"]


def test_on_sgx1_a_write_to_what_another_process_has_mapped_is_refused(project):
    project.sign(encrypted=["data"], sgx=1)
    script = """
        import mmap
        write("data/a", "old"), (fd := os.open("data/a", os.O_RDWR))
        mapping = mmap.mmap(fd, 0, prot=mmap.PROT_READ)
        if os.fork() == 0:
            print(attempt(os.pwrite, fd, b"new", 0)), os._exit(0)
        os.wait(), os.pwrite(fd, b"own", 0), print(mapping[:])
    """
    assert project.run(script).stdout == "EBUSY\nb'own'\n"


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


def test_a_file_stays_whole_while_another_process_renames_it(project):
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
