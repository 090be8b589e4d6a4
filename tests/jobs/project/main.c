#include "sieve.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    int limit = atoi(argv[argc - 1]);
    printf("%d primes below %d\n", count_primes_below(limit), limit);
}
