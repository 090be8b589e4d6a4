// mprotect and munmap really fault, with Linux's codes and addresses, and keep the contents.
#include <sys/mman.h>

#include "fault.h"

#define PAGE 4096L
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

static char *pages;

int main(void)
{
    catch_faults();
    pages = mmap(NULL, 5 * PAGE, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
    memset(pages, 7, 3 * PAGE);
    SHOW(mprotect(pages + PAGE, PAGE, PROT_READ));
    SHOW(mprotect(pages + 2 * PAGE, PAGE, PROT_NONE));
    SHOW(munmap(pages + 3 * PAGE, PAGE));
    TRY(POKE(pages + PAGE - 1), pages);
    TRY(PEEK(pages + PAGE + 5), pages);
    TRY(POKE(pages + PAGE + 5), pages);
    TRY(PEEK(pages + 2 * PAGE + 6), pages);
    TRY(PEEK(pages + 3 * PAGE + 7), pages);
    TRY(*(volatile long *)(pages + PAGE - 4) = 0, pages);
    TRY(PEEK(pages + 4 * PAGE), pages);
    TRY(((void (*)(void))pages)(), pages);
    TRY(((void (*)(void))(pages + 3 * PAGE))(), pages);

    SHOW(mprotect(pages + 2 * PAGE, 3 * PAGE, PROT_READ));
    SHOW(pages[2 * PAGE + 9]);
    SHOW(mprotect(pages + 1, PAGE, PROT_READ));
    SHOW(mprotect(pages, 0, PROT_NONE));
    SHOW(mprotect(pages, PAGE, 0x40));
    SHOW(munmap(pages + 1, PAGE));
    SHOW(munmap(pages, 0));

    CHECK(mmap(pages, PAGE, PROT_READ, ANONYMOUS | MAP_FIXED, -1, 0) == pages);
    SHOW(pages[0]);
    TRY(POKE(pages), pages);
    SHOW(mmap(pages, PAGE, PROT_READ, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
    CHECK(mmap(pages + 3 * PAGE, PAGE, PROT_READ, ANONYMOUS, -1, 0) == pages + 3 * PAGE);
    SHOW(mmap(NULL, 0, PROT_READ, ANONYMOUS, -1, 0));
    SHOW(mmap(NULL, -PAGE, PROT_READ, ANONYMOUS, -1, 0));
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_ANONYMOUS, -1, 0));
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, 99, 0));
    CHECK((unsigned long)mmap(NULL, PAGE, PROT_READ, ANONYMOUS | MAP_32BIT, -1, 0) < 1UL << 31);
    return 0;
}
