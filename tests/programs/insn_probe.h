// Runs a few instructions, and prints the signal that they raise and the state that it shows.
#pragma once

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include "report.h"

#define RCX_MARK 0x1122334455667788

// RAX and RDI are inputs. The result is RAX afterwards, or the pc as an offset into `code`.
#define PROBE(code, rax, rdi)                                                                      \
    do {                                                                                           \
        if (sigsetjmp(probe_exit, 1) == 0) {                                                       \
            unsigned long a = (unsigned long)(rax), c = RCX_MARK, d = (unsigned long)(rdi);        \
            __asm__ volatile("lea 9f(%%rip), %%rdx\n mov %%rdx, %3\n"                              \
                             "lea -128(%%rsp), %%rsp\n"                                            \
                             "9: " code "\n"                                                       \
                             "lea 128(%%rsp), %%rsp"                                               \
                             : "+a"(a), "+c"(c), "+D"(d), "=m"(probe_start)                        \
                             :                                                                     \
                             : "rdx", "rsi", "r11", "cc", "memory");                               \
            printf("%s: rax %#lx, rcx %s\n", code, a, c == RCX_MARK ? "kept" : "changed");         \
        } else {                                                                                   \
            printf("%s: SIG%s at +%ld, rcx %s\n", code, sigabbrev_np(probe_signal),                \
                   (long)(probe_registers[REG_RIP] - probe_start),                                 \
                   probe_registers[REG_RCX] == RCX_MARK ? "kept" : "changed");                     \
        }                                                                                          \
        fflush(stdout);                                                                            \
    } while (0)

static sigjmp_buf probe_exit;
static long probe_start;
static int probe_signal;
static gregset_t probe_registers;

static void probe_handler(int signal, siginfo_t *info, void *context)
{
    (void)info;
    probe_signal = signal;
    memcpy(probe_registers, ((ucontext_t *)context)->uc_mcontext.gregs, sizeof probe_registers);
    siglongjmp(probe_exit, 1);
}

__attribute__((constructor)) static void probe_install(void)
{
    struct sigaction action = {.sa_sigaction = probe_handler, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, NULL);
    sigaction(SIGSEGV, &action, NULL);
    sigaction(SIGTRAP, &action, NULL);
}
