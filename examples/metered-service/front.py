"""Passes the numbers on its input to the store."""

import socket
import sys

with socket.socket(socket.AF_UNIX) as channel, channel.makefile("rw") as store:
    channel.connect("store.socket")
    for line in sys.stdin:
        print(int(line), file=store, flush=True)
        print("total", store.readline().strip())

try:
    socket.socket().connect(("127.0.0.1", 9))
except PermissionError:
    print("the policy allows no other connection")
