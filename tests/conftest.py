"""Fixtures for the tests that drive the built command. `scripts/test` builds it and runs them.

compare(argv, options=(), files={}, status=0, **how)
    Runs argv natively and under `ratel run OPTIONS`, each in the same fresh directory, which starts
    with `files` (name: text or bytes). The native run must end with `status`. Stdout, stderr,
    status and the files left behind must be equal, and no illegal instruction may have reached the
    CPU. A native run that ends with 77 skips the test. A test that uses it runs once for each SGX
    version. Returns Ratel's result.
run_ratel(argv, options=(), test_build=False, **how)
    `ratel run --stats ... OPTIONS argv`, in the test's `tmp_path`.
start_ratel(argv, options=(), test_build=False, **how)
    The same in the background, as a `Popen` with pipes. It is killed when the test ends.
attack(source, *options, host=None, off=None, sim=None, flags=())
    Runs C text under the test build, whose host does `host`, without the defence `off`.
run(argv, **how)
    Any command, in the test's `tmp_path`.
compile_c(source, *flags, compiler="gcc")
    Compiles a file (a Path) or C text (a str), once for each session, and returns the executable.
under_policy(tables, argv, layer="all", options=(), **how)
    `run_ratel` with a policy of these tables, enforced by one of `policies.LAYERS`. A text in
    place of argv is a script of Python's.
profile(argv, options=(), file="profile.db", report_options=(), **how)
    `ratel profile`, which must succeed. Returns the JSON of `ratel report`, and the database.
browse(page)
    Opens HTML in Chromium. Returns the text that a script has put in the place of the document.
project
    A `signing.Project`: a folder in which to make a manifest, sign it, and run the image.
signed_command(work, folder)
    A `SignedCommand`: the steps from `ratel init` to a run in the encrypted directory `work`.
client(code, *flags), kit
    Builds a DynamoRIO client from a name in `clients/` or from C text, and the kit that it uses.
sgx
    The options for one SGX version. A test that uses it runs once for each.
require(options)
    Skips the test if the options have `--confine`, and this machine cannot do that.
ratel, ratel_test_build
    The paths of the normal build, and of the one with the Cargo feature `test-hooks`. The variables
    RATEL and RATEL_TEST_BUILD override them.
environment
    The small environment in which all of these run. It selects the backend, and passes on
    RATEL_SIM, so `RATEL_SIM=garbage,aex=1 scripts/test` runs every test in those modes.

`how` is `stdin` (text, bytes, or a descriptor), `env` (variables to add; None removes one), and any
other argument of `subprocess.run`. A result has `status` (negative for a signal), `stdout`,
`stderr` (both text), and after a run under Ratel `stats`, which is None if none were written.

`--with-options=--jail` adds that to every run of those fixtures, and of the table of programs.
`--backend sgx` uses hardware, and leaves out the tests that are marked `simulator`.

Only `--full` runs a test that is marked `full`, the cases that a `by_default` mark leaves out, and
the SGX1 case of a test that is not marked `both_versions`. Each defence and each feature keeps a
test that runs by default. `--cpu-times=30` shows what is worth moving. `packages/` lists the Debian
packages that tests need: `*default.txt` for every run, and `*full.txt` for `--full`.
"""

import contextlib
import fcntl
import functools
import hashlib
import html
import json
import os
import re
import resource
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

import harness
import policies
import signing
import third_party_suites
from signed_command import SignedCommand

pytest.register_assert_rewrite("job_runner")

SGX_VERSIONS = {"sgx2": ["--sgx", "2"], "sgx1": ["--sgx", "1"]}
C_FLAGS = ["-O1", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-pthread"]
ATTACK_HEADERS = """
    #include <cpuid.h>
    #include <fcntl.h>
    #include <linux/futex.h>
    #include <sys/mman.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    #include "fault.h"
    #include "signals.h"
    #include "threads.h"
"""


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")
    parser.addoption("--backend", choices=["sgx", "sim"], default="sim", help="of every run")
    parser.addoption(
        "--with-options", default="", metavar="OPTIONS", help="add these to every `ratel run`"
    )
    parser.addoption(
        "--cpu-times", type=int, default=0, metavar="N", help="list the N tests that use most CPU"
    )
    parser.addoption(
        "--no-missing-features",
        action="store_true",
        help="fail, not skip, a program of the compatibility table that this machine cannot run",
    )


def runs_by_default(item):
    if chosen := item.get_closest_marker("by_default"):
        return item.callspec.id in chosen.args
    is_sgx1 = hasattr(item, "callspec") and item.callspec.params.get("sgx") == SGX_VERSIONS["sgx1"]
    return not is_sgx1 or item.get_closest_marker("both_versions") is not None


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Sees all cases of one test together, so it can tell that `by_default` names real ones."""
    made = yield
    cases = [it for it in made if isinstance(it, pytest.Function)] if isinstance(made, list) else []
    if cases and (chosen := cases[0].get_closest_marker("by_default")):
        ids = [case.callspec.id for case in cases]
        assert set(chosen.args) <= set(ids), f"{cases[0].originalname} has only the cases {ids}"
    for case in cases:
        if not runs_by_default(case):
            case.add_marker(pytest.mark.full)
    return made


def pytest_collection_modifyitems(config, items):
    wanted = {"full": config.getoption("--full"), "simulator": config.getoption("backend") == "sim"}

    def is_wanted(item):
        return all(wanted.get(marker.name, True) for marker in item.iter_markers())

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Unlike `--durations`, CPU time does not depend on what else the machine is doing."""
    before = sum(os.times()[:4])
    try:
        return (yield)
    finally:
        item.user_properties.append(("CPU seconds", sum(os.times()[:4]) - before))


def pytest_terminal_summary(terminalreporter, config):
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    for line in third_party_suites.summary(reports):
        terminalreporter.write_line(line)
    times = [(dict(it.user_properties).get("CPU seconds", 0), it.nodeid) for it in reports]
    for seconds, name in sorted(times, reverse=True)[: config.getoption("--cpu-times")]:
        terminalreporter.write_line(f"{seconds:6.1f} s of CPU  {name}")


def pytest_configure():
    # Programs that crash on purpose would leave core files among those that are compared.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    # `nohup` and `&` leave these ignored, which the programs would inherit. A handler they do not.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def built(variable, name):
    path = Path(os.environ.get(variable, harness.TARGET / "release" / name)).absolute()
    if not path.is_file():
        pytest.fail(f"{path} is missing: run scripts/test, or set {variable}", pytrace=False)
    return path


@pytest.fixture(scope="session")
def ratel():
    return built("RATEL", "ratel")


@pytest.fixture(scope="session")
def ratel_test_build():
    return built("RATEL_TEST_BUILD", "ratel-test-build")


@pytest.fixture(params=SGX_VERSIONS.values(), ids=list(SGX_VERSIONS))
def sgx(request):
    return request.param


@pytest.fixture(scope="session")
def environment(pytestconfig, tmp_path_factory):
    return {
        "PATH": "/usr/bin:/bin",
        "HOME": str(tmp_path_factory.mktemp("home")),
        "LC_ALL": "C",
        "RATEL_BACKEND": pytestconfig.getoption("backend"),
        "RATEL_DEBUG_WARNING": "off",
        "RATEL_SIM": os.environ.get("RATEL_SIM"),
        # Making a debug key takes seconds, so all sessions share one.
        "XDG_STATE_HOME": str(harness.TARGET / "test-state"),
    }


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Locks a directory that all workers of the session share, to make something there once."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared"

    @contextlib.contextmanager
    def shared_directory(name):
        (root / name).mkdir(parents=True, exist_ok=True)
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield root / name

    return shared_directory


@pytest.fixture(scope="session")
def compile_c(shared_directory):
    def compile_c(source, *flags, compiler="gcc"):
        name = hashlib.sha256(repr((source, flags, compiler)).encode()).hexdigest()[:16]
        with shared_directory(name) as directory:
            path = directory / "program.c" if isinstance(source, str) else source
            program = directory / path.stem
            if not program.exists():
                if isinstance(source, str):
                    path.write_text(source)
                compiler = "g++" if path.suffix == ".cc" else compiler
                command = [compiler, *C_FLAGS, "-I", harness.PROGRAMS, path, "-o", program, *flags]
                result = harness.execute(command, os.environ)
                assert result.status == 0, result.stderr
        return program

    return compile_c


@pytest.fixture
def run(environment, tmp_path):
    def run(argv, env=None, cwd=tmp_path, **how):
        return harness.execute(argv, environment | (env or {}), cwd=cwd, **how)

    return run


@pytest.fixture(scope="session")
def added_options(pytestconfig):
    return pytestconfig.getoption("--with-options").split()


@pytest.fixture
def run_ratel(request, run, tmp_path_factory, added_options):
    def run_ratel(argv, options=(), test_build=False, **how):
        command = request.getfixturevalue("ratel_test_build" if test_build else "ratel")
        stats = tmp_path_factory.mktemp("stats") / "stats.json"
        result = run([command, "run", "--stats", stats, *added_options, *options, *argv], **how)
        if stats.exists() and stats.stat().st_size:
            result.stats = json.loads(stats.read_text())
        return result

    return run_ratel


@pytest.fixture
def attack(compile_c, run_ratel):
    def attack(source, *options, host=None, off=None, sim=None, flags=()):
        program = compile_c(ATTACK_HEADERS + source if isinstance(source, str) else source, *flags)
        env = {"RATEL_TEST_HOST": host, "RATEL_TEST_DISABLE": off, "RATEL_SIM": sim}
        return run_ratel([program], options, test_build=True, env=env)

    return attack


@pytest.fixture
def start_ratel(request, environment, tmp_path, added_options):
    started = []

    def start_ratel(argv, options=(), test_build=False, env=None, **how):
        ratel = request.getfixturevalue("ratel_test_build" if test_build else "ratel")
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        variables = (environment | (env or {})).items()
        env = {name: value for name, value in variables if value is not None}
        options = harness.naming_backend(options, env)
        command = [str(word) for word in [ratel, "run", *added_options, *options, *argv]]
        started.append(subprocess.Popen(command, env=env, cwd=tmp_path, **(pipes | how)))
        return started[-1]

    yield start_ratel
    for process in started:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def can_confine(ratel, environment):
    result = harness.execute([ratel, "run", "--confine", "/bin/true"], environment)
    assert result.status == 0 or "ratel: cannot confine" in result.stderr, result
    return result.status == 0


@pytest.fixture
def require(request):
    def require(options):
        if "--confine" in options and not request.getfixturevalue("can_confine"):
            pytest.skip("this machine cannot confine an enclave; see scripts/emulate")

    return require


@pytest.fixture(scope="session")
def tool():
    """Finds a program on the caller's PATH, which is longer than that of the tests' runs."""
    return lambda name: shutil.which(name) or pytest.fail(f"{name} is missing: run scripts/test")


@pytest.fixture(scope="session")
def runtime_symbols(ratel_test_build, tmp_path_factory):
    """The addresses in the test build's runtime, by name."""
    runtime = tmp_path_factory.mktemp("runtime") / "runtime"
    runtime.write_bytes(harness.embedded_files(ratel_test_build)["runtime"])
    listing = harness.execute(["nm", "--defined-only", runtime], os.environ).stdout
    return {line.split()[2]: int(line.split()[0], 16) for line in listing.splitlines()}


@pytest.fixture
def compare(run, run_ratel, sgx, tmp_path):
    def compare(argv, options=(), files=None, status=0, **how):
        directory = tmp_path / "work"

        harness.populate(directory, files or {})
        native = run(argv, cwd=directory, **how)
        if native.status == harness.SKIP_STATUS:
            pytest.skip(native.stderr.strip())
        assert native.status == status, f"the native run is broken: {native}"
        native_files = harness.snapshot(directory)
        shutil.rmtree(directory)

        harness.populate(directory, files or {})
        inside = run_ratel(argv, [*sgx, *options], cwd=directory, **how)
        assert inside.stderr == native.stderr
        assert inside.stdout == native.stdout
        assert inside.status == native.status
        assert harness.snapshot(directory) == native_files
        assert inside.stats is not None, "the run left no statistics"
        assert inside.stats["stray_illegal_instructions"] == 0
        shutil.rmtree(directory)
        return inside

    return compare


@pytest.fixture(scope="session")
def system_files(ratel, environment, tmp_path_factory):
    """What Python, with the modules that tests use, and a few tools need."""
    directory = tmp_path_factory.mktemp("system")
    code = f'import {signing.MODULES}; socket.getaddrinfo("localhost", 1)'
    script = f"""{signing.PYTHON} -ISc '{code}'
        for tool in {signing.TOOLS}; do env $tool --version; done >/dev/null 2>&1"""
    result = harness.execute([ratel, "init", "/bin/sh", "-c", script], environment, cwd=directory)
    assert result.status == 0, result
    trusted = re.search(
        r"^trusted = \[(.*?)\]", (directory / "ratel.toml").read_text(), re.M | re.S
    )
    return re.findall(r'"(.*?)"', trusted[1])


@pytest.fixture(scope="session")
def signing_key(shared_directory):
    with shared_directory("key") as directory:
        key = directory / "key.pem"
        return key if key.exists() else signing.new_key(key)


@pytest.fixture
def project(ratel, environment, tmp_path, system_files, signing_key):
    return signing.Project(tmp_path / "app", ratel, environment, system_files, signing_key)


@pytest.fixture(scope="session")
def signed_command(ratel, signing_key, compile_c, environment):
    copy_tree = compile_c(harness.WORKLOADS / "copy_tree.c", "-static")
    return functools.partial(SignedCommand, ratel, signing_key, copy_tree, environment)


@pytest.fixture(scope="session")
def in_namespaces():
    """The start of a command that is root, with mounts, a network and a host name of its own."""
    command = ["unshare", "--map-root-user", "--mount", "--net", "--uts"]
    if harness.execute([*command, "true"], os.environ).status != 0:
        pytest.skip("this machine allows no user namespaces")
    return command


@pytest.fixture
def under_policy(run_ratel, tmp_path_factory):
    def under_policy(tables, argv, layer="all", options=(), env=None, **how):
        file = policies.write(tmp_path_factory.mktemp("policy") / "policy.toml", **tables)
        argv = policies.python(argv) if isinstance(argv, str) else argv
        env = policies.LAYERS[layer] | (env or {})
        return run_ratel(argv, ["--policy", file, *options], layer != "all", env=env, **how)

    return under_policy


@pytest.fixture
def profile(run, ratel, tmp_path):
    def profile(argv, options=(), file="profile.db", report_options=(), **how):
        result = run([ratel, "profile", "-o", file, *options, *argv], **how)
        assert result.status == 0, result
        report = run([ratel, "report", "--json", *report_options, file])
        assert report.status == 0, report
        return json.loads(report.stdout), sqlite3.connect(tmp_path / file)

    return profile


@pytest.fixture
def browse(run, tool, tmp_path):
    def browse(page):
        (tmp_path / "page.html").write_text(page)
        options = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--dump-dom",
        ]
        shown = run([tool("chromium"), *options, (tmp_path / "page.html").as_uri()]).stdout
        return html.unescape(re.search(r"(?s)<html[^>]*>(.*)</html>", shown)[1])

    return browse


@pytest.fixture(scope="session")
def slow_patterns(compile_c):
    return compile_c(harness.WORKLOADS / "slow_patterns.c", "-g", "-fno-optimize-sibling-calls")


@pytest.fixture(scope="session")
def kit(ratel, tmp_path_factory):
    directory = tmp_path_factory.mktemp("kit")
    assert harness.execute([ratel, "client-kit", directory], os.environ).status == 0
    return directory


@pytest.fixture(scope="session")
def client(kit):
    """Builds a file of `clients/` by its name, or C text, with the kit's flags and any others."""
    built = {}

    def client(code, *flags, link=("-shared", "-nostdlib")):
        key = (code, flags, link)
        if key not in built:
            text = code if "\n" in code else (harness.CLIENTS / f"{code}.c").read_text()
            built[key] = kit / f"built{len(built)}.so"
            command = ["gcc", "@compile_flags.txt", *link, "-xc", "-", *flags, "-o", built[key]]
            result = harness.execute(command, os.environ, stdin=text, cwd=kit)
            assert result.status == 0, result.stderr
        return built[key]

    return client
