"""Where runs meet DynamoRIO's own fragments. `programs/insn_*.c` cover the instructions."""

import pytest

from harness import WORKLOADS

BOTH_WAYS = pytest.mark.parametrize("options", [[], ["--isolate"]], ids=["default", "isolated"])


@BOTH_WAYS
def test_unusual_instructions_in_hot_loops(options, compile_c, compare):
    compare([compile_c(WORKLOADS / "unusual_loops.c", "-lm")], options)


@BOTH_WAYS
def test_a_breakpoint_before_a_store_stops_at_the_store(options, compile_c, compare):
    program = compile_c(r"""
        #include <signal.h>
        #include <stdio.h>
        extern char after[];
        void show(int number, siginfo_t *info, void *context) {
            long pc = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
            printf("%d %d %ld\n", number, info->si_code, pc - (long)after);
        }
        int main(int count, char **words) {
            struct sigaction action = {.sa_sigaction = show, .sa_flags = SA_SIGINFO};
            sigaction(SIGTRAP, &action, 0);
            __asm__ volatile("int3; after: add %%al, (%0)" : : "r"(words[count - 1]) : "memory");
        }""")
    assert compare([program], options).stdout == "5 128 0\n"
