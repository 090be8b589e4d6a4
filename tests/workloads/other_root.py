"""Runs a command in another root, with a host name and a name server. It needs namespaces."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import threading

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def answer_every_name(server):
    while True:
        query, client = server.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        head = query[:2] + struct.pack(">5H", 0x8180, 1, 1, 0, 0)
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton("10.0.0.1")
        server.sendto(head + question + record, client)


root, *command = sys.argv[1:]
server = socket.socket(type=socket.SOCK_DGRAM)
fcntl.ioctl(server, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
server.bind(("127.0.0.7", 53))
threading.Thread(target=answer_every_name, args=[server], daemon=True).start()
socket.sethostname("pod-7")
for shared in ["/usr", "/proc", "/dev"]:
    subprocess.run(["mount", "--rbind", shared, root + shared], check=True)
os.chroot(root)
os.chdir("/")
sys.exit(subprocess.call(command))
