// System V queues and semaphores, and POSIX queues.
#include "children.h"
#include <fcntl.h>
#include <mqueue.h>
#include <signal.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/syscall.h>
#include <unistd.h>

static void system_v_queue(void)
{
    struct {
        long type;
        char text[8];
    } sent = {7, "message"}, received = {0};
    struct msqid_ds status;
    int queue = msgget(IPC_PRIVATE, 0600);
    SHOW(msgsnd(queue, &sent, sizeof sent.text, 0));
    SHOW(msgctl(queue, IPC_STAT, &status));
    SHOW(status.msg_qnum);
    status.msg_qbytes = 100;
    SHOW(msgctl(queue, IPC_SET, &status));
    SHOW(msgctl(queue, IPC_STAT, &status));
    printf("%o %lu\n", status.msg_perm.mode, status.msg_qbytes);
    SHOW(msgrcv(queue, &received, 4, 0, 0));
    SHOW(msgrcv(queue, &received, 4, 7, MSG_NOERROR));
    printf("%ld %s\n", received.type, received.text);
    SHOW(msgrcv(queue, &received, 4, 0, IPC_NOWAIT));
    SHOW(msgctl(queue, IPC_RMID, NULL));
}

static void semaphores(void)
{
    struct sembuf steps[] = {{0, 2, 0}, {1, -1, 0}};
    struct semid_ds status;
    int set = semget(IPC_PRIVATE, 2, 0600);
    SHOW(semtimedop(set, steps, 2, &(struct timespec){0, 1000000}));
    SHOW(semctl(set, 1, SETVAL, 5));
    SHOW(syscall(SYS_semop, set, steps, 2L));
    SHOW(semctl(set, 0, GETVAL));
    SHOW(semctl(set, 1, GETVAL));
    SHOW(semctl(set, 0, IPC_STAT, &status));
    SHOW(status.sem_nsems);
    unsigned short values[] = {9, 9, 9};
    SHOW(semctl(set, 0, SETALL, (unsigned short[]){3, 40000}));
    IN_FORK(SHOW(semctl(set, 0, SETALL, (unsigned short[]){3, 4})));
    SHOW(semctl(set, 0, GETALL, values));
    printf("%d %d %d\n", values[0], values[1], values[2]);
    SHOW(semctl(set, 0, GETALL, NULL));
    SHOW(semctl(set, 0, IPC_RMID));
    SHOW(semctl(set, 0, GETALL, values));
}

static void posix_queue(void)
{
    char name[32], text[16] = "";
    struct mq_attr limits = {.mq_maxmsg = 2, .mq_msgsize = sizeof text};
    unsigned priority = 0;
    snprintf(name, sizeof name, "/calls-%d", getpid());
    mqd_t queue = SHOW(mq_open(name, O_RDWR | O_CREAT | O_EXCL, 0600, &limits));
    SHOW(mq_unlink(name));
    SHOW(mq_notify(queue, &(struct sigevent){.sigev_notify = SIGEV_NONE}));
    SHOW(mq_send(queue, "low", 3, 1));
    SHOW(mq_send(queue, "high", 4, 9));
    SHOW(mq_timedsend(queue, "full", 4, 1, &(struct timespec){1, 0}));
    SHOW(mq_getattr(queue, &limits));
    SHOW(limits.mq_curmsgs);
    SHOW(mq_receive(queue, text, 4, NULL));
    SHOW(mq_receive(queue, text, sizeof text, &priority));
    printf("%s %u\n", text, priority);
}

int main(void)
{
    system_v_queue();
    semaphores();
    posix_queue();
    return 0;
}
