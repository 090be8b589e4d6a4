"""Each way in which Python starts a program: vfork, fork, posix_spawn and system."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE


def output(argv, **how):
    return subprocess.run(argv, stdout=PIPE, text=True, check=True, **how).stdout.strip()


sys.stdout.reconfigure(line_buffering=True)

text = "more than a pipe holds\n" * 50_000
print("filter", output(["tr", "a-z", "A-Z"], input=text) == text.upper().strip())
print("setting", output('echo "$WORD $(pwd)"; umask', shell=True, cwd="/", env={"WORD": "w"}))
print("preexec", output(["sh", "-c", "umask"], preexec_fn=lambda: os.umask(0o27)))

numbers = subprocess.Popen(["seq", "1000"], stdout=PIPE)
print("pipeline", output(["tail", "-n", "1"], stdin=numbers.stdout), numbers.wait())

for program in ["./missing", "/etc/passwd", "/"]:
    try:
        subprocess.run([program])
    except OSError as error:
        print("error", error)

reader, writer = os.pipe()
subprocess.run(["sh", "-c", f"echo passed >&{writer}"], pass_fds=[writer])
os.close(writer)
print("descriptor", os.read(reader, 100), os.read(reader, 100))

with subprocess.Popen(["sleep", "1000"], start_new_session=True) as sleeper:
    print("session", os.getsid(sleeper.pid) == sleeper.pid)
    try:
        sleeper.wait(0.1)
    except subprocess.TimeoutExpired:
        os.killpg(sleeper.pid, signal.SIGTERM)
print("terminated", sleeper.returncode)

with ThreadPoolExecutor(3) as threads:
    print("threads", *threads.map(lambda n: output(["expr", str(n), "*", "7"]), range(1, 7)))

to_stdout = [(os.POSIX_SPAWN_DUP2, 1, 9)]
pid = os.posix_spawnp("sh", ["sh", "-c", "echo spawned >&9; exit 4"], {}, file_actions=to_stdout)
print("posix_spawn", os.waitpid(pid, 0)[1])
print("system", os.system("kill -HUP $$"))
print(
    "python",
    output([sys.executable, "-S", "-c", "import os; print(os.getppid())"]) == str(os.getpid()),
)
print("done")
