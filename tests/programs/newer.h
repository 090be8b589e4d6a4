// For calls that Ratel emulates and that this kernel, or a container around it, may lack. Such a
// run gives nothing to compare, so these checks state Linux's answer and print only what differs.
#pragma once

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "report.h"

// A failure is given as minus its errno.
#define EXPECT(expression, expected) expect_value(#expression, (long)(expression), (long)(expected))

static inline void expect_value(const char *text, long value, long expected)
{
    if (value == -1)
        value = -errno;
    if (value != expected) {
        printf("%s = %ld, not %ld\n", text, value, expected);
        exit(1);
    }
}

// Makes the call with arguments that it must reject. Under Ratel, a test sets the variable.
static inline int exists(long number)
{
    syscall(number, -1L, -1L, -1L, -1L, -1L, -1L);
    return (errno != ENOSYS && errno != EPERM) || getenv("EVERY_CALL_EXISTS");
}
