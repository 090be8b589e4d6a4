"""Runs a command on a new terminal, types stdin at it, and copies what it shows to stdout."""

import os
import pty
import select
import sys
import termios

LOCAL_MODES = 3


def takes_single_keys(terminal):
    return not termios.tcgetattr(terminal)[LOCAL_MODES] & termios.ICANON


def main():
    keys = sys.stdin.buffer.read()
    child, terminal = pty.fork()
    if child == 0:
        termios.tcsetwinsize(0, (24, 80))
        os.execvp(sys.argv[1], sys.argv[1:])

    while True:
        # Keys that came before the program set its modes would be echoed, or dropped.
        if keys and takes_single_keys(terminal):
            keys = keys[os.write(terminal, keys) :]
        if select.select([terminal], [], [], 0.01)[0]:
            try:
                sys.stdout.buffer.write(os.read(terminal, 4096))
            except OSError:
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    sys.exit(main())
