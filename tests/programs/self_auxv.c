// The auxiliary vector is Linux's, on the stack and in /proc/self/auxv.
#include <link.h>
#include <sys/auxv.h>

#include "children.h"
#include "self.h"

extern char _start[], __ehdr_start[];

int main(int argc, char **argv, char **environment)
{
    (void)argc;
    while (*environment++)
        ;
    Elf64_auxv_t *vector = (Elf64_auxv_t *)environment;
    long count = 0;
    // What only newer kernels give is left out.
    for (; vector[count].a_type != AT_NULL; count++)
        if (vector[count].a_type <= AT_HWCAP2 || vector[count].a_type == AT_EXECFN ||
            vector[count].a_type == AT_SYSINFO_EHDR)
            printf("%lu ", vector[count].a_type);
    puts("");

    long size = (count + 1) * sizeof *vector;
    CHECK(load("/proc/self/auxv") == size && !memcmp(text, vector, size));
    IN_FORK(CHECK(load("/proc/self/auxv") == size && !memcmp(text, vector, size)));

    int plain[] = {AT_PAGESZ, AT_CLKTCK, AT_PHENT, AT_PHNUM, AT_FLAGS,  AT_UID,
                   AT_EUID,   AT_GID,    AT_EGID,  AT_SECURE, AT_HWCAP2};
    for (size_t at = 0; at < sizeof plain / sizeof *plain; at++)
        printf("%d: %lu\n", plain[at], getauxval(plain[at]));
    puts((char *)getauxval(AT_PLATFORM));
    CHECK(!strcmp((char *)getauxval(AT_EXECFN), argv[0]));
    CHECK(getauxval(AT_ENTRY) == (unsigned long)_start);
    CHECK(getauxval(AT_PHDR) == (unsigned long)__ehdr_start + sizeof(Elf64_Ehdr));
    CHECK(getauxval(AT_BASE) == _r_debug.r_ldbase);

    // The file is the kernel's copy.
    vector[count - 1].a_un.a_val ^= 1;
    CHECK(load("/proc/self/auxv") == size && memcmp(text, vector, size));
    return 0;
}
