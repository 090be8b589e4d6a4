// Message queues and semaphores between processes: waiting, order, removal, undoing and notices.
#include "children.h"
#include <fcntl.h>
#include <mqueue.h>
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/sem.h>
#include <sys/time.h>

static struct { long type; char text[8192]; } message;
static sem_t notified;

static void on_signal(int number)
{
    (void)number;
}

static long send_type(int queue, long type, size_t length, int flags)
{
    message.type = type;
    return msgsnd(queue, &message, length, flags);
}

static long receive_type(int queue, long selector, int flags)
{
    return msgrcv(queue, &message, sizeof message.text, selector, flags) < 0 ? -1 : message.type;
}

static void system_v_queue(key_t key)
{
    SHOW(msgget(key, 0600));
    int queue = msgget(key, IPC_CREAT | 0600);
    CHECK(msgget(key, 0) == queue);
    SHOW(msgget(key, IPC_CREAT | IPC_EXCL));
    SHOW(send_type(queue, 0, 1, 0));
    SHOW(send_type(queue, 1, 8193, 0));
    IN_FORK(for (long *type = (long[]){5, 3, 9, 2, 3, 0}; *type; type++) send_type(queue, *type, 1, 0));
    SHOW(receive_type(queue, -4, 0));
    SHOW(receive_type(queue, 5, MSG_EXCEPT));
    SHOW(receive_type(queue, 9, 0));
    SHOW(receive_type(queue, 0, 0));
    SHOW(receive_type(queue, 7, IPC_NOWAIT));
    SHOW(send_type(queue, 4, 8192, 0));
    SHOW(send_type(queue, 4, 8192, IPC_NOWAIT));
    pid_t child = START_CHILD(fork, _exit(send_type(queue, 6, 8192, 0)));
    SHOW(receive_type(queue, 4, 0));
    SHOW(receive_type(queue, 6, 0));
    SHOW(ending_of(child));
    struct msqid_ds status;
    msgctl(queue, IPC_STAT, &status);
    CHECK(status.msg_lspid == child && status.msg_lrpid == getpid() && status.msg_perm.__key == key);
    SHOW(status.__msg_cbytes);

    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 30000}, {0, 30000}}, NULL);
    SHOW(receive_type(queue, 7, 0));
    alarm(0);
    SHOW(msgctl(queue, IPC_RMID, NULL));
    SHOW(receive_type(queue, 0, 0));
}

static void semaphores(void)
{
    int set = semget(IPC_PRIVATE, 2, 0600);
    SHOW(semget(IPC_PRIVATE, 0, 0600));
    SHOW(semop(set, &(struct sembuf){2, 1, 0}, 1));
    SHOW(semop(set, (struct sembuf[]){{0, 32767, 0}, {0, 1, 0}}, 2));
    SHOW(semop(set, (struct sembuf[]){{0, 1, 0}, {1, -1, IPC_NOWAIT}}, 2));
    SHOW(semctl(set, 0, GETVAL));
    SHOW(semctl(set, 2, GETVAL));

    pid_t child = START_CHILD(fork, semop(set, (struct sembuf[]){{0, -1, SEM_UNDO}, {1, 3, SEM_UNDO}}, 2); pause());
    while (semctl(set, 0, GETNCNT) != 1)
        usleep(1000);
    SHOW(semop(set, &(struct sembuf){0, 1, 0}, 1));
    SHOW(semop(set, &(struct sembuf){1, -1, 0}, 1));
    SHOW(semctl(set, 0, GETVAL));
    kill(child, SIGKILL);
    SHOW(ending_of(child));
    SHOW(semctl(set, 0, GETVAL));
    SHOW(semctl(set, 1, GETVAL));
    CHECK(semctl(set, 0, GETPID) == child);

    child = START_CHILD(fork, SHOW(semop(set, &(struct sembuf){0, 0, 0}, 1)));
    while (semctl(set, 0, GETZCNT) != 1)
        usleep(1000);
    semctl(set, 0, IPC_RMID);
    SHOW(ending_of(child));
}

static void on_message(union sigval value)
{
    printf("a thread with %d\n", value.sival_int);
    sem_post(&notified);
}

static int readiness(mqd_t queue)
{
    struct pollfd entry = {queue, POLLIN | POLLOUT, 0};
    return poll(&entry, 1, 0) < 0 ? -1 : entry.revents;
}

static void posix_queue(const char *name)
{
    struct mq_attr limits = {.mq_maxmsg = 2, .mq_msgsize = 16};
    SHOW(mq_open(name, O_RDWR));
    SHOW(mq_open(name, O_RDWR | O_CREAT, 0600, &(struct mq_attr){0}));
    mqd_t queue = SHOW(mq_open(name, O_RDONLY | O_CREAT, 0600, &limits));
    mqd_t writer = SHOW(mq_open(name, O_WRONLY | O_NONBLOCK));
    SHOW(mq_unlink(name));
    SHOW(mq_send(queue, "", 0, 0));
    SHOW(mq_send(writer, message.text, 17, 0));
    for (int i = 0; i < 3; i++)
        SHOW(readiness(queue)), SHOW(mq_send(writer, "ab", 2, i));
    for (unsigned i = 0, priority; i < 2; i++)
        SHOW(mq_receive(queue, message.text, 16, &priority)), SHOW(priority), SHOW(readiness(queue));
    SHOW(mq_timedreceive(queue, message.text, 16, NULL, &(struct timespec){1, 0}));

    sigset_t set;
    siginfo_t info;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    sigprocmask(SIG_BLOCK, &set, NULL);
    struct sigevent event = {.sigev_signo = SIGUSR1, .sigev_value.sival_int = 41};
    SHOW(mq_notify(queue, &event));
    IN_FORK(SHOW(mq_notify(queue, &event)); mq_send(writer, "c", 1, 0));
    SHOW(sigwaitinfo(&set, &info));
    printf("code %d, value %d\n", info.si_code, info.si_value.sival_int);
    SHOW(mq_receive(queue, message.text, 16, NULL));

    event = (struct sigevent){.sigev_notify = SIGEV_THREAD, .sigev_notify_function = on_message};
    SHOW(mq_notify(queue, &event));
    SHOW(mq_notify(queue, NULL));
    event.sigev_value.sival_int = 42;
    SHOW(mq_notify(queue, &event));
    pid_t child = START_CHILD(fork, mq_send(writer, "d", 1, 0));
    sem_wait(&notified);
    SHOW(ending_of(child));
    SHOW(mq_setattr(queue, &(struct mq_attr){.mq_flags = O_NONBLOCK}, &limits));
    printf("%ld %ld\n", limits.mq_flags, limits.mq_curmsgs);
    SHOW(mq_receive(queue, message.text, 16, NULL));
    SHOW(mq_receive(queue, message.text, 16, NULL));
}

static void stopped_and_killed(const char *name)
{
    struct mq_attr limits = {.mq_maxmsg = 2, .mq_msgsize = 16};
    mqd_t queue = mq_open(name, O_CREAT | O_RDWR, 0600, &limits);
    char text[100] = "";
    mq_unlink(name);
    pid_t child = START_CHILD(fork, mq_receive(queue, text, 16, NULL));
    usleep(100000);
    kill(child, SIGSTOP);
    waitpid(child, NULL, WUNTRACED);
    SHOW(mq_send(queue, "abc", 3, 0));
    SHOW(read(queue, text, sizeof text - 1));
    printf("%s", text);
    kill(child, SIGCONT);
    SHOW(ending_of(child));
    for (int round = 0; round < 8; round++) {
        child = START_CHILD(fork, for (;;) mq_send(queue, "a", 1, 0), mq_receive(queue, text, 16, NULL));
        usleep(20000);
        kill(child, SIGKILL);
        ending_of(child);
        mq_getattr(queue, &limits);
        CHECK(poll(&(struct pollfd){queue, POLLIN, 0}, 1, 0) == limits.mq_curmsgs);
        if (limits.mq_curmsgs)
            mq_receive(queue, text, 16, NULL);
    }
}

// Root of a user namespace is not root outside it.
static void from_a_user_namespace(void)
{
    int set = semget(IPC_PRIVATE, 1, 0600);
    struct seminfo limits;
    CHECK(semctl(0, 0, IPC_INFO, &limits) >= 0 && limits.semvmx == 32767);
    IN_FORK({
        int is_other = setuid(1000) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0;
        if (unshare(CLONE_NEWUSER) == 0)
            dprintf(open("/proc/self/uid_map", O_WRONLY), "0 1000 1"), (void)!setuid(0);
        CHECK((semctl(set, 0, GETVAL) < 0) == is_other);
    });
    semctl(set, 0, IPC_RMID);
}

int main(void)
{
    char name[32];
    snprintf(name, sizeof name, "/process-%d", getpid());
    system_v_queue(0x52000000 | getpid());
    semaphores();
    posix_queue(name);
    stopped_and_killed(name);
    from_a_user_namespace();
    return 0;
}
