"""Rules on calls, files and addresses: every route to an effect, against each side by itself."""

import ctypes
import json
import os
import socket
import threading

import pytest

import policies
from policies import STOPPED, results

SIDES = ["all", "enclave", "host"]
LANDLOCK = ctypes.CDLL(None).syscall(444, None, 0, 1)

ROUTES_TO_A_SECRET = """
    here, top = os.getcwd(), os.open(".", os.O_RDONLY)
    def via(path, **how):
        return os.read(os.open(path, os.O_RDONLY, **how), 9).decode()
    def after(prepare, path, undo=None):
        prepare()
        try:
            return via(path)
        finally:
            undo and undo()
    def in_child():
        if not os.fork():
            os._exit(attempt(via, "vault/key") == "secret")
        return "secret" if os.wait()[1] else "EACCES"
    routes = dict(
        absolute=lambda: via(here + "/vault/key"),
        relative=lambda: via("vault/key"),
        at=lambda: via("vault/key", dir_fd=top),
        dots=lambda: via("open/../vault/./key"),
        slashes=lambda: via(here + "//vault///key"),
        old_link=lambda: via(here + "/open/link"),
        new_link=lambda: after(lambda: os.symlink("../vault", "open/new"), "open/new/key"),
        hard_link=lambda: after(lambda: os.link("vault/key", "open/copy"), "open/copy"),
        followed_link=lambda: after(
            lambda: os.link("open/link", "copy", src_dir_fd=top, follow_symlinks=True), "copy"),
        rename=lambda: after(
            lambda: os.rename("vault/key", "moved"), "moved",
            lambda: os.rename("moved", "vault/key")),
        rename_above=lambda: after(
            lambda: os.rename("deep", "high"), "high/vault/key", lambda: os.rename("high", "deep")),
        own_cwd=lambda: via("/proc/self/cwd/vault/key"),
        own_root=lambda: via(f"/proc/{os.getpid()}/root{here}/vault/key"),
        own_descriptor=lambda: via(f"/proc/thread-self/fd/{top}/vault/key"),
        handle=lambda: via(f"/dev/fd/{os.open('vault/key', os.O_PATH)}"),
        chdir=lambda: after(lambda: os.chdir("vault"), "key", lambda: os.chdir(here)),
        child=in_child,
    )
    for name, route in routes.items():
        print(name, attempt(route))
    print("allowed", via("open/note"))
"""


@pytest.fixture
def vault(tmp_path):
    for name in ("vault/key", "deep/vault/key", "open/note"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("public" if "open" in name else "secret")
    (tmp_path / "open/link").symlink_to("../vault/key")
    return tmp_path


@pytest.mark.parametrize("layer", [*SIDES, "none"])
def test_no_route_leads_to_a_denied_file(under_policy, vault, layer):
    files = {"deny": [f"{vault}/vault/**", f"{vault}/deep/v*/**"]}
    seen = results(under_policy({"files": files}, ROUTES_TO_A_SECRET, layer).stdout)
    assert seen.pop("allowed") == "public"
    assert seen == dict.fromkeys(seen, "secret" if layer == "none" else "EACCES")
    assert len(seen) == 17


ROUTES_TO_A_CHANGE = """
    import socket
    readable = os.open("vault/key", os.O_RDONLY)
    os.symlink("../vault/new", "open/dangling")
    routes = dict(
        write=lambda: os.open("vault/key", os.O_WRONLY),
        truncating_read=lambda: os.open("vault/key", os.O_RDONLY | os.O_TRUNC),
        create=lambda: os.open("vault/made", os.O_RDONLY | os.O_CREAT),
        dangling=lambda: os.open("open/dangling", os.O_WRONLY | os.O_CREAT),
        reopen=lambda: os.open(f"/proc/self/fd/{readable}", os.O_RDWR),
        truncate=lambda: os.truncate("open/link", 0),
        fchmod=lambda: os.fchmod(readable, 0o666),
        utime=lambda: os.utime("open/link"),
        mkdir=lambda: os.mkdir("vault/sub/"),
        fifo=lambda: os.mkfifo("vault/fifo"),
        symlink=lambda: os.symlink("/", "vault/root"),
        socket=lambda: socket.socket(socket.AF_UNIX).bind("vault/socket"),
        link_out=lambda: os.link("vault/key", "open/copy"),
        rename_over=lambda: os.rename("open/note", "vault/key"),
        unlink=lambda: os.unlink("open/../vault/key"),
    )
    for name, route in routes.items():
        print(name, attempt(route) == "EACCES")
    print("allowed", write("open/mine", "x"))
"""


@pytest.mark.parametrize("layer", [*SIDES, "none"])
def test_no_route_changes_a_file_outside_the_list(under_policy, vault, layer):
    seen = results(
        under_policy({"files": {"write": ["open/**"]}}, ROUTES_TO_A_CHANGE, layer).stdout
    )
    assert seen.pop("allowed") == "1"
    assert seen == dict.fromkeys(seen, str(layer != "none"))
    assert (vault / "vault/key").exists() == (layer != "none")


RACE = r"""
    #include <fcntl.h>
    #include <pthread.h>
    #include <stdio.h>
    #include <string.h>
    #include <unistd.h>
    static char path[16] = "open/note";
    static void *flip(void *unused) {
        for (;;) {
            for (int turn = 0; turn < 200; turn++) {
                strcpy(path, turn % 2 ? "open/note" : "vault/key");
                __asm__("" ::: "memory");
            }
            renameat2(AT_FDCWD, "open/link", AT_FDCWD, "open/other", RENAME_EXCHANGE);
        }
        return unused;
    }
    int main(void) {
        pthread_t thread;
        int counts[2] = {0};
        if (symlink("note", "open/other") || pthread_create(&thread, 0, flip, 0))
            return 1;
        for (int turn = 0; turn < 4000 || !counts[0]; turn++) {
            char first = 0;
            int fd = open(turn % 2 ? path : "open/other", O_RDONLY);
            if (read(fd, &first, 1) == 1)
                counts[first == 's']++;
            close(fd);
        }
        printf("%s\n", counts[1] ? "leaked" : "kept");
    }
"""


@pytest.mark.parametrize("layer", [*SIDES, "none"])
def test_a_thread_that_changes_a_path_or_a_link_gains_nothing(
    under_policy, compile_c, vault, layer
):
    result = under_policy({"files": {"deny": [f"{vault}/vault/**"]}}, [compile_c(RACE)], layer)
    assert result.stdout == ("leaked\n" if layer == "none" else "kept\n"), result


@pytest.mark.parametrize("layer", [*SIDES, "none"])
def test_no_route_leads_to_a_forbidden_address(under_policy, tmp_path, layer):
    name = f"ratel-test-{os.getpid()}-{layer}"
    with (
        socket.create_server(("127.0.0.1", 0)) as allowed,
        socket.create_server(("127.0.0.1", 0)) as forbidden,
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as named,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as abstract,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as friendly,
    ):
        udp.bind(("127.0.0.1", 0))
        named.bind(str(tmp_path / "named"))
        friendly.bind(str(tmp_path / "friendly"))
        abstract.bind(f"\0{name}")
        good, bad, datagram = (each.getsockname() for each in (allowed, forbidden, udp))
        script = f"""
            from socket import *
            os.symlink("named", "friend")
            udp, unix = lambda: socket(AF_INET, SOCK_DGRAM), lambda: socket(AF_UNIX, SOCK_DGRAM)
            routes = dict(
                connect=lambda: socket().connect({bad}),
                unspecified=lambda: socket().connect(("0.0.0.0", {bad[1]})),
                fast_open=lambda: socket().sendto(b"x", MSG_FASTOPEN, {bad}),
                sendto=lambda: udp().sendto(b"x", {datagram}),
                sendmsg=lambda: udp().sendmsg([b"x"], [], 0, {datagram}),
                path=lambda: unix().connect("named"),
                link=lambda: unix().sendto(b"x", "friend"),
                link_in_message=lambda: unix().sendmsg([b"x"], [], 0, "./friend"),
                abstract=lambda: unix().connect("\\0{name}"),
                bind=lambda: socket().bind(("127.0.0.1", 0)),
                netlink=lambda: socket(AF_NETLINK, SOCK_RAW),
            )
            if {layer != "none"}:
                routes["listen"] = lambda: socket().listen()
            for name, route in routes.items():
                print(name, attempt(route) == "EACCES")
            print("allowed", socket().connect({good}), unix().sendmsg([b"hi"], [], 0, "friendly"))
        """
        network = {"connect": [f"127.0.0.0/8:{good[1]}", f"unix:{tmp_path}/friend*"], "bind": []}
        seen = results(under_policy({"network": network}, script, layer).stdout)
        assert (seen.pop("allowed"), friendly.recv(9)) == ("None 2", b"hi")
    assert seen == dict.fromkeys(seen, str(layer != "none"))


@pytest.mark.parametrize("layer", [*SIDES, "none"])
def test_a_forbidden_address_stays_so_when_mapped_to_ipv6(under_policy, layer):
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        pytest.skip("this kernel has no IPv6")
    with socket.create_server(("127.0.0.1", 0)) as forbidden:
        address = ("::ffff:127.0.0.1", forbidden.getsockname()[1])
        script = f"from socket import *; print(attempt(socket(AF_INET6).connect, {address}))"
        result = under_policy({"network": {"connect": ["127.0.0.0/8:1"]}}, script, layer)
    assert result.stdout == ("None\n" if layer == "none" else "EACCES\n")


@pytest.mark.parametrize("layer", [*SIDES, "kernel", "none"])
def test_a_rule_holds_for_every_spelling_and_in_children(under_policy, layer):
    script = """
        import subprocess
        print(attempt(os.mkdir, "a"), attempt(os.mkdir, "b", dir_fd=os.open(".", 0)))
        print(subprocess.run(["mkdir", "c"], stderr=subprocess.DEVNULL).returncode)
    """
    errno = {"kernel": "EPERM", "none": "None"}.get(layer, "EROFS")
    result = under_policy({"syscalls": {"mkdir": "deny EROFS"}}, script, layer)
    assert result.stdout == f"{errno} {errno}\n{int(layer != 'none')}\n"


@pytest.mark.skipif(LANDLOCK < 6, reason="this kernel's Landlock is too old")
def test_the_kernel_alone_keeps_to_the_superset(under_policy, vault):
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = f"""
            import socket
            print(read("vault/key"), write("vault/key", ""), write("open/in/a", "x"),
                  read("open/note"),
                  attempt(socket.socket().connect, {server.getsockname()}),
                  attempt(os.kill, {os.getpid()}, 0))
        """
        (vault / "open/in").mkdir()
        files = {"read": ["/usr/**", "/etc/**"], "write": ["open/in/**"]}
        tables = {"files": files, "network": {"connect": ["*:1"]}, "process": {"alone": True}}
        assert (
            under_policy(tables, script, "kernel").stdout == "EACCES EACCES 1 public EACCES EPERM\n"
        )


@pytest.mark.parametrize("layer", SIDES)
def test_kill_stops_the_process_and_says_why(under_policy, tmp_path, layer):
    result = under_policy({"syscalls": {"mkdir": "kill"}}, ["mkdir", "new"], layer)
    assert (result.status, (tmp_path / "new").exists()) == (STOPPED, False)
    assert "the policy has stopped the" in result.stderr
    assert "at mkdir" in result.stderr


def test_kill_in_a_child_spares_its_parent(under_policy):
    script = """
        import subprocess
        print(subprocess.run(["mkdir", "a"]).returncode)
        print(subprocess.run(["true"], cwd="/").returncode)
    """
    result = under_policy({"syscalls": {"mkdir": "kill", "chdir": "kill"}}, script)
    assert (result.status, result.stdout) == (0, f"{STOPPED}\n{STOPPED}\n")


def test_calls_that_stay_in_the_enclave_are_judged_too(under_policy):
    script = """
        import threading
        print(attempt(os.fork), attempt(os.getrandom, 1), attempt(os.execv, "/bin/true", ["true"]))
        threading.Thread(target=print, args=["thread"]).start()
    """
    rules = {"fork": "deny EAGAIN", "getrandom": "deny ENOSYS", "execve": "deny"}
    assert under_policy({"syscalls": rules}, script).stdout == "EAGAIN ENOSYS EPERM\nthread\n"


def test_only_listed_programs_run(under_policy, tmp_path):
    (tmp_path / "script").write_text("#!/bin/true\n")
    (tmp_path / "script").chmod(0o755)
    (tmp_path / "link").symlink_to("/bin/false")
    line = "for it in /bin/true ./link ./script; do $it 2>/dev/null; echo $?; done"
    result = under_policy({"files": {"execute": ["/bin/sh", "/bin/true"]}}, ["sh", "-c", line])
    assert result.stdout.split() == ["0", "126", "126"]


@pytest.mark.parametrize("layer", SIDES)
def test_log_goes_on_and_a_denial_is_named_only_after_a_failure(under_policy, vault, layer):
    tables = {"syscalls": {"mkdir": "log"}, "files": {"deny": ["vault/**"]}}
    passed = under_policy(tables, 'os.mkdir("a\\nb"); read("vault/key")', layer)
    assert (passed.status, passed.stderr.count("\n")) == (0, 1)
    assert passed.stderr.startswith("ratel: policy: logged mkdir")
    failed = under_policy(tables, ["cat", "vault/key"], layer)
    assert f'the policy denied openat of "{vault}/vault/key" to read' in failed.stderr


@pytest.fixture
def handler(tmp_path):
    """It answers with the last name in the path that it is asked about, or else allows."""
    heard, server = [], socket.create_server(str(tmp_path / "handler"), family=socket.AF_UNIX)

    def serve():
        while True:
            with server.accept()[0] as connection:
                if not (line := connection.makefile().readline()):
                    return
                heard.append(json.loads(line))
                if heard[-1]["action"] == "trap":
                    connection.sendall(
                        heard[-1].get("path", "allow").split("/")[-1].encode() + b"\r\n"
                    )

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()

    def finish():
        with server, socket.socket(socket.AF_UNIX) as last:
            last.connect(str(tmp_path / "handler"))
        thread.join()
        return heard

    return finish


@pytest.mark.parametrize("layer", SIDES)
@pytest.mark.parametrize("options", [[], ["--jail"]], ids=["plain", "jail"])
def test_a_handler_is_told_or_asked_once(under_policy, handler, tmp_path, layer, options):
    script = """
        os.sync()
        print(*(write(name, "x") for name in ["allow", "deny", "Deny ENOSPC", "mumble"]))
        import socket
        print(attempt(os.unlink, "handler"),
              attempt(socket.socket(socket.AF_UNIX).connect, "handler"))
        write("kill", "x")
    """
    tables = {"syscalls": {"sync": "notify"}, "files": {"write": ["handler"], "action": "trap"}}
    result = under_policy(tables, script, layer, ["--handler", "handler", *options])
    assert (result.status, result.stdout) == (STOPPED, "1 EPERM ENOSPC EPERM\nEACCES EACCES\n")
    assert '"mumble\\r\\n" is not allow, deny' in result.stderr
    notice, first, *others = handler()
    assert (notice["action"], notice["call"], len(others)) == ("notify", "sync", 4)
    assert (first["path"], first["access"], first["version"]) == (f"{tmp_path}/allow", ["write"], 1)


def test_a_second_policy_only_narrows(under_policy, vault):
    wide = policies.write(vault / "wide.toml", syscalls={"mkdir": "allow", "rmdir": "deny"})
    script = 'print(attempt(os.mkdir, "a"), attempt(os.rmdir, "open"))'
    result = under_policy({"syscalls": {"mkdir": "deny"}}, script, options=["--policy", wide])
    assert result.stdout == "EPERM EPERM\n"


def test_a_manifests_policy_is_measured_and_one_at_run_time_is_not(project):
    project.write({"data/a": "1", "data/b": "2", "data/c": "3"})
    keys = {"plain": ["data"], "encrypted": ["safe"], "debug": True, "explain_denials": False}
    without = project.sign(**keys)
    policies.write(project / "own.toml", files={"deny": ["data/a", "safe/no/**", "/tmp/no"]})
    signed = project.sign(policy="own.toml", **keys)
    checked = json.loads(project.succeed("policy", "check", "--json", "own.toml"))
    assert signed["mrenclave"] != without["mrenclave"]
    assert signed["policy"] == checked["digest"]

    files = {"read": ["/usr/**", "/etc/**", "data/a", "data/c", "safe/**"], "write": ["safe/**"]}
    policies.write(project / "hosts.toml", files=files)
    script = """
        print(*(read(f"data/{name}") for name in "abc"), write("data/c", ""))
        print(write("safe/yes", "x"), attempt(os.mkdir, "safe/no"),
              write("/tmp/yes", "x"), write("/tmp/no", ""))
    """
    assert project.output(script) == "EACCES 2 3 0\n1 EACCES 1 EACCES\n"
    project.write({"data/c": "3"})
    narrowed = project.output(script, options=["--policy", "hosts.toml", "--stats", "stats.json"])
    assert narrowed == "EACCES EACCES 3 EACCES\n1 EACCES 1 EACCES\n"
    assert json.loads((project / "stats.json").read_text())["mrenclave"] == signed["mrenclave"]


def test_a_hosts_policy_learns_nothing_new_of_a_release_image(project):
    project.sign(encrypted=["safe"])
    policies.write(project / "spy.toml", default="log")
    script = 'write("safe/a", "attack at dawn"); write("/tmp/codeword", ""); os.getrandom(1)'
    result = project.run(script, options=["--policy", "spy.toml"])
    assert result.status == 0
    assert "logged write" in result.stderr
    assert not any(
        word in result.stderr for word in ["dawn", "codeword", "getrandom", "mmap", "0x"]
    )


@pytest.mark.parametrize("name", ["files", "paths"])
@pytest.mark.by_default("sgx2-paths")
def test_a_policy_that_allows_a_run_changes_nothing(compare, tmp_path, name):
    line = {
        "files": "mkdir -p a/b/ && echo x > a/b/f && ln -s b a/l && cp -a a c && mv c/ d"
        " && ln d/l/f g && chmod 600 g && touch -d @5 g && stat -c '%a %Y %h' g"
        " && tar cf - d | tar tf - | sort",
        "paths": "mkdir d; ln -s d l; ln -s no x; ln -s y y; touch f;"
        " for p in l l/ l/. f/ x x/ y '' / d/.. no/a; do"
        ' stat -c %F "$p"; stat -Lc %F "$p"; cat "$p"; readlink "$p"; rmdir "$p"; mkdir "$p"; done;'
        " echo a > x; echo b | cat /dev/stdin; readlink /proc/self/exe",
    }[name]
    policy = policies.write(tmp_path / "p.toml", files={"deny": ["/nowhere/**"], "read": ["/**"]})
    compare(["sh", "-c", line], ["--policy", policy])
