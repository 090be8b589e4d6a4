"""Computes in a process and in its forked child, and then appends to a log."""

import os
import time


def spin():
    end = time.process_time() + 0.3
    while time.process_time() < end:
        sum(range(100_000))


def in_parent():
    spin()


def in_child():
    spin()


def append_records():
    with open("data/log", "ab", buffering=0) as log:
        for number in range(5000):
            log.write(b"%039d\n" % number)


def main():
    if os.fork() == 0:
        in_child()
        os._exit(0)
    os.wait()
    in_parent()
    append_records()


main()
