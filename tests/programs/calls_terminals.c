// A pseudo-terminal: its modes, its size and its line discipline.
#include "report.h"
#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

int main(void)
{
    char name[64], line[16] = "";
    struct termios modes;
    struct winsize size = {.ws_row = 24, .ws_col = 132};
    int master = SHOW(posix_openpt(O_RDWR | O_NOCTTY)), number;
    SHOW(grantpt(master));
    SHOW(unlockpt(master));
    SHOW(ptsname_r(master, name, sizeof name));
    int slave = SHOW(open(name, O_RDWR | O_NOCTTY));
    SHOW(ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY));
    SHOW(isatty(slave));
    CHECK(!strcmp(ttyname(slave), name));

    SHOW(ioctl(master, TIOCSWINSZ, &size));
    memset(&size, 0, sizeof size);
    SHOW(ioctl(slave, TIOCGWINSZ, &size));
    printf("%d by %d\n", size.ws_row, size.ws_col);

    SHOW(tcgetattr(slave, &modes));
    printf("%o %o %o %d\n", modes.c_iflag, modes.c_oflag, modes.c_lflag, modes.c_cc[VERASE]);
    modes.c_lflag &= ~ECHO;
    modes.c_cc[VERASE] = '#';
    SHOW(tcsetattr(slave, TCSAFLUSH, &modes));
    SHOW(write(master, "cax#t\r", 6));
    SHOW(read(slave, line, sizeof line));
    fputs(line, stdout);

    cfmakeraw(&modes);
    SHOW(tcsetattr(slave, TCSADRAIN, &modes));
    SHOW(write(master, "#", 1));
    SHOW(read(slave, line, sizeof line));
    SHOW(line[0]);
    SHOW(tcdrain(slave));
    SHOW(tcflush(slave, TCIOFLUSH));
    SHOW(tcflow(slave, TCOON));
    SHOW(ioctl(slave, TIOCOUTQ, &number));
    SHOW(ioctl(slave, TIOCGETD, &number));
    SHOW(number);
    SHOW(ioctl(slave, TIOCEXCL));
    SHOW(ioctl(slave, TIOCGEXCL, &number));
    SHOW(number);
    memset(&modes, 1, sizeof modes);
    SHOW(ioctl(slave, TIOCGLCKTRMIOS, &modes));
    SHOW(modes.c_lflag);
    SHOW(ioctl(slave, TIOCSLCKTRMIOS, &modes));
    SHOW(tcgetpgrp(slave));
    SHOW(tcgetpgrp(master));
    SHOW(tcgetattr(open(".", O_RDONLY), &modes));
    SHOW(ioctl(slave, TIOCGWINSZ, NULL));
    return 0;
}
