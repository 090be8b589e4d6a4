"""Stand-ins for `aesmd` and a PCCS, each on a socket of the test's own."""

import contextlib
import http.server
import json
import socketserver
import struct
import threading
from urllib.parse import quote as escape

KEY_COUNT, KEYS, INIT_QUOTE, QUOTE_SIZE, QUOTE = 21, 22, 15, 16, 17


@contextlib.contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def answering(answer):
    """`answer` gets a connection's input stream, and returns the bytes to send."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(answer(self.rfile))

    return Handler


def on_unix_socket(path, answer):
    return serving(socketserver.UnixStreamServer(str(path), answering(answer)))


def on_loopback(answer):
    return serving(socketserver.TCPServer(("127.0.0.1", 0), answering(answer)))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(fields):
    """A protocol buffer, from field numbers and their integers or bytes."""
    return b"".join(
        varint(field << 3) + varint(value)
        if isinstance(value, int)
        else varint(field << 3 | 2) + varint(len(value)) + value
        for field, value in fields.items()
    )


def decode(data):
    def number():
        byte = data.pop(0)
        return byte if byte < 128 else byte & 127 | number() << 7

    data, fields = list(data), {}
    while data:
        key, value = number(), number()
        fields[key >> 3] = bytes(data.pop(0) for _ in range(value)) if key & 7 == 2 else value
    return fields


def key_id(algorithm):
    return struct.pack("<154xI98x", algorithm)


class Aesmd:
    """It has an EPID key and an ECDSA key, and pads its quotes as the real one may."""

    PROOF = b"signatures and certificates"
    PADDING = 100

    def __init__(self, target):
        self.target, self.keys, self.reports = target, [key_id(0), key_id(2)], []
        self.alter = lambda _kind, reply: reply

    def __call__(self, stream):
        (length,) = struct.unpack("<I", stream.read(4))
        ((kind, request),) = decode(stream.read(length)).items()
        reply = encode({kind: encode(self.alter(kind, {1: 0} | self.reply(kind, decode(request))))})
        return struct.pack("<I", len(reply)) + reply

    def quote_of(self, report):
        return struct.pack("<HH44x384sI", 3, 2, report, len(self.PROOF)) + self.PROOF

    def reply(self, kind, request):
        size = len(self.quote_of(b"")) + self.PADDING
        if kind == KEY_COUNT:
            return {2: len(self.keys)}
        if kind == KEYS:
            assert request[1] == 256 * len(self.keys)
            return {2: b"".join(self.keys)}
        assert request[2 if kind == QUOTE else 1] == key_id(2)
        if kind == INIT_QUOTE:
            return {2: self.target, 4: bytes(request[4])} if request[3] else {3: 32}
        if kind == QUOTE_SIZE:
            return {2: size}
        assert (kind, request[4]) == (QUOTE, size)
        self.reports.append(request[1])
        return {2: self.quote_of(request[1]).ljust(size, b"\0")}


def pccs_resources(collateral):
    """For each resource, the headers and body with which a PCCS serves this collateral."""

    def signed(field, name):
        signature = collateral[f"{name}_signature"]
        return f'{{"{field}":{collateral[name]},"signature":"{signature}"}}'.encode()

    def chain(header, name):
        return {f"{header}-Issuer-Chain": escape(collateral[f"{name}_issuer_chain"])}

    model = json.loads(collateral["tcb_info"])["fmspc"].upper()
    return {
        f"tcb?fmspc={model}": (chain("TCB-Info", "tcb_info"), signed("tcbInfo", "tcb_info")),
        "qe/identity": (
            chain("SGX-Enclave-Identity", "qe_identity"),
            signed("enclaveIdentity", "qe_identity"),
        ),
        "pckcrl?ca=processor&encoding=der": (
            chain("SGX-PCK-CRL", "pck_crl"),
            bytes.fromhex(collateral["pck_crl"]),
        ),
        "rootcacrl": ({}, collateral["root_ca_crl"].encode()),
    }


def pccs(resources, tls=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            found = resources.get(self.path.removeprefix("/sgx/certification/v4/"))
            headers, body = found or ({}, b"")
            self.send_response(200 if found else 404)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    return serving(server)
