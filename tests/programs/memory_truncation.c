// Cutting a file short takes the pages past its end from a private mapping, written or not.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fault.h"

int main(void)
{
    catch_faults();
    int fd = open("file", O_RDWR | O_CREAT, 0600);
    char *copy = mmap(NULL, 3 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    for (volatile int way = 0; way < 3; way++) {
        SHOW(ftruncate(fd, 3 * 4096));
        memset(copy, 1, 3 * 4096);
        SHOW(way == 0 ? ftruncate(fd, 4097) : way == 1 ? truncate("file", 4096) : creat("file", 0));
        for (volatile int page = 0; page < 3; page++)
            TRY(PEEK(copy + page * 4096), copy);
        SHOW(ftruncate(fd, 3 * 4096));
        SHOW(copy[0] + copy[4096] + copy[8192]);
    }
    return 0;
}
