// The program of the project that the benchmark configures and makes. It counts words.
#include <ctype.h>
#include <stdio.h>

int main(void)
{
    long words = 0;
    for (int before = ' ', now; (now = getchar()) != EOF; before = now)
        words += isspace(before) && !isspace(now);
    printf("%ld words\n", words);
}
