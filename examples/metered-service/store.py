"""Keeps a total, for the one client that the manifest names."""

import socket
from pathlib import Path

TOTAL = Path("data/total")

with socket.create_server("store.socket", family=socket.AF_UNIX) as server:
    print("listening", flush=True)
    with server.accept()[0].makefile("rw") as client:
        while line := client.readline():
            total = int(line) + (int(TOTAL.read_text()) if TOTAL.exists() else 0)
            TOTAL.write_text(str(total))
            print(total, file=client, flush=True)
