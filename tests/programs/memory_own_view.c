// The program sees its own map, file and limits, not Ratel's.
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include "report.h"

static void show_mapping_of(const char *what, const void *address)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[PATH_MAX], rights[5];
    unsigned long start, end;
    int name;
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx %4s %*x %*s %*u %n", &start, &end, rights, &name) == 3 &&
            start <= (unsigned long)address && (unsigned long)address < end)
            printf("%s: %s, column %d, %s", what, rights, name, line + name);
    fclose(maps);
}

int main(int argc, char **argv)
{
    show_mapping_of("code", main);
    show_mapping_of("libc", stdout);
    show_mapping_of("heap", malloc(1));
    show_mapping_of("stack", &argc);

    char path[PATH_MAX] = "", head[4];
    CHECK(readlink("/proc/self/exe", path, sizeof path) > 0 && !strcmp(path, realpath(argv[0], 0)));
    CHECK(lseek(open("/proc/self/exe", O_RDONLY), 0, SEEK_END) ==
          lseek(open(argv[0], O_RDONLY), 0, SEEK_END));
    CHECK(!strcmp((char *)getauxval(AT_EXECFN), argv[0]));
    SHOW(getauxval(AT_PAGESZ));
    SHOW(prctl(PR_GET_NAME, path));
    puts(path);

    pthread_attr_t attributes;
    size_t size;
    char *stack;
    SHOW(pthread_getattr_np(pthread_self(), &attributes));
    pthread_attr_getstack(&attributes, (void **)&stack, &size);
    CHECK(stack < head && head < stack + size);

    unsigned long first[2], second[2];
    SHOW(getrandom(first, sizeof first, 0) + read(open("/dev/urandom", O_RDONLY), second, 16));
    CHECK(memcmp(first, second, sizeof first) && first[0] != first[1]);

    SHOW(setrlimit(RLIMIT_NOFILE, &(struct rlimit){12, 20}));
    struct rlimit limit;
    SHOW(getrlimit(RLIMIT_NOFILE, &limit) + limit.rlim_cur + limit.rlim_max);
    SHOW(close_range(3, ~0U, 0));
    int last = -1;
    for (int fd; (fd = dup(0)) >= 0;)
        last = fd;
    printf("%d, then %s\n", last, strerrorname_np(errno));
    return 0;
}
