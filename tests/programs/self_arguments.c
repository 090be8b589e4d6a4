// cmdline, environ and comm follow the program: through a new title, fork and execve.
#include <sys/prctl.h>

#include "children.h"
#include "self.h"

static void show_all(void)
{
    show_text("cmdline", load("/proc/self/cmdline"));
    show_text("environ", load("/proc/self/environ"));
    show_text("comm", load("/proc/self/comm"));
}

int main(int argc, char **argv, char **environment)
{
    if (argc == 1) {
        CHECK(load("/proc/self/cmdline") == (long)strlen(argv[0]) + 1 && !strcmp(text, argv[0]));
        char *arguments[] = {"first", "", "third", NULL}, *variables[] = {"A=1", "BC=23", NULL};
        IN_VFORK(execve(argv[0], arguments, (char *[]){NULL}));
        fflush(stdout);
        return execve(argv[0], arguments, variables);
    }
    show_all();
    if (!environment[0])
        return 0;

    load("/proc/self/stat");
    CHECK(field(28) == (unsigned long)(argv - 1));
    CHECK(field(48) == (unsigned long)argv[0] && field(49) == (unsigned long)environment[0]);
    CHECK(field(50) == field(49) && field(51) == (unsigned long)environment[1] + 6);

    int kept = open("/proc/self/cmdline", O_RDONLY);
    argv[2][0] = 'T';
    environment[0][2] = '9';
    show_text("read after the change", read(kept, text, 99));
    show_text("at the end", read(kept, text, 99));
    IN_FORK(argv[0][0] = 'F'; prctl(PR_SET_NAME, "child"); show_all());
    IN_FORK(argv[0][0] = 'F'; show_text("the parent's", pread(kept, text, 99, 0)));

    strcpy(argv[0], "a title of 18 long");
    show_text("pread", pread(kept, text, 99, 0));
    memset(argv[0], 'x', environment[1] + 6 - argv[0]);
    SHOW(lseek(kept, 0, SEEK_END));
    show_text("without a NUL", read(kept, text, 99));

    SHOW(write(open("/proc/self/comm", O_WRONLY), "a) b (c", 7));
    show_all();
    load("/proc/self/stat");
    CHECK(strstr(text, " (a) b (c) R ") && field(20) == 1);
    return 0;
}
