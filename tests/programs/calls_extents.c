// The requests that tell where a file's bytes are, or make two files share them.
#include "report.h"
#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { BLOCK = 1 << 16 };

static int sparse_file(const char *name)
{
    static char block[BLOCK] = "data";
    int fd = open(name, O_RDWR | O_CREAT, 0600);
    for (int i = 0; i < 3; i++)
        SHOW(pwrite(fd, block, BLOCK, i << 20));
    return fd;
}

static void map(int fd, unsigned room, unsigned flags)
{
    struct fiemap *list = calloc(1, sizeof *list + 2 * sizeof *list->fm_extents);
    *list = (struct fiemap){.fm_length = ~0ULL, .fm_flags = flags, .fm_extent_count = room};
    SHOW(ioctl(fd, FS_IOC_FIEMAP, list));
    printf("flags %x, room %u, starts %llu %llu\n", list->fm_flags, list->fm_extent_count,
           list->fm_extents[0].fe_logical, list->fm_extents[1].fe_logical / BLOCK);
    CHECK(list->fm_mapped_extents >= 3);
    CHECK(list->fm_mapped_extents == room);
}

static void share(int fd, int other)
{
    struct file_dedupe_range *range = calloc(1, sizeof *range + 2 * sizeof *range->info);
    *range = (struct file_dedupe_range){.src_length = BLOCK, .dest_count = 2};
    range->info[0] = (struct file_dedupe_range_info){.dest_fd = other, .status = 7};
    range->info[1] = (struct file_dedupe_range_info){.dest_fd = 900, .bytes_deduped = 7};
    SHOW(ioctl(fd, FIDEDUPERANGE, range));
    for (struct file_dedupe_range_info *it = range->info; it < range->info + 2; it++)
        printf("%lld: status %d, %llu bytes\n", it->dest_fd, it->status, it->bytes_deduped);
    range->dest_count = 200;
    SHOW(ioctl(fd, FIDEDUPERANGE, range));
}

int main(void)
{
    char label[FSLABEL_MAX] = "";
    int fd = sparse_file("file");
    map(fd, 0, FIEMAP_FLAG_SYNC);
    map(fd, 2, FIEMAP_FLAG_SYNC);
    map(fd, 2, 0x4000);
    share(fd, sparse_file("copy"));
    SHOW(ioctl(fd, FS_IOC_GETFSLABEL, label));
    puts(label);
    return 0;
}
