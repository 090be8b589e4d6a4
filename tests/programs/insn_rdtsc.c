// RDTSC and RDTSCP count upwards, and change nothing but their own registers.
#include <unistd.h>
#include <x86intrin.h>

#include "insn_probe.h"

int main(void)
{
    unsigned aux;
    unsigned long long start = __rdtsc(), last = start;
    int backwards = 0;
    for (int i = 0; i < 1000; i++) {
        unsigned long long now = i % 2 ? __rdtsc() : __rdtscp(&aux);
        backwards += now < last;
        last = now;
    }
    SHOW(backwards);
    usleep(1000);
    CHECK(__rdtsc() > last);
    CHECK(start != 0);

    PROBE("mov %%rax, %%rdx; rdtsc; or %%rdx, %%rax; shr $32, %%rax", -1, 0);
    PROBE("rdtscp; mov %%rcx, %%rax; shr $32, %%rax", 0, 0);
    PROBE("stc; rdtsc; mov $0, %%eax; setc %%al", 0, 0);
    PROBE("mov %%rdi, %%r11; rdtscp; mov %%r11, %%rax", 0, 42);
    return 0;
}
