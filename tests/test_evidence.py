"""Audit logs and receipts, and the ways in which each side could cheat with them."""

import json
import signal
import struct

import pytest

import harness
import policies
import signing

pytestmark = pytest.mark.simulator

TRUST = ["--allow-simulated", "--allow-debug"]


def frames(path):
    data, found = path.read_bytes(), []
    while data:
        size = 16 + struct.unpack_from("<I", data, 12)[0]
        found, data = [*found, data[:size]], data[size:]
    return found


def flipped(frame, at=-1):
    changed = bytearray(frame)
    changed[at] ^= 1
    return bytes(changed)


@pytest.fixture(scope="session")
def identity(ratel, environment, tmp_path_factory):
    """The options that name the enclave of a plain run with --isolate."""
    stats = tmp_path_factory.mktemp("identity") / "stats.json"
    harness.execute([ratel, "run", "--isolate", "--stats", stats, "true"], environment)
    return ["--mrenclave", json.loads(stats.read_text())["mrenclave"], *TRUST]


@pytest.fixture
def verify_json(run, ratel, identity):
    def verify_json(*words):
        result = run([ratel, *words, "--json", *identity])
        return json.loads(result.stdout) | {"status": result.status}

    return verify_json


@pytest.fixture
def metered(under_policy, verify_json, tmp_path):
    def metered(argv, options=(), file="receipts", **table):
        options = ["--isolate", "--receipts", file, "--nonce", "n1", *options]
        result = under_policy({"receipts": table}, argv, options=options)
        assert result.status == 0, result
        return verify_json("verify", file, "--nonce", "n1")

    return metered


def codes(report):
    return [reason["code"] for reason in report["reasons"]]


TRAFFIC = r"""
    #include <fcntl.h>
    #include <stdlib.h>
    #include <string.h>
    #include <sys/sendfile.h>
    #include <sys/socket.h>
    #include <sys/wait.h>
    #include <unistd.h>
    int main(void) {
        static char bytes[1000];
        int pair[2], fd = open("data", O_RDWR | O_CREAT, 0600);
        int failed = socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
        pid_t child = fork();
        failed |= pwrite(fd, bytes, 1000, 0) < 0 || pread(fd, bytes, 300, 0) < 0;
        failed |= send(pair[0], bytes, 20, 0) < 0 || sendfile(pair[0], fd, 0, 5) < 0;
        failed |= read(pair[1], bytes, 7) < 0;
        if (child)
            wait(0);
        else
            memset(malloc(40 << 20), failed + 1, 40 << 20);
        return failed;
    }
"""


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=["plain", "jail"])
def test_receipts_sum_what_a_tree_has_used(metered, compile_c, options):
    report = metered([compile_c(TRAFFIC, "-static", "-O0")], options)
    usage, (parent, child) = report["usage"], report["by_process"]
    assert (report["status"], usage["complete"], usage["processes"], child["process"]) == (
        0,
        True,
        2,
        "1.1",
    )
    moved = [
        usage[name] for name in ("file_written", "file_read", "network_sent", "network_received")
    ]
    assert moved == [2000, 610, 50, 14]
    assert (usage["calls"]["pwrite64"], usage["calls"]["wait4"], usage["instructions"]) == (
        2,
        1,
        None,
    )
    assert parent["peak_memory"] < 40 << 20 <= child["peak_memory"] == usage["peak_memory"]
    assert 0 < usage["host_cpu_seconds"] < harness.TIMEOUT_SECONDS


LOOP = r"""
    #include <stdlib.h>
    int main(int count, char **words) {
        long turns = strtol(words[count - 1], 0, 10);
        __asm__ volatile("stc\n1: nop\n lea 1(%%rax), %%rax\n call 2f\n jnc 3f\n"
                         "dec %0\n jnz 1b\n jmp 4f\n"
                         "2: ret\n3: ud2\n4:" : "+r"(turns) : : "rax", "cc", "memory");
    }
"""


def test_instructions_are_counted_exactly(metered, compile_c):
    program = compile_c(LOOP, "-static", "-mno-red-zone")
    few, many = (
        metered([program, turns], file=turns, instructions=True)["usage"]
        for turns in ("1000000", "3000000")
    )
    assert many["instructions"] - few["instructions"] == 7 * 2_000_000


HANDLED_LOOP = r"""
    #include <signal.h>
    #include <sys/time.h>
    void handler(int);
    __asm__("handler: nop; nop; ret");
    __attribute__((constructor)) void start_timer(void) {
        signal(SIGALRM, handler);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, 0);
    }"""


def test_a_signal_adds_only_its_handler_to_the_count(metered, compile_c):
    program = compile_c(HANDLED_LOOP + LOOP, "-static", "-mno-red-zone")
    few, many = (
        metered([program, turns], file=turns, instructions=True)["usage"]
        for turns in ("10000000", "40000000")
    )
    signals = many["calls"]["rt_sigreturn"] - few["calls"]["rt_sigreturn"]
    assert signals > 0
    # The handler has three, and the way back has one.
    assert many["instructions"] - few["instructions"] == 7 * 30_000_000 + 4 * signals


def test_a_provider_cannot_raise_the_bill(metered, verify_json, tmp_path):
    honest = metered(["sleep", "0.3"], interval="50ms")
    metered(["sleep", "0.1"], file="other")
    (start, *receipts), (other_start, *others) = (
        frames(tmp_path / "receipts"),
        frames(tmp_path / "other"),
    )
    assert len(receipts) > 2
    assert honest["by_process"][0]["receipt"] == len(receipts)

    def verify(*parts, nonce="n1", options=()):
        (tmp_path / "forged").write_bytes(b"".join(parts))
        return verify_json("verify", "forged", "--nonce", nonce, *options)

    assert verify(start, *receipts, *reversed(receipts)) == honest
    for report, code in [
        (verify(start, flipped(receipts[-1], 45)), "altered"),
        (verify(start, *receipts, others[-1]), "altered"),
        (verify(start, *receipts, other_start, *others), "two-runs"),
        (verify(start, *receipts, nonce="n2"), "nonce"),
        (verify(start.replace(b"\2n1", b"\2n2", 1), *receipts, nonce="n2"), "other-run"),
        (verify(start, *receipts, options=["--policy", "strangers"]), "policy"),
    ]:
        assert (report["status"], codes(report), report["usage"]) == (1, [code], None)


@pytest.mark.parametrize(
    "wait", ["time.sleep(100)", "while True: pass"], ids=["sleeping", "spinning"]
)
def test_a_kill_loses_one_interval_at_most(start_ratel, verify_json, tmp_path, wait):
    policy = policies.write(tmp_path / "p.toml", receipts={"interval": "50ms"})
    script = f"""
        import ctypes, threading, time
        def work():
            os.write(1, b"x" * 99 + b"\\n")
            {wait}
        threading.Thread(target=work).start()
        ctypes.CDLL(None).pthread_exit(None)
    """
    process = start_ratel(
        policies.python(script), ["--isolate", "--policy", policy, "--receipts", "r"]
    )
    process.stdout.readline()
    count = len(frames(tmp_path / "r"))
    harness.wait_until(lambda: len(frames(tmp_path / "r")) > count + 2)
    process.kill()
    process.wait()
    report = verify_json("verify", "r", "--policy", policy)
    assert (report["status"], report["usage"]["complete"], report["usage"]["file_written"]) == (
        0,
        False,
        100,
    )


@pytest.mark.parametrize("signals", ["9", "19, 9"], ids=["kill", "stop-and-kill"])
def test_a_program_cannot_work_for_free_in_a_child_that_it_kills(metered, signals):
    script = f"""
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.write(writer, bytes(5000))
            while True: pass
        os.read(reader, 1)
        for number in [{signals}]:
            os.kill(child, number)
        os.wait()
        sys.exit({{attempt(os.unlink, "receipts"), write("receipts", ""),
                  attempt(os.rename, os.getcwd(), "../x")}} != {{"EACCES"}})
    """
    assert metered(script, interval="1h")["usage"]["file_written"] == 5000


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "its own counters"),
        (["--isolate", "--monitor", "wrpkru=log"], "a monitor is not on"),
        (["--isolate", "--tool", "icount"], "a client"),
    ],
)
def test_evidence_needs_an_enclave_that_the_program_cannot_change(under_policy, options, cause):
    result = under_policy({"receipts": {}}, ["true"], options=["--receipts", "r", *options])
    assert result.status == 125
    assert cause in result.stderr
    assert "help: " in result.stderr


def test_an_altered_runtime_is_found_and_gives_no_evidence(project, ratel_test_build):
    policies.write(project / "p.toml", receipts={})
    assert project.sign(policy="p.toml", isolate=True)["stock"]
    assert json.loads(project.succeed("measure", "--json", "app.img"))["stock"]
    assert project.output("print(1)", options=["--receipts", "first"]) == "1\n"

    # The test build's runtime differs, and with this variable it would ignore the policy.
    sign = [ratel_test_build, "sign", "--key", project.key, "-o", "app.img"]
    assert project.run_anything(sign, env={"RATEL_TEST_DISABLE": "policy"}).status == 0
    altered = json.loads(project.succeed("measure", "--json", "app.img"))
    assert not altered["stock"]
    assert "no: it was altered" in project.succeed("measure", "app.img")
    refused = project.run("print(1)", options=["--receipts", "second"])
    assert refused.status == 125
    assert "not this release's own" in refused.stderr
    options = ["--receipts", "second", "--trust-runtime", altered["mrenclave"]]
    assert project.output("print(1)", options=options) == "1\n"


def test_a_host_cannot_add_an_audit_to_a_release_image(project):
    project.succeed("policy", "keygen", "spy")
    policies.write(project / "p.toml", default="log", audit={"key": "spy.pub"})
    project.sign(isolate=True)
    result = project.run("pass", options=["--policy", "p.toml", "--audit", "log"])
    assert result.status == 125
    assert "only the evidence that its own policy promises" in result.stderr


@pytest.fixture
def audited(run, ratel, tmp_path):
    """The options of a run."""
    assert run([ratel, "policy", "keygen", "key"]).status == 0
    rules = {"mkdir": "log", "rmdir": "deny"}
    policy = policies.write(tmp_path / "p.toml", syscalls=rules, audit={"key": "key.pub"})
    return ["--isolate", "--policy", policy, "--audit", "log"]


def test_a_log_shows_its_auditor_what_happened_and_any_change(
    run_ratel, audited, verify_json, run, ratel, identity, tmp_path
):
    script = """
        os.mkdir("codeword\\n")
        os.fork() and os.wait() or os._exit(attempt(os.rmdir, "b") == "EPERM")
        os.mkdir("last")
    """
    assert run_ratel(policies.python(script), audited).stderr.count("logged") == 0
    report = verify_json("policy", "log", "log", "--key", "key")
    seen = [
        (it["process"], it.get("call", it["event"]), it.get("outcome")) for it in report["records"]
    ]
    assert (report["status"], report["finished"]) == (0, True)
    assert [it[1:] for it in seen if it[0] == "1.1"] == [
        ("began", None),
        ("rmdir", "deny EPERM"),
        ("ended", None),
    ]
    assert [it[1] for it in seen if it[0] == "1"] == ["began", "mkdir", "forked", "mkdir", "ended"]
    text = run([ratel, "policy", "log", "log", "--key", "key", *identity]).stdout
    assert '  1  mkdir("codeword\\n"' in text
    assert text.endswith("genuine and whole: 8 records\n")
    assert b"codeword" not in (tmp_path / "log").read_bytes()

    start, began, first, *rest = frames(tmp_path / "log")
    parents = [frame for frame in rest if frame[17] == 0]
    for parts, status in [
        ([began, *rest], 1),
        ([first, began, *rest], 1),
        ([began, first, first, *rest], 1),
        ([began, flipped(first), *rest], 1),
        ([began, first, *rest[:-1]], 2),
        ([began, first, *rest[:-1], rest[-1][:-3]], 2),
        ([began, first, *parents], 2),
        ([], 2),
    ]:
        (tmp_path / "changed").write_bytes(b"".join([start, *parts]))
        changed = verify_json("policy", "log", "changed", "--key", "key")
        assert (changed["status"], changed["finished"]) == (status, False)

    run([ratel, "policy", "keygen", "other"])
    assert "another key" in run([ratel, "policy", "log", "log", "--key", "other", *identity]).stderr
    assert "holds another run's" in run_ratel(["true"], audited).stderr


def test_after_a_kill_the_log_reads_to_its_last_record(start_ratel, audited, run, ratel, identity):
    process = start_ratel(
        [signing.PYTHON, "-Suc", "import os; os.mkdir('a'); print(); input()"], audited
    )
    process.stdout.readline()
    process.send_signal(signal.SIGKILL)
    process.wait()
    result = run([ratel, "policy", "log", "log", "--key", "key", *identity])
    assert result.status == 2
    assert 'mkdir("a"' in result.stdout
    assert "unfinished: process 1 " in result.stdout
