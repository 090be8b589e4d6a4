// The files about memory agree with each other and with what the program does.
#include <sys/mman.h>
#include <sys/stat.h>

#include "children.h"
#include "self.h"

enum { MIB = 1 << 20, LARGE = 32 * MIB };

extern char etext[], edata[];

static unsigned long status(const char *key)
{
    load("/proc/self/status");
    return value_of(key, 10);
}

// How many lines of a listing hold the word. Their sizes are added up.
static int count_mappings(const char *path, const char *word, unsigned long *kib)
{
    unsigned long start, end, count = 0;
    load(path);
    *kib = 0;
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n"))
        if (sscanf(line, "%lx-%lx", &start, &end) == 2 && strstr(line, word) &&
            !strstr(line, "[vsyscall]")) {
            count++;
            *kib += (end - start) / 1024;
        }
    return count;
}

static void sizes(void)
{
    unsigned long all, detailed, stack;
    CHECK(count_mappings("/proc/self/maps", "", &all) ==
          count_mappings("/proc/self/smaps", "", &detailed));
    CHECK(all == detailed && all == status("VmSize:"));
    CHECK(count_mappings("/proc/self/maps", "[stack]", &stack) == 1 && stack == status("VmStk:"));
    SHOW(status("VmExe:"));
    CHECK(status("VmLib:") > 1000 && status("VmLib:") < 4000);
    CHECK(load("/proc/self/statm") > 0 && strtoul(text, NULL, 10) * 4 == all);
    CHECK(load("/proc/self/stat") > 0 && field(23) == all * 1024);
    CHECK(field(26) < (unsigned long)sizes && field(27) == (unsigned long)etext);
    CHECK(field(27) < field(45) && field(46) == (unsigned long)edata);
    unsigned long heap = field(47);
    CHECK(load("/proc/self/maps") > 0 && strstr(text, FORMAT("%08lx-", heap)));
}

static void growth(void)
{
    unsigned long size = status("VmSize:"), data = status("VmData:");
    unsigned long anonymous = status("RssAnon:");
    char *large = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(large, 1, LARGE);
    SHOW(status("VmSize:") - size);
    SHOW(status("VmData:") - data);
    // Linux's counts lag a little.
    CHECK(status("RssAnon:") > anonymous + 30 * 1024 && status("VmRSS:") < anonymous + 48 * 1024);
    CHECK(load("/proc/self/smaps_rollup") > 0 && value_of("Anonymous:", 10) >= 32 * 1024);
    IN_FORK(CHECK(status("RssAnon:") > 30 * 1024); sizes());
    munmap(large, LARGE);
    SHOW(status("VmPeak:") - size);
    CHECK(status("VmHWM:") > status("VmRSS:") + 28 * 1024);
}

static void one_file(void)
{
    int fd = open("a file", O_RDWR | O_CREAT, 0600);
    SHOW(ftruncate(fd, 8192));
    char *start = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    start[0] = start[4096] = 1;

    load("/proc/self/smaps");
    const char *keys[] = {"Size:", "Rss:", "Private_Dirty:", "Anonymous:", "Swap:"};
    for (size_t at = 0; at < sizeof keys / sizeof *keys; at++)
        printf("%.27s\n", strstr(strstr(text, "/a file\n"), keys[at]));
    printf("%.24s\n", strstr(strstr(text, "/a file\n"), "VmFlags:"));
    // A kernel without NUMA has no such file.
    if (load("/proc/self/numa_maps") > 0)
        CHECK(strstr(text, FORMAT("%08lx default file=", (unsigned long)start)) &&
              strstr(text, "/a\\040file anon=2 dirty=2 "));

    int directory = open("/proc/self/map_files", O_RDONLY);
    char *name = FORMAT("%lx-%lx", (unsigned long)start, (unsigned long)start + 8192);
    struct stat link;
    unsigned long kib;
    puts(strrchr(target_at(directory, name), '/'));
    CHECK(!fstatat(directory, name, &link, AT_SYMLINK_NOFOLLOW) && S_ISLNK(link.st_mode));
    CHECK(count_entries("/proc/self/map_files") == count_mappings("/proc/self/maps", " /", &kib));
    DIR *listing = fdopendir(directory);
    for (int round = 0; round < 2; round++, rewinddir(listing))
        for (struct dirent *entry; (entry = readdir(listing));)
            if (!strcmp(entry->d_name, name))
                SHOW(entry->d_type);
    munmap(start, 8192);
    puts(target_at(directory, name));
}

int main(void)
{
    // The heap and the buffer are in place before anything is measured.
    free(malloc(1));
    puts("start");
    memset(text, 0, sizeof text);
    sizes();
    growth();
    one_file();
    return 0;
}
