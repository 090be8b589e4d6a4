"""Threads that share a counter and a queue; then coroutines over a socket, with a signal."""

import asyncio
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

lock = threading.Lock()
total = 0


def add(count):
    global total
    for _ in range(count):
        with lock:
            total += 1
    return count


async def main():
    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()
    loop.add_signal_handler(signal.SIGUSR1, signalled.set)
    (_, writer), (reader, other) = [
        await asyncio.open_connection(sock=end) for end in socket.socketpair()
    ]
    writer.write(b"x" * 500_000 + b"\n")
    received = await reader.readexactly(500_001)
    await asyncio.to_thread(os.kill, os.getpid(), signal.SIGUSR1)
    await signalled.wait()
    order = await asyncio.gather(*(asyncio.sleep(0.01 * n, n) for n in range(3)))
    print(len(received), order)
    writer.close()
    other.close()


with ThreadPoolExecutor(8) as pool:
    print(sum(pool.map(add, range(0, 8000, 250))), total)
print(threading.Event().wait(0.01))
asyncio.run(main())
