// Runs a statement and prints the signal that it raised, if any.
#pragma once

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include "report.h"

static sigjmp_buf fault_return;
static siginfo_t fault_info;
static greg_t fault_registers[NGREG];

static inline void on_fault(int signal, siginfo_t *info, void *context)
{
    fault_info = *info;
    memcpy(fault_registers, ((ucontext_t *)context)->uc_mcontext.gregs, sizeof fault_registers);
    siglongjmp(fault_return, signal);
}

static inline void catch_faults(void)
{
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++)
        sigaction(signals[i], &action, NULL);
}

// The fault's address is shown as an offset from `base`.
#define TRY(statement, base) \
    do { \
        if (sigsetjmp(fault_return, 1) == 0) { \
            statement; \
            printf("%s: no fault\n", #statement); \
        } else { \
            printf("%s: SIG%s, code %d, at %+ld\n", #statement, sigabbrev_np(fault_info.si_signo), \
                   fault_info.si_code, (long)fault_info.si_addr - (long)(base)); \
        } \
    } while (0)

#define PEEK(address) (void)*(volatile char *)(address)
#define POKE(address) (*(volatile char *)(address) = 1)
