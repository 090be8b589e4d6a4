// Each thread has its own name and signal sets, and `task` lists the threads that there are.
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>

#include "children.h"
#include "self.h"

static pthread_barrier_t step;
static pid_t other;

static void show(const char *what, const char *directory)
{
    load(FORMAT("%s/status", directory));
    printf("%s: %.*s,", what, (int)strcspn(text, "\n"), text);
    printf(" %lu threads,", value_of("Threads:", 10));
    const char *keys[] = {"SigPnd:", "ShdPnd:", "SigBlk:", "SigIgn:", "SigCgt:"};
    for (int at = 0; at < 5; at++)
        printf(" %s%lx", keys[at], value_of(keys[at], 16));
    load(FORMAT("%s/stat", directory));
    printf("; %lu %lx %lx %lx %lx\n", field(20), field(31), field(32), field(33), field(34));
    fflush(stdout);
}

static void block(int signal)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
}

static void *second(void *name)
{
    // The first thread blocks every signal until pthread_create returns.
    pthread_barrier_wait(&step);
    other = gettid();
    prctl(PR_SET_NAME, "second");
    block(SIGRTMIN + 5);
    block(SIGHUP);
    raise(SIGHUP);
    show("itself", "/proc/thread-self");
    show("its process", "/proc/self");
    CHECK(load("/proc/thread-self/cmdline") > 0 && !strcmp(text, name));
    pthread_barrier_wait(&step);
    pthread_barrier_wait(&step);
    return NULL;
}

int main(int argc, char **argv)
{
    show("at first", "/proc/self");
    if (argc > 1)
        return 0;
    signal(SIGINT, exit);
    signal(SIGQUIT, SIG_IGN);
    block(SIGUSR1);
    block(SIGUSR2);
    block(SIGTERM);
    raise(SIGUSR1);
    kill(getpid(), SIGUSR2);
    IN_FORK(show("child", "/proc/self"); kill(getppid(), SIGTERM));
    IN_VFORK(block(SIGALRM); show("vfork child", "/proc/thread-self"));

    pthread_t thread;
    pthread_barrier_init(&step, NULL, 2);
    pthread_create(&thread, NULL, second, argv[0]);
    pthread_barrier_wait(&step);
    pthread_barrier_wait(&step);
    show("under task", FORMAT("/proc/self/task/%d", other));
    show("by its id", FORMAT("/proc/%d", other));
    SHOW(count_entries("/proc/self/task"));
    IN_FORK(SHOW(count_entries("/proc/self/task")));
    int kept = open(FORMAT("/proc/self/task/%d/stat", other), O_RDONLY);
    pthread_barrier_wait(&step);
    pthread_join(thread, NULL);

    // On Linux too, a thread is listed for a moment after it has been joined.
    while (!access(FORMAT("/proc/self/task/%d", other), F_OK))
        usleep(1000);
    SHOW(count_entries("/proc/self/task"));
    SHOW(read_all(kept));
    show("alone", "/proc/self");
    return execl(argv[0], argv[0], "again", NULL);
}
