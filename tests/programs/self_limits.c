// /proc/self/limits agrees with getrlimit.
#include <sys/resource.h>

#include "children.h"
#include "self.h"

static rlim_t parse(const char *value)
{
    return strncmp(value, "unlimited", 9) ? strtoul(value, NULL, 10) : RLIM_INFINITY;
}

static int rows_that_agree(void)
{
    int count = 0;
    load("/proc/self/limits");
    char *row = text;
    for (int resource = 0; resource < RLIM_NLIMITS; resource++) {
        struct rlimit limit;
        getrlimit(resource, &limit);
        row = strchr(row, '\n') + 1;
        count += parse(row + 26) == limit.rlim_cur && parse(row + 47) == limit.rlim_max;
    }
    return count;
}

int main(int argc, char **argv)
{
    SHOW(rows_that_agree());
    if (argc > 1) {
        fputs(text, stdout);
        return 0;
    }
    SHOW(setrlimit(RLIMIT_NOFILE, &(struct rlimit){50, 60}));
    SHOW(setrlimit(RLIMIT_AS, &(struct rlimit){1L << 32, 1L << 33}));
    SHOW(setrlimit(RLIMIT_CPU, &(struct rlimit){1000, 2000}));
    IN_FORK(SHOW(rows_that_agree()));
    fflush(stdout);
    return execl(argv[0], argv[0], "again", NULL);
}
