"""`ratel run --gdb`, with Debian's gdb. The same commands on the native program are the oracle."""

import difflib
import re
import shutil
import signal
import socket
import stat
from pathlib import Path

import pytest

import container_images
import debugging
import harness

KINDS = ["plain", "signed"]

# Each has the program's mode, gdb's commands, and a line that must be among what gdb prints.
SESSIONS = {
    "breakpoints": (
        "basic",
        """
        break add if b == 2
        tbreak printf
        continue
        backtrace
        info locals
        next
        print sum
        set var sum = 40
        set var *(int *)&constant = 6
        finish
        step
        next
        until
        hbreak *add
        continue
        stepi 3
        x/2i $pc
        print *(int *)0
        delete 1 3
        continue
        up
        continue
        """,
        "Value returned is $2 = 40",
    ),
    "calls": (
        "basic",
        """
        break add
        continue
        print scale(1.5, 4)
        print add(20, 22)
        backtrace 2
        continue
        delete
        print (int)strlen("four")
        print add(20, 22)
        return 100
        continue
        """,
        "$3 = 42",
    ),
    "registers": (
        "vectors",
        """
        continue
        print $ymm5.v8_int32
        print $st0
        print/x $ftag
        print $mxcsr
        print $cs
        print $fs_base == *(long *)$fs_base
        set var $ymm5.v8_int32[1] = 50
        set var $ymm5.v8_int32[7] = 60
        continue
        """,
        "$1 = {1, 2, 3, 4, 5, 6, 7, 8}",
    ),
    "watchpoints": (
        "watched",
        """
        break watched
        continue
        watch counter
        continue
        rwatch counter
        continue
        delete 3
        watch -l own
        continue
        watch block[8191]
        continue
        continue
        continue
        """,
        "New value = 5",
    ),
    "far-accesses": (
        "far_accesses",
        """
        break far_accesses
        continue
        watch words[128]
        ignore 2 9
        rwatch block[200]
        break here
        continue
        python print([it.hit_count for it in gdb.breakpoints()])
        kill
        """,
        ", 0, 1]",
    ),
    "no-rights": (
        "crashing",
        "continue\nprint guarded\nprint *guarded = 71\nprint guarded\nkill",
        '"Guarded"',
    ),
    "siginfo-of-a-step": (
        "basic",
        "break add\ncontinue\nstepi\nprint $_siginfo.si_signo\nprint $_siginfo.si_code\nkill",
        "$1 = 5",
    ),
    "local-watchpoint": (
        "basic",
        """
        break basic
        continue
        next
        watch total
        continue
        continue
        continue
        continue
        continue
        continue
        """,
        "Watchpoint 2 deleted because the program has left the block in",
    ),
    "threads": (
        "threads",
        """
        break here
        continue
        thread apply all -q print own
        thread apply 3 -q frame apply all -s -q print id
        continue
        """,
        "$1 = 103",
    ),
    "breakpoint-in-threads": (
        "threads",
        "break here\nbreak count\nignore 2 1000\ncontinue\ninfo breakpoints 2\ncontinue",
        "\tbreakpoint already hit 150 times",
    ),
    "watchpoint-in-threads": (
        "threads",
        """
        break here
        break threads
        continue
        awatch counter
        ignore 3 1000
        continue
        info breakpoints 3
        delete
        continue
        """,
        "\tbreakpoint already hit 150 times",
    ),
    "signals": (
        "signals",
        """
        continue
        print $_siginfo.si_code
        continue
        signal 0
        queue-signal SIGUSR2
        stepi
        backtrace 2
        continue
        continue
        """,
        "#1 <signal handler called>",
    ),
    "crash": (
        "crashing",
        """
        continue
        backtrace
        print $_siginfo._sifields._sigfault.si_addr
        print $_inferior_thread_count
        kill
        """,
        "$2 = 4",
    ),
    "generated-code": (
        "generating",
        """
        break here
        continue
        hbreak *((char *)generated + 5) if $eax == 2 || $eax == 140
        continue
        stepi
        print $eax
        continue
        stepi 2
        print $eax
        continue
        """,
        "$2 = 141",
    ),
    "library": (
        "loading",
        """
        set breakpoint pending on
        break in_plugin
        continue
        next
        print plugins_own
        backtrace
        continue
        """,
        "$1 = 15",
    ),
    "fork-parent": ("forking", "break add\nbreak here\ncontinue\nbacktrace 2\ncontinue", "forking"),
    "fork-child": (
        "forking",
        "set follow-fork-mode child\nbreak add\ncontinue\nbacktrace\nprint own\ndelete\ncontinue",
        "in_child",
    ),
    "fork-both": (
        "forking",
        """
        set detach-on-fork off
        set schedule-multiple on
        break main
        continue
        tbreak add
        continue
        print $_inferior
        backtrace
        thread apply 1.1 -q print own
        kill inferiors 1 2
        """,
        "$1 = 2",
    ),
    "catch-fork": ("forking", "catch fork\ncontinue\nfinish\nfinish\ncontinue", "in_child"),
    "execve": ("executing", "break add\ncontinue\nbacktrace\ndelete\ncontinue", "basic ()"),
    "vfork-parent": ("spawning", "break add\nbreak here\ncontinue\nup\ncontinue", "spawning ()"),
    "vfork-child": (
        "spawning",
        "set follow-fork-mode child\nbreak add\ncontinue\nup\ndelete\ncontinue",
        "basic ()",
    ),
    "vfork-child-crashes": (
        "crashing_after_vfork",
        "set follow-fork-mode child\ncontinue\nbacktrace 2\ncontinue",
        "crashing_after_vfork ()",
    ),
    "detach": (
        "threads",
        "break count\nwatch counter\ntbreak threads\ncontinue\ndetach",
        "detached",
    ),
}


@pytest.fixture
def debuggee(project, compile_c):
    debugging.build(project, compile_c)
    return project


def words_for(project, kind):
    if kind == "signed":
        debugging.make_image(project)
        return ["app.img"]
    (project / "data").mkdir(exist_ok=True)
    return [*kind.split()[1:], "./debuggee"]


def compare(project, kind, session, **variables):
    mode, script, expected = SESSIONS[session]
    env = {"MODE": mode} | variables
    said, _ = debugging.natively(project, script, env)
    assert expected in said, "the test itself is broken"
    remote = debugging.remotely(project, words_for(project, kind), script, env)
    assert remote[0] == said, "\n".join(difflib.ndiff(said.split("\n"), remote[0].split("\n")))
    # gdb does not wait for the native processes that it has let go of.
    harness.wait_until(lambda: len((project / "output").read_text()) >= len(remote[1]), 5)
    assert remote[1] == (project / "output").read_text()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("session", SESSIONS)
def test_a_session_goes_as_it_does_natively(debuggee, session, kind):
    compare(debuggee, kind, session)


@pytest.mark.by_default("breakpoints---isolate", "watchpoints---sgx 1", "vfork-child---jail")
@pytest.mark.parametrize(
    "options",
    [
        "--sgx 1",
        "--isolate",
        "--jail",
        "--confine",
        "--aex-notify",
        "-debug",
        "-max_trace_bbs 8",
        "-thread_private -cache_bb_max 8K",
        "-opt_memory",
        "--shared-memory private",
    ],
)
@pytest.mark.parametrize("session", SESSIONS)
def test_with_other_options(debuggee, session, options, require):
    require([options])
    compare(debuggee, f"plain {options}", session)


@pytest.mark.parametrize("kind", KINDS)
def test_a_breakpoint_in_code_that_is_written_through_another_mapping(debuggee, kind):
    compare(debuggee, kind, "generated-code", ALIASED="1")


@pytest.mark.parametrize("flags", ["-static", "-no-pie"])
def test_programs_that_are_linked_otherwise(project, compile_c, flags):
    debugging.build(project, compile_c)
    source = harness.WORKLOADS / "debuggee.c"
    shutil.copy(compile_c(source, "-g", "-O0", flags), project / "debuggee")
    compare(project, "plain", "threads")


def test_variables_of_threads_under_musl(project, compile_c):
    library = compile_c(debugging.PLUGIN, "-g", "-O0", "-shared", "-fPIC", compiler="musl-gcc")
    source = "__thread int own = 7; int in_plugin(int); int main(void) { own += in_plugin(4); }"
    program = compile_c(source, "-g", "-O0", str(library), compiler="musl-gcc")
    script = "break main\ncontinue\nbreak exit\ncontinue\nprint own\nprint plugins_own\nkill"
    assert "$1 = 22\n$2 = 15" in debugging.remotely(project, [program], script, {})[0]


def test_the_registers_of_avx512(debuggee):
    """Natively, gdb 13 reads them from the wrong place on AMD's processors."""
    if " avx512f " not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX-512")
    script = "continue\nprint $zmm20.v16_int32\nprint $zmm5.v16_int32\nprint $k3\nkill"
    said, *_ = debugging.remotely(debuggee, ["./debuggee"], script, {"MODE": "vectors"})
    lanes = "{" + ", ".join(map(str, range(1, 17))) + "}"
    assert f"$1 = {lanes}\n$2 = {lanes}\n$3 = 65535" in said


@pytest.mark.parametrize("kind", KINDS)
def test_ctrl_c_stops_threads_that_compute_and_wait(debuggee, kind):
    script = """
        continue
        thread apply all -q print own
        thread 1
        print add(1, 2)
        print (long)write((long)heap, "x", 1)
        continue
    """
    words, env = words_for(debuggee, kind), {"MODE": "blocked"}
    said, *rest = debugging.remotely(debuggee, words, script, env, ctrl_c_after="waiting\n")
    assert "received signal SIGINT" in said
    assert "$1 = 103\n$2 = 102\n$3 = 101\n$4 = 7" in said
    assert rest == ["read 1\ncounted 300\n", 0]


@pytest.mark.parametrize("kind", KINDS)
def test_each_child_that_crashes_is_seen(debuggee, kind):
    again = "continue\nprint $_inferior\ncontinue\ninferior 1\n"
    script = f"set detach-on-fork off\nset schedule-multiple on\n{2 * again}continue"
    words, env = words_for(debuggee, kind), {"MODE": "crashing_children"}
    said, *rest = debugging.remotely(debuggee, words, script, env)
    assert re.search(r"(?s)SIGSEGV.* crash .*\$1 = 2.*SIGABRT.*\$2 = 3.*exited normally", said)
    assert rest == ["status 0xb, code 2\nstatus 0x6, code 2\n", 0]


@pytest.mark.parametrize("kind", KINDS)
def test_an_execve_is_reported_while_other_threads_hit_a_breakpoint(debuggee, kind):
    words, env = words_for(debuggee, kind), {"MODE": "executing_among_others"}
    for _ in range(10):
        said, _, status = debugging.remotely(debuggee, words, "break count if !id\ncontinue", env)
        assert ("is executing new program" in said, status) == (True, 0), said


@pytest.mark.parametrize("kind", KINDS)
def test_an_execve_in_a_thread(debuggee, kind):
    """Natively, gdb 13 now and then loses the process here."""
    words, env = words_for(debuggee, kind), {"MODE": "executing_from_a_thread"}
    said, *_ = debugging.remotely(debuggee, words, "break add\ncontinue\nup\nkill", env)
    assert re.search(r"(?s)executing new program.* add \(a=0, b=0\).*#1 .* basic \(\)", said)


def test_ctrl_c_stops_a_process_that_a_signal_has_stopped(debuggee):
    with debugging.waiting(debuggee, ["./debuggee"], {"MODE": "blocked"}) as (run, address):

        def stop():
            assert run.stdout.readline() == "waiting\n"
            run.send_signal(signal.SIGSTOP)
            harness.wait_until(lambda: ") T " in Path(f"/proc/{run.pid}/stat").read_text())

        words = debugging.commands(f"target remote {address}\ncontinue\nprint own")
        assert "$1 = 7" in debugging.drive(debuggee, words, {}, stop)


def test_only_the_programs_memory_is_seen_and_its_code_is_unchanged(debuggee):
    script = "break add\nignore 1 9\nhbreak printf\ncontinue\ninfo proc mappings\ncontinue"
    with debugging.waiting(debuggee, ["./debuggee"], {"MODE": "basic"}) as (run, address):
        words = debugging.commands(f"target remote {address}\n{script}")
        mapped = re.findall(r"[r-][w-][x-][ps] +(\S+)\n", debugging.drive(debuggee, words, {}))
        assert run.stdout.read() == debuggee.run_anything(["./debuggee"], {"MODE": "basic"}).stdout
    libraries = {"libc.so.6", "ld-linux-x86-64.so.2", "debuggee"}
    assert {Path(it).name for it in mapped if not it.startswith("[")} == libraries


def test_symbols_come_from_a_containers_root(project, compile_c):
    debugging.build(project, compile_c)
    libc, loader = "lib/x86_64-linux-gnu/libc.so.6", "lib64/ld-linux-x86-64.so.2"
    files = {name: Path("/", name).read_bytes() for name in (libc, loader)} | {
        "only/inside": (project / "debuggee").read_bytes(),
        "only/plugin.so": (project / "plugin.so").read_bytes(),
        "only/data": None,
    }
    layout = container_images.Layout(project / "image")
    config = {"Entrypoint": ["/only/inside"], "WorkingDir": "/only", "Env": ["MODE=loading"]}
    layout.tag(latest=layout.image(files, **config))
    _, script, _ = SESSIONS["library"]
    project.succeed("init", "--container", "image", "--encrypt", "/only/data")
    project.succeed("sign", "--debug", "--key", project.key, "-o", "app.img")
    for words in (["--container", "image"], ["app.img"]):
        said, *rest = debugging.remotely(project, words, script, {})
        assert "$1 = 15\n#0 in_plugin (x=4) at program.c:5\n#1 ADDRESS in loading ()" in said
        assert rest == ["15\n", 0]


def test_a_release_image_refuses_and_its_enclave_does_too(debuggee, ratel_test_build):
    debugging.make_image(debuggee, debug=False)
    result = debuggee.command("run", "--gdb", "0", "app.img")
    assert (result.status, "a release image refuses --gdb" in result.stderr) == (125, True)
    debuggee.ratel, env = ratel_test_build, {"MODE": "basic", "RATEL_TEST_HOST": "insists"}
    result = debuggee.command("run", "--gdb", "0", "app.img", env=env)
    assert (result.status, result.stderr) == (0, "")
    assert result.stdout.startswith("total 10")
    # With the one measured bit that allows it, the same host gets in.
    debugging.make_image(debuggee)
    assert "$1 = 5" in debugging.remotely(debuggee, ["app.img"], "print constant", env)[0]


def test_a_bare_port_is_on_loopback_and_a_socket_is_private(debuggee):
    env = {"MODE": "basic"}
    with debugging.waiting(debuggee, ["./debuggee"], env) as (_, address):
        assert address.startswith("127.0.0.1:")
        result = debuggee.command("run", "--gdb", address, "./debuggee")
        assert (result.status, "Address already in use" in result.stderr) == (125, True)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(debuggee / "s"))
    with debugging.waiting(debuggee, ["./debuggee"], env, "./s") as (run, address):
        assert stat.S_IMODE((debuggee / "s").stat().st_mode) == 0o600
        assert debuggee.command("run", "--gdb", "./s", "./debuggee").status == 125
        debugging.drive(debuggee, debugging.commands("target remote ./s\ncontinue"), {})
        assert (run.wait(), (debuggee / "s").exists()) == (0, False)
    result = debuggee.command("run", "--gdb", "debuggee", "./debuggee")
    assert (result.status, (debuggee / "debuggee").is_file()) == (125, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_waits_for_gdb_can_be_ended(debuggee, number):
    with debugging.waiting(debuggee, ["./debuggee"], {"MODE": "basic"}, "./s") as (run, _):
        run.send_signal(number)
        assert (run.communicate(timeout=harness.TIMEOUT_SECONDS), run.returncode) == (
            ("", ""),
            -number,
        )
    harness.wait_until(lambda: not (debuggee / "s").exists())


@pytest.mark.parametrize("kind", KINDS)
def test_the_program_goes_on_if_gdb_is_killed(debuggee, kind):
    script = "break count\nwatch counter\ncontinue\npython import os; os.kill(os.getpid(), 9)"
    _, *rest = debugging.remotely(debuggee, words_for(debuggee, kind), script, {"MODE": "threads"})
    assert rest == ["counted 300\n", 0]


def test_gdb_hears_of_a_kill_and_kills_when_it_quits(debuggee):
    kill = "python import os; os.kill(gdb.selected_inferior().pid, 9)"
    env, script = {"MODE": "threads"}, "break here\ncontinue\n"
    said, _, status = debugging.remotely(debuggee, ["./debuggee"], f"{script}{kill}\ncontinue", env)
    assert ("terminated with signal SIGKILL" in said, status) == (True, -9), said
    assert debugging.remotely(debuggee, ["./debuggee"], script, env)[1:] == ("", -9)


def test_malformed_packets_get_an_error_and_change_nothing(debuggee):
    packets = ["m", "mzz,1", "m0,8", "G00", "Z2,0,ffffffffff", "Hgp1.1", "vCont;x", "vFile:close:9"]
    packets += [
        "qXfer:auxv:read::z",
        "qGetTLSAddr:,",
        "vKill;",
        "X0,1:a",
        "vRun;",
        "vFile:open:61,1,0",
    ]
    with debugging.waiting(debuggee, ["./debuggee"], {"MODE": "basic"}) as (run, address):
        host, port = address.split(":")
        with socket.create_connection((host, int(port))) as gdb:
            for packet in packets:
                gdb.sendall(f"${packet}#{sum(packet.encode()) % 256:02x}".encode())
                reply = b""
                while not re.search(rb"#..", reply):
                    reply += gdb.recv(100)
                assert re.match(rb"\+\$(E|F-1)", reply), packet
        assert (run.stdout.read()[:8], run.wait()) == ("total 10", 0)
