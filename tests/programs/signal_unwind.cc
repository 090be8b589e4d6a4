// A C++ exception thrown in a handler unwinds through the signal frame.
#include <csignal>
#include <cstdio>
#include <pthread.h>
#include <unistd.h>

#pragma GCC optimize("non-call-exceptions")

struct Guard {
    const char *name;
    ~Guard() { std::printf("left %s\n", name); }
};

static void throw_signal(int signal)
{
    throw signal;
}

static int __attribute__((noinline)) load(volatile int *address)
{
    Guard guard{"load"};
    return *address;
}

// Cancellation is a signal whose handler unwinds the thread.
static void *wait_for_ever(void *)
{
    Guard guard{"thread"};
    for (;;)
        pause();
}

int main()
{
    struct sigaction action = {};
    action.sa_handler = throw_signal;
    action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, nullptr);
    for (int round = 0; round < 2; round++) {
        try {
            load(nullptr);
        } catch (int signal) {
            std::printf("caught %d\n", signal);
        }
    }

    pthread_t thread;
    void *result;
    pthread_create(&thread, nullptr, wait_for_ever, nullptr);
    usleep(50000);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    std::printf("cancelled: %d\n", result == PTHREAD_CANCELED);
}
