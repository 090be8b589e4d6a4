/* Calls `counted` in a library of nothing but assembly, whose instructions a test can count:
 *
 *     counted_target THREADS ROUNDS [fork|faults|timer|LIBRARY...]
 */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

void counted(long rounds, int *place);

static long rounds;
static int *page;
static void (*function)(long, int *) = counted;

static void on_signal(int signal) {
    if (signal == SIGSEGV)
        mprotect(page, 4096, PROT_READ | PROT_WRITE);
}

static void *work(void *unused) {
    function(rounds, page);
    return unused;
}

int main(int argc, char **argv) {
    int threads = atoi(argv[1]);
    const char *mode = argc > 3 ? argv[3] : "";
    rounds = atol(argv[2]);
    page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, on_signal);
    signal(SIGALRM, on_signal);
    if (strcmp(mode, "timer") == 0)
        ualarm(500, 500);
    for (int i = 3; i < argc && strchr(argv[i], '/'); i++) {
        function = dlsym(dlopen(argv[i], RTLD_NOW), "counted");
        function(1, page);
    }

    pthread_t all[threads];
    for (int i = 0; i < threads; i++) {
        if (strcmp(mode, "faults") == 0) {
            mprotect(page, 4096, PROT_READ);
            work(NULL);
        } else {
            pthread_create(&all[i], NULL, work, NULL);
        }
    }
    for (int i = 0; i < threads && strcmp(mode, "faults") != 0; i++)
        pthread_join(all[i], NULL);
    if (strcmp(mode, "fork") == 0 && fork() == 0)
        counted(1, page);
    wait(NULL);
}
