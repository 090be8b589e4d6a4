// Loops around instructions that a run copies with care, or leaves to DynamoRIO. Those become hot
// while signals arrive.
#include <fenv.h>
#include <math.h>
#include <signal.h>
#include <sys/time.h>

#include "report.h"

// Gives RAX after so many rounds of the code.
#define LOOP(code)                                                                                 \
    ({                                                                                             \
        long sum = 0, rounds = 300000;                                                             \
        __asm__ volatile("sub $128, %%rsp; 9:" code "; dec %1; jnz 9b; add $128, %%rsp"            \
                         : "+a"(sum), "+S"(rounds)                                                 \
                         :                                                                         \
                         : "rcx", "rdx", "memory");                                                \
        sum;                                                                                       \
    })

static void ignore(int number)
{
    (void)number;
}

int main(void)
{
    signal(SIGALRM, ignore);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL);
    SHOW(LOOP("mov $1, %%ecx; shl $32, %%rcx; jecxz 1f; dec %%rax; 1: add $2, %%rax"));
    SHOW(LOOP("movabs $0x100000003, %%rcx; 1: inc %%rax; addr32 loop 1b"));
    SHOW(LOOP("stc; pushf; clc; popf; adc $0, %%rax"));
    SHOW(LOOP("enter $16, $0; add %%rsi, %%rax; leave"));
    SHOW(LOOP("mov %%ds, %%ecx; test $1, %%sil; jz 1f; add %%rsi, %%rax; 1: call 2f; jmp 3f;"
              "2: inc %%rax; ret; 3:"));
    long double sum = 0;
    for (volatile long double value = 0.5; value < 100000; value++)
        sum += floorl(value) + feclearexcept(FE_ALL_EXCEPT);
    SHOW(sum);
    return 0;
}
