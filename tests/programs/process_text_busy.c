// The file of a running program cannot be written.
#include "children.h"
#include <fcntl.h>
#include <sys/sendfile.h>

int main(int count, char **words)
{
    char byte;
    if (count > 1)
        return write(4, "", 1) + read(5, &byte, 1);
    int started[2], ended[2];
    SHOW(pipe(started) | pipe(ended));
    int in = open(words[0], O_RDONLY), out = open("copy", O_WRONLY | O_CREAT | O_TRUNC, 0755);
    while (sendfile(out, in, NULL, 1 << 20) > 0) {}
    SHOW(close(out));
    pid_t child = START_CHILD(fork, execl("./copy", "copy", "waits", NULL); _exit(write(4, "", 1) + 9));
    SHOW(read(started[0], &byte, 1));
    SHOW(open("copy", O_WRONLY));
    SHOW(open("copy", O_RDONLY | O_TRUNC));
    SHOW(open("copy", O_RDWR | O_CREAT | O_EXCL, 0755));
    SHOW(truncate("copy", 0));
    SHOW(close(open("copy", O_RDONLY)));
    SHOW(write(ended[1], "", 1));
    SHOW(ending_of(child));
    SHOW(truncate("copy", 0));
    SHOW(unlink("copy"));
    return 0;
}
