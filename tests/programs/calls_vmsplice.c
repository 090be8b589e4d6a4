// Pages into a pipe and out of it.
#include "children.h"
#include "newer.h"
#include <fcntl.h>
#include <sys/uio.h>

static void splice_pages(void)
{
    static _Alignas(4096) char much[1 << 20], seen[sizeof much];
    struct iovec pieces[] = {{"one ", 4}, {"two ", 4}}, all = {much, sizeof much};
    struct iovec into = {seen, sizeof seen};
    int ends[2], null = open("/dev/null", O_WRONLY);
    EXPECT(pipe(ends), 0);
    EXPECT(vmsplice(ends[0], &into, 1, SPLICE_F_NONBLOCK), -EAGAIN);
    EXPECT(vmsplice(ends[1], pieces, 2, 0), 8);
    // Later calls must not change what the pipe holds.
    EXPECT(write(null, much, 9999), 9999);
    IN_FORK(EXPECT(vmsplice(dup(ends[1]), &(struct iovec){"three", 5}, 1, SPLICE_F_MORE), 5));
    EXPECT(vmsplice(ends[0], &into, 1, 0), 13);
    EXPECT(strcmp(seen, "one two three"), 0);

    // It takes what fits, where a write would wait.
    for (size_t i = 0; i < sizeof much; i++)
        much[i] = i % 251;
    long room = fcntl(ends[1], F_GETPIPE_SZ);
    EXPECT(vmsplice(ends[1], &all, 1, 0), room);
    EXPECT(vmsplice(ends[1], pieces, 2, SPLICE_F_NONBLOCK), -EAGAIN);
    EXPECT(read(ends[0], seen, sizeof seen), room);
    EXPECT(memcmp(seen, much, room), 0);

    EXPECT(vmsplice(null, pieces, 2, 0), -EBADF);
    EXPECT(vmsplice(open("/dev/zero", O_RDONLY), &into, 1, 0), -EBADF);
    EXPECT(vmsplice(ends[1], pieces, 2, 0x100), -EINVAL);
    EXPECT(vmsplice(ends[1], &(struct iovec){(void *)8, 1}, 1, 0), -EFAULT);
}

int main(void)
{
    // The host makes this call, so Ratel lacks it wherever Linux does.
    int ends[2];
    if (pipe(ends) == 0 && SHOW(vmsplice(ends[1], &(struct iovec){"x", 1}, 1, 0)) == 1)
        splice_pages();
    return 0;
}
