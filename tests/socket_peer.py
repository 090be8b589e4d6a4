"""The other end of `workloads/random_socket_calls.c`."""

import contextlib
import random
import socket
import struct
import threading
import zlib


def reset(link):
    link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    link.close()


def read_all(link):
    received, ending = b"", "end"
    try:
        while more := link.recv(1 << 16, socket.MSG_DONTWAIT):
            received += more
    except OSError as error:
        ending = error.errno
    return f"{len(received)} {zlib.crc32(received)} {ending}"


def obey(listener):
    control, links, chance = listener.accept()[0], {}, random.Random(1)
    with control, control.makefile() as orders, contextlib.ExitStack() as stack:
        for what, index, count in map(str.split, orders):
            answer = "done"
            try:
                match what:
                    case "accept":
                        links[index] = stack.enter_context(listener.accept()[0])
                        links[index].setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
                    case "send":
                        links[index].sendall(chance.randbytes(int(count)))
                    case "read":
                        answer = read_all(links[index])
                    case "end":
                        links[index].shutdown(socket.SHUT_WR)
                    case "reset":
                        reset(links[index])
            except OSError as error:
                answer = str(error.errno)
            control.sendall(answer.encode())


@contextlib.contextmanager
def listening():
    """Gives the port. It serves one run."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=obey, args=[listener], daemon=True)
        thread.start()
        yield listener.getsockname()[1]
