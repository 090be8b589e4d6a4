"""Python's multiprocessing, with the start method that the argument names."""

import multiprocessing
import sys
from multiprocessing import shared_memory

WORKERS = 2
SLICE = 1 << 20


def collatz_steps(number):
    steps = 0
    while number != 1:
        number = 3 * number + 1 if number % 2 else number // 2
        steps += 1
    return steps


def cooperate(index, barrier, lock, counter, memory_name, results):
    memory = shared_memory.SharedMemory(memory_name)
    memory.buf[index * SLICE : (index + 1) * SLICE] = bytes([index + 1]) * SLICE
    barrier.wait()
    for _ in range(300):
        with lock:
            counter.value += 1
    # Past the barrier, each worker sees what the others wrote.
    results.put((index, sum(bytes(memory.buf[::4096])), bytes(200_000)))
    memory.close()
    sys.exit(10 + index)


def main():
    context = multiprocessing.get_context(sys.argv[1])

    with context.Pool(WORKERS) as pool:
        print("pool", max(pool.map(collatz_steps, range(1, 2000), chunksize=50)))
        try:
            pool.apply(divmod, (1, 0))
        except ZeroDivisionError as error:
            print("raised", error)

    memory = shared_memory.SharedMemory(create=True, size=WORKERS * SLICE)
    counter, results = context.RawValue("i", 0), context.Queue()
    shared = (context.Barrier(WORKERS), context.Lock(), counter, memory.name, results)
    workers = [context.Process(target=cooperate, args=(i, *shared)) for i in range(WORKERS)]
    for worker in workers:
        worker.start()
    for index, total, payload in sorted(results.get() for _ in workers):
        print("queue", index, total, len(payload))
    for worker in workers:
        worker.join()
        print("exit", worker.exitcode)
    print("counter", counter.value)
    print("memory", memory.buf[0], memory.buf[-1])
    memory.close()
    memory.unlink()


if __name__ == "__main__":
    main()
