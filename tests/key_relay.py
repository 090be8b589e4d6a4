"""A mock host between an enclave and its key server, which decides what becomes of each frame."""

import contextlib
import socket
import socketserver
import threading

import services

PREAMBLE = b"RATELKS2"


def frames(connection):
    with contextlib.suppress(OSError), connection.makefile("rb") as stream:
        while length := stream.read(2):
            # The preamble goes with the first frame.
            start = length + stream.read(8) if length == PREAMBLE[:2] and first(stream) else length
            yield start + stream.read(int.from_bytes(start[-2:], "big"))


def first(stream):
    return stream.peek(6).startswith(PREAMBLE[2:])


@contextlib.contextmanager
def relaying(address, treat):
    """`treat` gets a frame and whether it is a request. It gives the frames to pass on, or None
    to hang up. This gives the options with which an image comes here."""
    host, port = address.split(":")

    def pump(source, sink, is_request):
        with contextlib.suppress(OSError):
            for frame in frames(source):
                if (passed := treat(frame, is_request)) is None:
                    break
                sink.sendall(b"".join(passed))
        for end in source, sink:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection((host, port)) as server:
                replies = threading.Thread(target=pump, args=[server, self.request, False])
                replies.start()
                pump(self.request, server, True)
                replies.join()

    with services.serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)) as relay:
        yield ["--key-server", f"127.0.0.1:{relay.server_address[1]}"]
