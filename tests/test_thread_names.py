"""A release image keeps the names of its threads from the host, and the program sees no change."""

import shutil

SOURCE = r"""
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* The host may see a name backwards, as it does in the program's file and in its output. */
static char *turned(const char *text) {
    char *result = strdup(text);
    for (size_t at = 0, end = strlen(text); at < end; at++) result[at] = text[end - 1 - at];
    return result;
}

static void *show(void *result) {
    char own[16], comm[99] = "", stat[99] = "", status[99] = "";
    prctl(PR_GET_NAME, own);
    if (fscanf(fopen("/proc/thread-self/comm", "r"), "%98c", comm) < 0 ||
        fscanf(fopen("/proc/thread-self/stat", "r"), "%*d (%[^)]", stat) != 1 ||
        fscanf(fopen("/proc/thread-self/status", "r"), "Name: %[^\n]", status) != 1) exit(1);
    printf("%s %s %s %s\n", turned(own), turned(comm), turned(stat), turned(status));
    fflush(stdout);
    return result;
}

static void *rename_first(void *first) {
    pthread_setname_np(*(pthread_t *)first, turned("2yzzyx"));
    return show(NULL);
}

int main(int count, char **arguments) {
    pthread_t first = pthread_self(), other;
    show(NULL);
    if (count > 1) return 0;
    prctl(PR_SET_NAME, turned("gnol oot raf si 1yzzyx"));
    pthread_create(&other, NULL, rename_first, &first);
    pthread_join(other, NULL);
    if (fork() == 0) exit(show(NULL) != NULL);
    wait(NULL);
    dprintf(open("/proc/self/comm", O_WRONLY), "%s", turned("3yzzyx"));
    show(NULL);
    char *link = turned("4yzzyx/atad");
    if (symlink(realpath(arguments[0], NULL), link) == 0) execl(link, "again", "again", NULL);
    return 1;
}
"""


def test_only_a_debug_image_shows_the_host_a_name(project, compile_c, ratel_test_build):
    shutil.copy(compile_c(SOURCE), project / "names")
    (project / "data").mkdir()
    native = project.run_anything(["./names"], {})
    assert (native.status, native.stdout.count("yzzyx")) == (0, 16)
    shutil.rmtree(project / "data")
    project.ratel = ratel_test_build
    project.succeed("init", "--encrypt", "data", "./names")
    for options in ([], ["--debug"]):
        shutil.rmtree(project / "data", ignore_errors=True)
        project.succeed("sign", "--key", project.key, "-o", "app.img", *options)
        env = {"RATEL_TEST_HOST": "seek=" + b"xyzzy".hex()}
        result = project.command("run", "--no-exitless", "app.img", env=env)
        assert (result.status, result.stdout) == (0, native.stdout), result
        assert ("found the secret" in result.stderr) == bool(options), result
