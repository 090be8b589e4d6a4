// How a test program prints what it saw, so that a native run and a Ratel run can be compared.
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Prints the expression and its value, or errno's name if that is -1. Yields the value.
#define SHOW(expression) report_value(#expression, (long)(expression))

// Prints the condition and whether it holds: for values that differ from run to run.
#define CHECK(condition) report_condition(#condition, !!(condition))

// For a machine on which the program can check nothing. The test is then reported as skipped.
#define SKIP(reason) (fputs(reason, stderr), exit(77))

static inline long report_value(const char *text, long value)
{
    if (value == -1)
        printf("%s = %s\n", text, strerrorname_np(errno));
    else
        printf("%s = %ld\n", text, value);
    fflush(stdout);
    return value;
}

static inline void report_condition(const char *text, int holds)
{
    printf("%s: %s\n", text, holds ? "yes" : "no");
    fflush(stdout);
}
