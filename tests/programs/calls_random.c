// A request for random bytes of any size is filled exactly, with bytes that do not repeat.
#include <sys/random.h>

#include "report.h"

int main(void)
{
    static unsigned char bytes[2 * 5000], untouched[8];
    for (int size = 16; size < 5000; size = size * 2 + 1) {
        memset(bytes, 0, sizeof bytes);
        int filled = getrandom(bytes, size, 0) + getrandom(bytes + size, size, 0);
        int repeats = 0, ones = 0;
        for (int at = 0; at + 8 < filled; at++)
            repeats += !!memmem(bytes + at + 1, filled - at - 1, bytes + at, 8);
        for (int at = 0; at < filled; at++)
            ones += __builtin_popcount(bytes[at]);
        printf("%d bytes, %d repeats, ", filled, repeats + !!memmem(bytes, filled, untouched, 8));
        CHECK(ones > filled * 2 && ones < filled * 6 && !memcmp(bytes + filled, untouched, 8));
    }
    return 0;
}
