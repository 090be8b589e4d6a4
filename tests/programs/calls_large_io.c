// Transfers as large, as finely cut and as strictly aligned as Linux allows.
#include "report.h"
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { SIZE = 64 << 20, BLOCK = 4096 };

int main(void)
{
    static struct iovec pieces[IOV_MAX + 1];
    unsigned char *out = aligned_alloc(BLOCK, SIZE), *in = aligned_alloc(BLOCK, SIZE);
    memset(out, 1, SIZE);
    for (size_t i = 0; i < SIZE; i += 61)
        out[i] = i % 251;
    int fd = open("large", O_RDWR | O_CREAT, 0600);
    SHOW(write(fd, out, SIZE));
    SHOW(pread(fd, in, SIZE, 0));
    CHECK(!memcmp(in, out, SIZE));
    SHOW(syscall(SYS_pread64, fd, in, 5L << 30, SIZE - 10L));
    SHOW(ftruncate(fd, 0));

    // Gathers the pieces from last to first, and scatters them back into place.
    for (int i = 0; i <= IOV_MAX; i++)
        pieces[i] = (struct iovec){out + (IOV_MAX - i) * 200, i % 200};
    SHOW(pwritev(fd, pieces, IOV_MAX, 3));
    SHOW(writev(fd, pieces, IOV_MAX + 1));
    SHOW(writev(fd, pieces, 0));
    memset(in, 0xff, 200 * (IOV_MAX + 1));
    for (int i = 0; i < IOV_MAX; i++)
        pieces[i].iov_base = in + (IOV_MAX - i) * 200;
    SHOW(preadv2(fd, pieces, IOV_MAX, 3, 0));
    int wrong = 0;
    for (int at = 200; at < 200 * (IOV_MAX + 1); at++)
        wrong += in[at] != (at % 200 < (IOV_MAX - at / 200) % 200 ? out[at] : 0xff);
    SHOW(wrong);
    SHOW(pwritev2(fd, pieces, 3, 0, RWF_APPEND));
    SHOW(lseek(fd, 0, SEEK_END));
    pieces[0].iov_len = -1;
    SHOW(readv(fd, pieces, 2));

    int direct = SHOW(open("large", O_RDWR | O_DIRECT));
    SHOW(write(direct, out, 2 * BLOCK));
    SHOW(preadv(direct, (struct iovec[]){{in, BLOCK}, {in + 3 * BLOCK, BLOCK}}, 2, 0));
    CHECK(!memcmp(in + 3 * BLOCK, out + BLOCK, BLOCK));
    SHOW(unlink("large"));
    return 0;
}
