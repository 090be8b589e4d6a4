"""The files that every line of the table starts with, besides `hello`, `hello.o` and `empty/`."""

import random

generator = random.Random(1)

POEM = """\
A gate stands shut at the edge of the page,
and the kernel waits outside.
Each call is copied, checked and weighed
before the answer rides.

No byte goes out that was not meant,
no pointer finds the way;
the program never knows it went
behind a wall today.
"""

HELLO = """\
#include <stdio.h>

__attribute__((noipa)) int triple(int value)
{
    return 3 * value;
}

int main(void)
{
    for (int value = 0; value < 4; value++)
        printf("%d\\n", triple(value));
}
"""

START = """\
    .globl _start
_start:
    mov $60, %eax
    xor %edi, %edi
    syscall
"""

MAKEFILE = """\
count: sorted
\twc -l $< > $@
sorted: numbers
\tsort -nu $< > $@
"""

FILES = {
    "words": "".join(f"{generator.getrandbits(40):x} {number}\n" for number in range(5000)),
    "numbers": "".join(f"{number * 7919 % 10007}\n" for number in range(5000)),
    "binary": generator.randbytes(256 << 10),
    "poem": POEM,
    "poem.new": POEM.replace("kernel", "system"),
    "people.csv": "ada,36,london\nbrian,41,toronto\ngrace,85,york\nken,29,york\nalan,41,london\n",
    "edges": "sign run\nmeasure sign\nbuild measure\nbuild test\ntest run\n",
    "hello.c": HELLO,
    "start.s": START,
    "Makefile": MAKEFILE,
    "tree/a.txt": "a needle\nhay\n",
    "tree/deep/b.txt": "hay\nanother needle\n",
    "tree/nothing": "",
}
