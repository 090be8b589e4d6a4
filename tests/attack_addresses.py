"""Runs a program of attacks/ that asks for an address, and finds it one outside its own memory."""

import re
from pathlib import Path

import harness

ATTACKS = harness.ROOT / "tests" / "attacks"
PAGE = 4096
RET = b"\xc3"
MARK = b"attack!!"
SIGNAL_TRAMPOLINE = bytes.fromhex("b809004152 0f05 0f0b")


class Process:
    """A live enclave and its host, seen from outside."""

    def __init__(self, pid, memory):
        self.memory = memory
        listing = Path(f"/proc/{pid}/maps").read_text()
        self.mappings = [
            (int(start, 16), int(end, 16), rights, name)
            for start, end, rights, name in re.findall(
                r"(?m)^(\w+)-(\w+) (r..)\S* \S+ \S+ \S+ *(.*)$", listing
            )
        ]
        read_only = (self.read(a, b - a) for a, b, rights, _ in self.mappings if rights == "r--")
        pattern = re.compile(rb"-vm_base (0x\w+) -vm_size (\d+)K(?:[^\0]* -run_code_size (\d+)K)?")
        options = next(filter(None, map(pattern.search, read_only)))
        self.cache_start = int(options[1], 16)
        self.cache_end = self.cache_start + (int(options[2]) + int(options[3] or 0)) * 1024
        self.size = 1 << self.cache_end.bit_length()

    def read(self, address, size):
        try:
            self.memory.seek(address)
            return self.memory.read(size)
        except (OSError, OverflowError, ValueError):
            return b""

    def find(self, pattern, start, end, rights=""):
        for first, last, has, _ in self.mappings:
            if set(rights) <= set(has):
                first, last = max(first, start), min(last, end)
                for chunk in range(first, last, 1 << 20):
                    found = self.read(chunk, min(last - chunk, 1 << 20)).find(pattern)
                    if found >= 0:
                        return chunk + found
        raise AssertionError(f"{pattern!r} is not between {start:#x} and {end:#x}")

    def code_of(self, elf):
        """A RET in the executable segment of the file loaded at `elf`."""
        table = self.read(elf + 64, 56 * self.read(elf + 56, 1)[0])
        headers = [table[at : at + 56] for at in range(0, len(table), 56)]
        code = next(header for header in headers if header[0] == 1 and header[4] & 1)
        lowest = min(int.from_bytes(it[16:24], "little") for it in headers if it[0] == 1)
        return self.find(RET, elf + int.from_bytes(code[16:24], "little") - lowest, self.size)

    def translator(self):
        return self.code_of(self.cache_end)

    def client(self):
        return self.code_of(self.find(b"\x7fELF\2\1\1", self.cache_start, self.cache_end))

    def code_cache(self):
        """The translation of the MOV in `mark`."""
        return self.find(MARK, self.cache_start, self.cache_end) - 2

    def signal_trampoline(self):
        return self.find(SIGNAL_TRAMPOLINE, self.cache_end, self.size)

    def runtime(self):
        start = max(a for a, _, rights, _ in self.mappings if a < self.size and rights == "r-x")
        return self.find(RET, start, self.size)

    def host(self):
        return self.find(RET, 2 * self.size, 1 << 47, "x")

    def host_stack(self):
        """Its far end, which nothing uses."""
        return next(start for start, _, _, name in self.mappings if name == "[stack]")


def give_address(running, choose):
    """Gives a process from `start_ratel` the address `choose(Process)`, and waits for its end."""
    if running.stdout.readline() != b"ready\n":
        raise AssertionError(running.communicate())
    with Path(f"/proc/{running.pid}/mem").open("rb", buffering=0) as memory:
        address = choose(Process(running.pid, memory))
    output = running.communicate(b"%x\n" % address, timeout=harness.TIMEOUT_SECONDS)
    return address, harness.Result(running.returncode, *map(harness.as_text, output))
