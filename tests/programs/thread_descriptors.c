// Threads that stop sharing their descriptors.
#include "children.h"
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>

static int ends[2], file;
static sem_t to_thread, to_first;

static void in_thread(void *(*work)(void *), void *argument)
{
    pthread_t thread;
    pthread_create(&thread, NULL, work, argument);
    pthread_join(thread, NULL);
}

static void *look(void *unused)
{
    SHOW(fcntl(file, F_GETFD));
    return unused;
}

static void *close_own_copy(void *unused)
{
    SHOW(close_range(file, ~0U, CLOSE_RANGE_UNSHARE));
    SHOW(write(file, "lost", 4));
    SHOW(close(file));
    in_thread(look, NULL);
    IN_FORK(look(NULL));
    IN_VFORK(look(NULL));
    CHECK(open("/dev/null", O_RDONLY) >= 0);
    return unused;
}

static void *keep_the_pipe(void *unused)
{
    SHOW(unshare(CLONE_FILES));
    sem_post(&to_first);
    sem_wait(&to_thread);
    SHOW(write(ends[1], "kept", 4));
    return unused;
}

static void *execute(void *program)
{
    SHOW(close_range(file, file, CLOSE_RANGE_UNSHARE));
    execl(program, program, "again", NULL);
    return NULL;
}

int main(int count, char **words)
{
    file = 3;
    if (count > 1)
        return look(NULL), SHOW(fcntl(4, F_GETFD));
    SHOW(open("file", O_RDWR | O_CREAT, 0600));
    in_thread(close_own_copy, NULL);
    SHOW(write(file, "text", 4));

    char text[8] = "";
    pthread_t thread;
    SHOW(pipe(ends));
    SHOW(ends[0]);
    pthread_create(&thread, NULL, keep_the_pipe, NULL);
    sem_wait(&to_first);
    SHOW(close(ends[1]));
    SHOW(write(ends[1], "lost", 4));
    sem_post(&to_thread);
    pthread_join(thread, NULL);
    SHOW(read(ends[0], text, sizeof text));
    SHOW(read(ends[0], text, sizeof text));
    in_thread(execute, words[0]);
    return 1;
}
