/* What Ratel adds to DynamoRIO's client API. */
#ifndef RATEL_H
#define RATEL_H

#include "dr_api.h"

#define RATEL_GATE_VIOLATION 0x5241000c

static inline void ratel_violation(const char *monitor, const char *what, app_pc pc, bool stops) {
    long number = RATEL_GATE_VIOLATION;
    register long fourth __asm__("r10") = stops;
    __asm__ volatile("1: lea 2f(%%rip), %%rcx; jmp *%%fs:0; jmp 1b; 2:"
                     : "+a"(number)
                     : "D"(monitor), "S"(what), "d"(pc), "r"(fourth)
                     : "rcx", "r11", "memory");
}

/* Prints "monitor MONITOR saw `WHAT` at", and the module, offset and symbol of the program's `pc`.
 * It does so once for each report. Each text may have up to 512 bytes. */
static inline void ratel_log(const char *monitor, const char *what, app_pc pc) {
    ratel_violation(monitor, what, pc, false);
}

/* The same with "stopped", and the process dies of SIGSYS at once: no exit event runs. */
__attribute__((noreturn)) static inline void ratel_stop(const char *monitor, const char *what,
                                                        app_pc pc) {
    ratel_violation(monitor, what, pc, true);
    __builtin_trap();
}

#endif
