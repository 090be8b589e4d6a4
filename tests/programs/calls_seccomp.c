// A program's own seccomp filters.
#include "report.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define RETURN(verdict) BPF_STMT(BPF_RET | BPF_K, verdict)
#define UNLESS(value, skipped) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skipped)

static char *program;
static pthread_barrier_t barrier;

static long install(struct sock_filter *code, int length, int flags)
{
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){length, code});
}

static long rule(int number, unsigned verdict, int flags)
{
    struct sock_filter code[] = {LOAD(nr), UNLESS(number, 1), RETURN(verdict),
                                 RETURN(SECCOMP_RET_ALLOW)};
    return install(code, 4, flags);
}

static void in_child(void (*action)(void))
{
    int status;
    if (fork() == 0)
        action(), _exit(0);
    wait(&status);
    SHOW(status & ~0x80);
}

static void on_trap(int number, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    printf("%d %d %d %d %x %lld\n", number, info->si_code, info->si_errno, info->si_syscall,
           info->si_arch, registers[REG_RAX]);
    CHECK((greg_t)info->si_call_addr == registers[REG_RIP]);
    CHECK(((unsigned short *)info->si_call_addr)[-1] == 0x050f);
    registers[REG_RAX] = 77;
}

static void traps(void)
{
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
    SHOW(rule(SYS_getppid, SECCOMP_RET_TRAP | 5, 0));
    SHOW(rule(SYS_getppid, SECCOMP_RET_ERRNO | EIO, 0));
    SHOW(getppid());
    SHOW(rule(SYS_munmap, SECCOMP_RET_TRAP, 0));
    SHOW(syscall(SYS_munmap, 4096L, 4096L));
    signal(SIGSYS, SIG_IGN), getppid();
}

static void kills(void)
{
    SHOW(rule(SYS_getppid, SECCOMP_RET_KILL_PROCESS, 0));
    getppid();
}

static void *in_thread(void *flags)
{
    SHOW(syscall(SYS_getpgrp));
    if (!flags)
        SHOW(rule(SYS_getuid, SECCOMP_RET_ERRNO | EDOM, 0));
    pthread_barrier_wait(&barrier), pthread_barrier_wait(&barrier);
    CHECK(syscall(SYS_getgid) == -1);
    return NULL;
}

static void threads(void)
{
    SHOW(rule(SYS_getpgrp, SECCOMP_RET_ERRNO | EIO, 0));
    pthread_barrier_init(&barrier, NULL, 2);
    for (long round = 0; round < 2; round++) {
        pthread_t thread;
        pthread_create(&thread, NULL, in_thread, (void *)round);
        pthread_barrier_wait(&barrier);
        CHECK(syscall(SYS_getuid) == -1);
        CHECK(rule(SYS_getgid, SECCOMP_RET_ERRNO | EIO, SECCOMP_FILTER_FLAG_TSYNC) > 0);
        pthread_barrier_wait(&barrier), pthread_join(thread, NULL);
    }
}

static void is_inherited(void)
{
    SHOW(syscall(SYS_getppid));
    SHOW(prctl(PR_GET_SECCOMP));
}

static void children(void)
{
    pid_t child;
    SHOW(rule(SYS_getppid, SECCOMP_RET_TRACE, 0));
    in_child(is_inherited);
    posix_spawn(&child, program, NULL, NULL, (char *[]){program, "", NULL}, environ), wait(NULL);
    execl(program, program, "", NULL);
}

// Each filter computes an errno from the call's argument, unless Linux refuses it.
static void random_filters(void)
{
    srand(1);
    for (int round = 0; round < 1500; round++) {
        struct sock_filter code[] = {
            LOAD(nr), UNLESS(SYS_getppid, 14), LOAD(args[0]), UNLESS(round, 12), LOAD(args[1]),
            BPF_STMT(BPF_LDX | BPF_IMM, 1 + rand() % 40), BPF_STMT(BPF_ST, 1), {0}, {0},
            BPF_STMT(BPF_ALU | BPF_ADD | BPF_K, 7), BPF_STMT(BPF_ALU | BPF_ADD | BPF_X, 0),
            BPF_STMT(BPF_ALU | BPF_AND | BPF_K, 63), BPF_STMT(BPF_ALU | BPF_ADD | BPF_K, 1),
            BPF_STMT(BPF_ALU | BPF_OR | BPF_K, SECCOMP_RET_ERRNO), BPF_STMT(BPF_RET | BPF_A, 0),
            RETURN(SECCOMP_RET_ALLOW), RETURN(SECCOMP_RET_ALLOW)};
        struct sock_filter *odd = &code[7 + round % 2], *even = &code[8 - round % 2];
        *even = (struct sock_filter)BPF_STMT(BPF_ALU | BPF_XOR | BPF_K, rand());
        *odd = (struct sock_filter){rand() % 0xb0, rand() % 3, rand() % 3, rand() % 3};
        // These would end the process, or read its address.
        if (BPF_CLASS(odd->code) == BPF_RET)
            continue;
        if (install(code, sizeof code / sizeof *code, 0) == 0)
            printf("%x: %d\n", odd->code, syscall(SYS_getppid, round, rand()) < 0 ? errno : 0);
    }
    fflush(stdout);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        return is_inherited(), 0;
    program = argv[0];
    SHOW(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    SHOW(syscall(SYS_seccomp, SECCOMP_GET_ACTION_AVAIL, 0, &(int){SECCOMP_RET_TRAP}));
    SHOW(syscall(SYS_seccomp, SECCOMP_GET_ACTION_AVAIL, 0, &(int){1}));
    SHOW(syscall(SYS_seccomp, SECCOMP_SET_MODE_STRICT, 1, NULL));
    SHOW(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, NULL));
    SHOW(install(&(struct sock_filter)LOAD(nr), 1, 0));
    SHOW(install(&(struct sock_filter)RETURN(0), 0, 0));
    SHOW(rule(0, 0, 1 << 20));
    in_child(traps), in_child(kills), in_child(threads), in_child(children);
    in_child(random_filters);
}
