// A program to debug, and to crash. The variable MODE says what it does.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define WORKERS 3

extern char **environ;

volatile long counter, neighbour, is_released;
char block[8192], *heap, *shared, *hidden, *guarded;
const int constant = 5;
__thread int own = 7;
int (*generated)(void);
pthread_barrier_t barrier;

void here(void) {}

int add(int a, int b) {
    int sum = a + b;
    return sum;
}

double scale(double x, float by) { return x * by; }

static void basic(void) {
    int total = 0;
    for (int round = 0; round < 5; round++) {
        total = add(total, round);
    }
    printf("total %d, constant %d, first byte %x\n", total, *(volatile const int *)&constant,
           *(unsigned char *)add);
}

static void vectors(void) {
    static const int lanes[16] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};
    int out[16] = {0};
    if (__builtin_cpu_supports("avx512f")) {
        __asm__("vmovdqu32 %1, %%zmm5; vmovdqu32 %1, %%zmm20; kxnorw %%k3, %%k3, %%k3; fldpi\n"
                "int3; fstp %%st; vmovdqu32 %%zmm5, %0" : "=m"(out) : "m"(lanes));
    } else {
        __asm__("vmovdqu %1, %%ymm5; fldpi; int3; fstp %%st; vmovdqu %%ymm5, %0"
                : "=m"(out) : "m"(lanes));
    }
    printf("%d %d %d\n", out[0], out[1], out[7]);
}

static void watched(void) {
    for (int round = 0; round < 100000; round++) {
        neighbour++;
    }
    counter = 1;
    neighbour = counter;
    own = 8;
    size_t size = sizeof block;
    void *to = block;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(size) : "a"(3) : "memory");
    __atomic_fetch_add(&counter, 4, __ATOMIC_SEQ_CST);
}

_Alignas(64) long words[512];

// Each but the last changes `words[128]`, which is not at the address that it is given.
static void far_accesses(void) {
    char *word = (char *)&words[128];
    __asm__ volatile("btc %1, %0" : "+m"(words[64]) : "r"(4096L) : "memory");
    __asm__ volatile("btc %1, %0" : "+m"(words[129]) : "r"(-1L) : "memory");
    if (__builtin_cpu_supports("avx2")) {
        __asm__ volatile("vpcmpeqb %%ymm0, %%ymm0, %%ymm0; xsave -576(%0)"
                         : : "r"(word), "a"(7), "d"(0) : "memory", "xmm0");
    }
    clock_gettime(CLOCK_REALTIME, (void *)word);
    char *from = block;
    long most = sizeof block;
    block[100] = 3;
    __asm__ volatile("repne scasb" : "+D"(from), "+c"(most) : "a"(3) : "memory");
    here();
}

void count(long id) { __atomic_fetch_add(&counter, id, __ATOMIC_SEQ_CST); }

void *worker(void *argument) {
    long id = (long)argument;
    own = 100 + id;
    pthread_barrier_wait(&barrier);
    for (int round = 0; round < 50; round++) {
        count(id);
    }
    pthread_barrier_wait(&barrier);
    while (!is_released) {
        if (id > 1) {
            usleep(10000);
        }
    }
    return NULL;
}

static void with_threads(void (*meanwhile)(void)) {
    pthread_t all[WORKERS];
    pthread_barrier_init(&barrier, NULL, WORKERS + 1);
    for (long id = 1; id <= WORKERS; id++) {
        pthread_create(&all[id - 1], NULL, worker, (void *)id);
    }
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    meanwhile();
    is_released = 1;
    for (int at = 0; at < WORKERS; at++) {
        pthread_join(all[at], NULL);
    }
    printf("counted %ld\n", counter);
}

static void threads(void) { with_threads(here); }

// It asks for Ctrl-C, and then waits in a call that nothing else ends.
static void wait_for_ever(void) {
    int ends[2];
    char byte;
    if (pipe(ends) == 0) {
        heap = (char *)(long)ends[1];
        printf("waiting\n");
        printf("read %zd\n", read(ends[0], &byte, 1));
    }
}

static void blocked(void) { with_threads(wait_for_ever); }

void handler(int signal) { counter += signal; }

static void signals(void) {
    signal(SIGUSR1, handler);
    signal(SIGUSR2, handler);
    signal(SIGALRM, handler);
    signal(SIGRTMIN + 1, handler);
    raise(SIGALRM);
    for (int round = 0; round < 3; round++) {
        raise(SIGUSR1);
    }
    raise(SIGRTMIN + 1);
    printf("handled %ld\n", counter);
}

void crash(int *pointer) { *pointer = 1; }

static void fill_and_crash(void) {
    int prot = PROT_READ | PROT_WRITE;
    heap = strdup("on the heap");
    shared = strcpy(mmap(NULL, 8192, prot, MAP_SHARED | MAP_ANONYMOUS, -1, 0), "shared");
    hidden = mmap(NULL, 4096, prot, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(strcpy(hidden, "hidden"), 4096, MADV_DONTDUMP);
    guarded = mmap(NULL, 4096, prot, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(strcpy(guarded, "guarded"), 4096, PROT_NONE);
    char *sparse = mmap(NULL, 64 << 20, prot, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sparse[32 << 20] = 1;
    crash((int *)8);
}

static void crashing(void) { with_threads(fill_and_crash); }

static void generating(void) {
    int file = memfd_create("code", 0), is_aliased = getenv("ALIASED") != NULL;
    int all = PROT_READ | PROT_WRITE | PROT_EXEC;
    unsigned char *code = mmap(NULL, 4096, all, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    generated = (void *)code;
    if (is_aliased && ftruncate(file, 4096) == 0) {
        code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        generated = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    }
    // So often that the page comes to count as one that may change at any time.
    for (int round = 0; round < 150; round++) {
        memcpy(code, (char[]){0xb8, round, 0, 0, 0, 0xff, 0xc0, 0xc3}, 8); // mov, inc, ret
        counter += generated();
        if (round == 0) {
            here();
        }
    }
    printf("%ld\n", counter);
}

static void report(pid_t child) {
    int status;
    siginfo_t info;
    waitid(P_PID, child, &info, WEXITED | WNOWAIT);
    waitpid(child, &status, 0);
    printf("status %#x, code %d\n", status, info.si_code);
}

static void in_child(void (*work)(void)) {
    pid_t child = fork();
    if (child == 0) {
        work();
        exit(3);
    }
    report(child);
}

static void forking(void) {
    in_child(basic);
    here();
}

static void crashing_children(void) {
    in_child(crashing);
    in_child(abort);
}

static char *again[] = {"/proc/self/exe", NULL};

static void executing(void) {
    setenv("MODE", "basic", 1);
    execv(again[0], again);
}

static void executing_from_a_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, (void *)executing, NULL);
    pause();
}

static void *count_for_ever(void *unused) {
    while (!unused) {
        count(1);
    }
    return NULL;
}

static void executing_among_others(void) {
    pthread_t thread;
    for (int made = 0; made < WORKERS; made++) {
        pthread_create(&thread, NULL, count_for_ever, NULL);
    }
    usleep(20000);
    executing();
}

static void crashing_with_a_file(void) {
    int file = open("data/mapped", O_RDWR | O_CREAT, 0600);
    if (write(file, "in a file", 10) == 10) {
        shared = mmap(NULL, 16384, PROT_READ, MAP_SHARED, file, 0);
    }
    crash(NULL);
}

static void spawning(void) {
    pid_t child;
    setenv("MODE", "basic", 1);
    posix_spawn(&child, again[0], NULL, NULL, again, environ);
    report(child);
    here();
}

static void crashing_after_vfork(void) {
    pid_t child = vfork();
    if (child == 0) {
        crash(NULL);
    }
    report(child);
}

static void filtered(void) {
    struct sock_filter kill = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &kill});
    getppid();
}

// The library is copied first, so that it lies in the encrypted directory of a signed run.
static void loading(void) {
    static char bytes[1 << 20];
    char path[4200];
    int to = open(strcat(getcwd(path, 4096), "/data/copy.so"), O_WRONLY | O_CREAT | O_TRUNC, 0644);
    if (write(to, bytes, read(open("plugin.so", O_RDONLY), bytes, sizeof bytes)) > 0 && !close(to)) {
        int (*function)(int) = dlsym(dlopen(path, RTLD_NOW), "in_plugin");
        printf("%d\n", function(4));
    }
}

static void denied(void) {
    if (open("unlisted/secret-name", O_RDONLY) < 0 && getenv("CRASH")) {
        crash(NULL);
    }
    exit(1);
}

int main(void) {
#define MODE(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } modes[] = {
        MODE(basic), MODE(vectors), MODE(watched), MODE(threads), MODE(blocked), MODE(signals),
        MODE(crashing), MODE(generating), MODE(forking), MODE(crashing_children), MODE(executing),
        MODE(executing_from_a_thread), MODE(spawning), MODE(crashing_after_vfork), MODE(filtered),
        MODE(loading), MODE(denied), MODE(far_accesses), MODE(executing_among_others),
        MODE(crashing_with_a_file),
    };
    setvbuf(stdout, NULL, _IONBF, 0);
    for (size_t at = 0; at < sizeof modes / sizeof *modes; at++) {
        if (strcmp(modes[at].name, getenv("MODE")) == 0) {
            modes[at].run();
            return 0;
        }
    }
    return 2;
}
