"""Where Ratel's own lines go in a signed image, and what they blame."""

import signal

import pytest

NOISY_CHILD = """
    def noisy_child(stderr):
        if os.fork() == 0:
            os.dup2(stderr, 2), os.write(2, b"before "), read("/etc/hostname")
            os.write(2, b"after"), os._exit(0)
        os.wait()
"""


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=["whole", "jail"])
def test_a_message_goes_to_the_runs_stderr_and_into_nothing_protected(project, options):
    project.sign(encrypted=["data"], explain_denials=True)
    script = f"""{NOISY_CHILD}
    reader, writer = os.pipe()
    noisy_child(writer), noisy_child(os.open("data/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    print(os.read(reader, 99).decode(), read("data/log"))
    """
    result = project.run(script, options=options)
    assert result.stdout == "before after before after\n"
    assert result.stderr.count("the manifest denies reading /etc/hostname") == 2


def test_a_daemon_lets_go_of_stderr_and_its_log_stays_whole(project, start_ratel):
    project.sign(encrypted=["data"], explain_denials=True)
    script = f"""{NOISY_CHILD}
    log = os.open("data/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    if os.fork() == 0:
        os.dup2(log, 2), input(), noisy_child(log), print(read("data/log"))
    """
    process = start_ratel([project / "app.img", *project.script(script)], text=True)
    assert (process.wait(), "hostname" in process.stderr.read()) == (0, False)
    process.stdin.write("\n")
    process.stdin.close()
    assert process.stdout.read() == "before after\n"


@pytest.mark.simulator
def test_a_release_image_on_the_simulator_says_so_unless_the_command_line_asks(project):
    project.sign(program="/bin/true")
    by_variable = project.run_anything([project.ratel, "run", "app.img"])
    assert (by_variable.status, "simulator, which protects nothing" in by_variable.stderr) == (
        0,
        True,
    )
    assert project.command("run", "--backend", "sim", "app.img").stderr == ""


REFUSED = """
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static void stop(int number) { _exit(number != 0); }

int main(int count, char **words) {
    signal(SIGTERM, stop);
    syscall(SYS_ptrace, 0, 0, 0, 0);
    for (int left = atoi(words[1]); left > 0; left--)
        syscall(SYS_getppid);
    if (count > 2 && fork() == 0)
        return kill(getppid(), atoi(words[2]));
    while (count > 2)
        pause();
    return 1;
}
"""


def test_a_refused_call_is_blamed_only_if_it_is_a_likely_cause(compile_c, run_ratel):
    for arguments, status, is_blamed in [
        ([0], 1, True),
        ([0, signal.SIGABRT.value], -signal.SIGABRT, True),
        ([1000], 1, False),
        ([0, signal.SIGTERM.value], 1, False),
        ([0, signal.SIGINT.value], -signal.SIGINT, False),
    ]:
        result = run_ratel([compile_c(REFUSED), *arguments])
        assert result.status == status
        assert ("failed after Ratel refused ptrace" in result.stderr) == is_blamed, arguments
