// A vDSO that holds the kernel's own vsgx.S, and what the kernel does about an exception there.
#include "machine.h"

#include <elf.h>
#include <fcntl.h>
#include <unistd.h>

static char *image;
// The offsets of the ENCLU and of its handler, from this table.
static const int *exception_table;

void *vdso(void)
{
    if (image || !getenv("SGX_VDSO"))
        return image;
    int fd = open(getenv("SGX_VDSO"), O_RDONLY);
    image = mmap(NULL, lseek(fd, 0, SEEK_END), PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, 0);
    if (image == MAP_FAILED)
        fatal("cannot map the file that SGX_VDSO names");
    close(fd);
    const Elf64_Ehdr *header = (void *)image;
    const Elf64_Shdr *sections = (void *)(image + header->e_shoff);
    const char *names = image + sections[header->e_shstrndx].sh_offset;
    for (int i = 0; i < header->e_shnum; i++)
        if (!strcmp(names + sections[i].sh_name, "__ex_table"))
            exception_table = (void *)(image + sections[i].sh_offset);
    return image;
}

bool fix_up_vdso(greg_t *registers, const struct exception *fault)
{
    if (fault->vector == VECTOR_DB || registers[REG_RIP] != (greg_t)exception_table + exception_table[0])
        return false;
    registers[REG_RIP] = (greg_t)exception_table + exception_table[1];
    registers[REG_RDI] = fault->vector;
    registers[REG_RSI] = fault->error_code;
    registers[REG_RDX] = fault->address;
    return true;
}
