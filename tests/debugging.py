"""Runs `workloads/debuggee.c` under gdb: natively, in a plain run or from a signed image."""

import contextlib
import re
import shutil
import signal
import subprocess

import harness

PLUGIN = """
__thread int plugins_own = 11;
int in_plugin(int x) {
    plugins_own += x;
    return plugins_own;
}
"""
GDB = ["gdb", "-nx", "-batch", "-iex", "set debug-file-directory /nowhere"]
# What gdb says only of a native process, or only of a remote one.
NOISE = re.compile(
    r"Reading .* from remote target|warning: File transfers|Using host libthread_db"
    r"|\[(Thread|New (Thread|LWP|process)|Switching to|Current thread)"
    r"|\[(Detaching|Attaching|New inferior)"
    r"|Reading symbols|\S+ in (\?\?|_start) \(\)( from \S+)?$"
    r"|warning: (cannot close|Can't open file)|Use the \"interrupt|and then try again"
    r"|Program stopped|Remote debugging|Run till exit|$"
)


def build(project, compile_c, *flags, **compiler):
    """Makes the program, and its manifest."""
    source = harness.WORKLOADS / "debuggee.c"
    shutil.copy(compile_c(source, "-g", "-O0", *flags, **compiler), project / "debuggee")
    shutil.copy(
        compile_c(PLUGIN, "-g", "-O0", "-shared", "-fPIC", **compiler), project / "plugin.so"
    )


def make_image(project, *options, debug=True):
    passed = [word for name in ("MODE", "ALIASED", "CRASH") for word in ("--pass-env", name)]
    words = ["init", "--encrypt", "data", *passed, *options, "./debuggee"]
    shutil.rmtree(project / "data", ignore_errors=True)
    project.succeed(*words, env={"MODE": "loading"})
    project.succeed("sign", "--key", project.key, "-o", "app.img", *["--debug"] * debug)


def commands(script):
    lines = [line.strip() for line in script.splitlines() if line.strip()]
    return [word for line in lines for word in ("-ex", line)]


def transcript(text):
    """What gdb has printed, without addresses and ids."""
    lines = "\n".join(line for line in text.splitlines() if not NOISE.match(line))
    for pattern, plain in [
        (
            r"Thread 0x\w+ \(LWP \d+\)|Thread \d+\.\d+(?! \"\w+\" (hit|rec))|process \d+|LWP \d+",
            "ID",
        ),
        (r'Thread [\d.]+ "\w+" hit ', ""),
        (r"0x[0-9a-f]{6,}", "ADDRESS"),
        (r"(target:)?/[^ ]*/", ""),
        (r" +", " "),
    ]:
        lines = re.sub(pattern, plain, lines)
    return lines


@contextlib.contextmanager
def started(project, argv, env, **how):
    variables = {name: it for name, it in (project.environment | env).items() if it is not None}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    words = [str(word) for word in argv]
    with subprocess.Popen(
        words, env=variables, cwd=project.directory, text=True, **(pipes | how)
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def waiting(project, words, env, address="0"):
    """A run that waits for gdb, and where it does."""
    with started(project, [project.ratel, "run", "--gdb", address, *words], env) as run:
        line = run.stderr.readline()
        assert "waiting for gdb: target remote " in line, line + run.stderr.read()
        yield run, line.split()[-1]


def drive(project, words, env, wants_ctrl_c=None):
    with started(project, [*GDB, *words], env, stderr=subprocess.STDOUT) as gdb:
        if wants_ctrl_c:
            wants_ctrl_c()
            gdb.send_signal(signal.SIGINT)
        return gdb.communicate(timeout=harness.TIMEOUT_SECONDS)[0]


def natively(project, script, env):
    """Gives what gdb prints, and what the program does."""
    (project / "data").mkdir(exist_ok=True)
    said = drive(project, [*commands("starti >output 2>&1\n" + script), "./debuggee"], env)
    shutil.rmtree(project / "data")
    return transcript(said), (project / "output").read_text()


def remotely(project, words, script, env, ctrl_c_after=None):
    """The same, with the run's status."""
    with waiting(project, words, env) as (run, address):

        def await_line():
            assert run.stdout.readline() == ctrl_c_after

        script = f"target remote {address}\n{script}"
        said = drive(project, commands(script), {}, ctrl_c_after and await_line)
        output, errors = run.communicate(timeout=harness.TIMEOUT_SECONDS)
        assert errors == "", errors
        return transcript(said), output, run.returncode
