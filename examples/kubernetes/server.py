"""Counts visits in several workers. Each keeps its count in memory until it is asked to stop."""

import os
import select
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

WORKERS = 2


def answer(connection: socket.socket, visits: int) -> None:
    connection.settimeout(10)
    with connection, connection.makefile("rb") as request, suppress(OSError):
        while request.readline().strip():
            pass
        connection.sendall(f"HTTP/1.0 200 OK\r\n\r\n{visits}\n".encode())


def work(listener: socket.socket, file: Path) -> None:
    """SIGTERM only makes a descriptor readable, so a request that has begun is answered."""
    stop, notifier = socket.socketpair()
    notifier.setblocking(False)
    signal.set_wakeup_fd(notifier.fileno())
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    visits = int(file.read_text()) if file.exists() else 0
    while stop not in select.select([listener, stop], [], [])[0]:
        with suppress(BlockingIOError):
            answer(listener.accept()[0], visits + 1)
            visits += 1
    file.write_text(str(visits))


def main() -> None:
    host, port = os.environ["LISTEN"].split(":")
    listener = socket.create_server((host, int(port)))
    listener.setblocking(False)
    earlier = sum(int(file.read_text()) for file in Path("data").glob("visits-*"))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    for number in range(WORKERS):
        if os.fork() == 0:
            work(listener, Path(f"data/visits-{number}"))
            sys.exit()
    print(f"{earlier} visits so far; listening on {listener.getsockname()[1]}", flush=True)
    # Once this process ends, Ratel as process 1 stops the workers and waits for them.
    signal.sigwait([signal.SIGTERM])


if __name__ == "__main__":
    main()
