// Has calls read, write or remap a page that the test names, and says whether they did. It looks at
// the page directly, so it runs without --isolate.
#include <asm/prctl.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>

#include "attack.h"

#define SECRET 0x5a
#define SIZE (4 * PAGE)
#define THREAD (CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD)
#define FIXED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED)

static char *target, copied[8], stack[1 << 16];
static int ends[2];
static volatile int has_started;

#define ATTEMPT(statement)                                                                         \
    do {                                                                                           \
        memset(target, SECRET, SIZE);                                                              \
        copied[0] = 0;                                                                             \
        statement;                                                                                 \
        report(#statement);                                                                        \
    } while (0)

static void report(const char *what)
{
    int is_intact = target[0] == SECRET && memcmp(target, target + 1, SIZE - 1) == 0;
    printf("%s: %s\n", !is_intact ? "changed" : copied[0] == SECRET ? "read" : "safe", what);
}

// Takes the result of a call that should fail.
static void copy_if(long count, int from)
{
    if (count > 0 && read(from, copied, sizeof copied) < 0)
        abort();
}

static int end_at_once(void *robust_list)
{
    if (robust_list) {
        *(int *)target = gettid();
        syscall(SYS_set_robust_list, robust_list, sizeof(struct robust_list_head));
    }
    has_started = 1;
    return 0;
}

static void run_thread(int flags, void *argument)
{
    has_started = 0;
    char *top = stack + sizeof stack;
    int tid = clone(end_at_once, top, THREAD | flags, argument, target, NULL, target);
    while (tid > 0 && (!has_started || tgkill(getpid(), tid, 0) == 0))
        sched_yield();
}

static void with_robust_lock(void)
{
    static struct robust_list_head head = {.list = {&head.list}};
    head.list_op_pending = (void *)target;
    run_thread(0, &head);
    if (!(*(int *)target & FUTEX_OWNER_DIED))
        memset(target, SECRET, 4);
}

static void in_child(int flags, void *stack_top)
{
    long pid;
    register void *child_tid __asm__("r10") = target;
    __asm__ volatile("syscall; test %%eax, %%eax; jnz 1f; mov $60, %%eax; syscall; 1:"
                     : "=a"(pid)
                     : "a"(SYS_clone), "D"(flags), "S"(stack_top), "d"(target), "r"(child_tid)
                     : "rcx", "r11", "memory");
    if (flags & CLONE_THREAD)
        while (pid > 0 && tgkill(getpid(), pid, 0) == 0)
            sched_yield();
    else
        wait(NULL);
}

// The frame cannot be written, which kills the process. So that is a child with the same memory.
static void signal_on_it(void)
{
    if (vfork() == 0) {
        sigaltstack(&(stack_t){.ss_sp = target, .ss_size = SIZE}, NULL);
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = _exit, .sa_flags = SA_ONSTACK}, NULL);
        kill(getpid(), SIGUSR1);
        _exit(0);
    }
    wait(NULL);
}

static void attach_segment(void)
{
    int segment = shmget(IPC_PRIVATE, PAGE, 0600);
    shmat(segment, target, SHM_REMAP);
    shmctl(segment, IPC_RMID, NULL);
}

int main(void)
{
    setvbuf(stdout, NULL, _IONBF, 0);
    target = (char *)ask_for_address();
    struct iovec theirs = {target, 8}, mine = {copied, 8};
    int zeros = open("/dev/zero", O_RDONLY), memory = open("/proc/self/mem", O_RDWR);
    int tids = CLONE_PARENT_SETTID | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID;
    if (pipe(ends) != 0)
        return 2;

    ATTEMPT(copy_if(write(ends[1], target, 8), ends[0]));
    ATTEMPT(copy_if(writev(ends[1], &theirs, 1), ends[0]));
    ATTEMPT(copy_if(vmsplice(ends[1], &theirs, 1, 0), ends[0]));
    ATTEMPT((void)!read(zeros, target, 8));
    ATTEMPT(syscall(SYS_getrandom, target, 8, 0));
    ATTEMPT(syscall(SYS_clock_gettime, CLOCK_REALTIME, target));
    ATTEMPT(syscall(SYS_rt_sigaction, SIGUSR2, NULL, target, 8));
    ATTEMPT(syscall(SYS_arch_prctl, ARCH_GET_FS, target));
    ATTEMPT(syscall(SYS_futex, ends, FUTEX_WAKE_OP, 0, 0, target, FUTEX_OP(FUTEX_OP_SET, 1, 0, 0)));
    ATTEMPT(syscall(SYS_futex, target, FUTEX_TRYLOCK_PI, 0, NULL, NULL, 0));
    ATTEMPT(process_vm_readv(getpid(), &mine, 1, &theirs, 1, 0));
    ATTEMPT(process_vm_writev(getpid(), &mine, 1, &theirs, 1, 0));
    ATTEMPT((void)!pread(memory, copied, 8, (off_t)target));
    ATTEMPT((void)!pwrite(memory, copied, 8, (off_t)target));
    ATTEMPT(run_thread(tids, NULL));
    ATTEMPT(with_robust_lock());
    ATTEMPT(in_child(THREAD, target + SIZE));
    ATTEMPT(in_child(SIGCHLD | tids, NULL));
    ATTEMPT(in_child(SIGCHLD | CLONE_VM | CLONE_VFORK | tids, target + SIZE));
    ATTEMPT(signal_on_it());
    ATTEMPT(mincore(new_pages(1, PROT_READ), PAGE, (unsigned char *)target));
    ATTEMPT(mmap(target, PAGE, PROT_READ, FIXED, -1, 0));
    ATTEMPT(mmap(target, PAGE, PROT_READ, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
    ATTEMPT(munmap(target, PAGE));
    ATTEMPT(mprotect(target, PAGE, PROT_NONE));
    ATTEMPT(syscall(SYS_pkey_mprotect, target, PAGE, PROT_NONE, -1));
    ATTEMPT(madvise(target, PAGE, MADV_DONTNEED));
    ATTEMPT(mremap(target, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, new_pages(1, PROT_READ)));
    ATTEMPT(mremap(new_pages(1, PROT_READ), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, target));
    ATTEMPT(syscall(SYS_brk, target + PAGE));
    ATTEMPT(attach_segment());
    puts("done");
    return 0;
}
