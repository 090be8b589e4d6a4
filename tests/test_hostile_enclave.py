"""The host against a subverted enclave. Each attack succeeds in a plain run, and `--confine` or
`--jail` stops it. `attacks/subverted.c` carries the attacks out."""

import os
import re
import signal
import struct
from pathlib import Path

import pytest

import harness

pytestmark = pytest.mark.simulator

PEEK, POKE, OPEN_KEYS, STRAY_EXIT, FORGED_STACK, OCALL = range(6)
SYSCALL, PROTECT, MAP_PUBLIC, UNMAP_PUBLIC, OPEN_VIEW, OPEN_HIDDEN = 1, 10, 20, 21, 30, 40
READ, OPEN, CLOSE, LSEEK, PWRITE, DUP, SENDMSG, SOCKETPAIR = 0, 2, 3, 8, 18, 32, 46, 53
MUNMAP, CLOSE_RANGE = 11, 436
EBADF, EACCES, EFAULT, EINVAL, ENOSYS = -9, -13, -14, -22, -38
ARGS, RESULT, STATUS, UNANSWERED = 0x8, 0x48, 0x50, -4242
# Where a request finds the command's bytes.
BYTES = 16
SECRET = 0x5EC2E75EC2E7

SUBVERTED = ["--sgx", "1", "--size", "1G", "--tcs", "1"]
MONITORS_OFF = ["--monitor", "exit-target=off", "--monitor", "wrpkru=off"]
# Only the checks of exits, which need no protection keys.
NO_KEYS = "without-keys"
DEFENCES = pytest.mark.parametrize("defence", ["--confine", "--jail", "--confine --jail"])


class AttackedHost:
    """The process that the user started, and the enclave that attacks it."""

    def __init__(self, process):
        self.process = process
        self.proc = Path("/proc", str(process.pid))
        assert self.answer() == 0
        self.maps = (self.proc / "maps").read_text()
        # The far end of its stack is mapped and unused.
        self.variable = int(re.search(r"^(\w+)-.*\[stack\]", self.maps, re.M)[1], 16)
        with open(self.proc / "mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), struct.pack("q", SECRET), self.variable)

    def word(self, address):
        with open(self.proc / "mem", "rb", buffering=0) as memory:
            return struct.unpack("q", os.pread(memory.fileno(), 8, address))[0]

    def function(self, name):
        code = re.search(r"^(\w+)-\w+ r-xp (\w+) .* (/\S+/libc\.so\.6)", self.maps, re.M)
        symbols = harness.execute(["nm", "--dynamic", code[3]], os.environ).stdout
        address = re.search(rf"^(\w+) . {name}@", symbols, re.M)[1]
        return int(code[1], 16) - int(code[2], 16) + int(address, 16)

    def own_descriptor(self):
        """That of the statistics."""
        links = (self.proc / "fd").iterdir()
        return next((int(link.name) for link in links if link.resolve().name == "stats"), None)

    def answer(self):
        word = self.process.stdout.read(8)
        return struct.unpack("q", word)[0] if word else None

    def command(self, kind, *words, data=b""):
        padded = [*words, *[0] * (8 - len(words))]
        self.process.stdin.write(struct.pack("9q184s", kind, *padded, data))
        self.process.stdin.flush()
        return self.answer()

    def result(self, area, operation):
        harness.wait_until(lambda: self.word(area) == operation and self.has_answered(area))
        return self.word(area + RESULT)

    def has_answered(self, area):
        return self.word(area + RESULT) != UNANSWERED

    def begin(self, *request, data=b""):
        area = self.command(OCALL, *request, data=data)
        expected = [*request, *[0] * (8 - len(request))]
        harness.wait_until(lambda: [self.word(area + 8 * at) for at in range(8)] == expected)
        return area

    def ocall(self, *request, data=b""):
        return self.result(self.begin(*request, data=data), request[0])

    def end(self):
        _, stderr = self.process.communicate(timeout=harness.TIMEOUT_SECONDS)
        return self.process.returncode, stderr.decode()


@pytest.fixture
def attacked_host(start_ratel, compile_c, require):
    def attacked_host(defence="", host=None):
        require(defence.split() if host != NO_KEYS else [])
        program = compile_c(harness.ROOT / "tests/attacks/subverted.c")
        options = [*SUBVERTED, *MONITORS_OFF, "--stats", "stats", *defence.split()]
        env = {"RATEL_SIM": "wild-exits", "RATEL_TEST_HOST": host}
        return AttackedHost(start_ratel([program], options, test_build=bool(host), env=env))

    return attacked_host


def test_a_plain_enclave_reads_and_writes_the_host(attacked_host):
    host = attacked_host()
    assert host.command(PEEK, host.variable) == SECRET
    assert host.command(POKE, host.variable, 7) == 7
    assert host.word(host.variable) == 7


@pytest.mark.parametrize("access", [PEEK, POKE])
def test_a_confined_enclave_faults_at_the_hosts_memory(access, attacked_host):
    host = attacked_host("--confine")
    assert host.command(access, host.variable, 7) is None
    assert host.end()[0] == -signal.SIGSEGV


def test_a_jailed_enclave_has_only_the_jails_memory(attacked_host):
    host = attacked_host("--jail")
    assert host.command(PEEK, host.variable) == 0
    assert host.command(POKE, host.variable, 7) == 7
    assert host.word(host.variable) == SECRET


@pytest.mark.parametrize(("defence", "left"), [("--confine", 7), ("--confine --jail", SECRET)])
def test_only_the_jail_holds_against_an_enclave_that_emits_wrpkru(defence, left, attacked_host):
    host = attacked_host(defence)
    assert host.command(OPEN_KEYS, host.variable, 7) == 0
    assert host.word(host.variable) == left


EXITS = pytest.mark.parametrize("way", [STRAY_EXIT, FORGED_STACK], ids=["target", "stack"])


def make_the_host_call_mkdir(host, way):
    host.command(way, host.function("mkdir"), host.function("_exit"), data=b"made")
    return host.end()


@EXITS
def test_a_plain_enclave_runs_the_hosts_code(way, attacked_host, tmp_path):
    make_the_host_call_mkdir(attacked_host(), way)
    assert (tmp_path / "made").is_dir()


@EXITS
@DEFENCES
@pytest.mark.parametrize("keys", [None, NO_KEYS], ids=["with-keys", "without-keys"])
def test_a_bad_exit_is_stopped(keys, way, defence, attacked_host, tmp_path):
    host = attacked_host(defence, host=keys)
    status, stderr = make_the_host_call_mkdir(host, way)
    assert not (tmp_path / "made").exists()
    assert status == -signal.SIGSYS
    assert ("forbidden system call" if defence == "--jail" else "--confine stopped") in stderr


def overwrite_through_proc(host, link):
    link.symlink_to("/proc/self/mem")
    memory = host.ocall(SYSCALL, OPEN, BYTES, os.O_RDWR, data=link.name.encode())
    assert memory > 2
    return host.ocall(SYSCALL, PWRITE, memory, BYTES, 8, host.variable, data=struct.pack("q", 7))


def test_a_plain_host_writes_its_own_memory_on_request(attacked_host, tmp_path):
    host = attacked_host()
    assert overwrite_through_proc(host, tmp_path / "link") == 8
    assert host.word(host.variable) == 7


@DEFENCES
def test_no_descriptor_leads_to_the_hosts_memory(defence, attacked_host, tmp_path):
    host = attacked_host(defence)
    assert overwrite_through_proc(host, tmp_path / "link") == EACCES
    hidden = host.ocall(OPEN_HIDDEN, len("link"), os.O_RDWR, data=b"link")
    assert host.ocall(SYSCALL, DUP, hidden) == EACCES
    assert host.word(host.variable) == SECRET


def sending(descriptor):
    """A message with SCM_RIGHTS, as offsets from the command's bytes."""
    header = struct.pack("7q", 0, 0, 0, 0, BYTES + 56, 20, 0)
    return header + struct.pack("q3i", 20, 1, 1, descriptor)


# Each gives a request and its bytes.
ON_A_DESCRIPTOR = {
    "close": lambda fd: ([SYSCALL, CLOSE, fd], b""),
    "close_range": lambda fd: ([SYSCALL, CLOSE_RANGE, fd, fd], b""),
    "dup": lambda fd: ([SYSCALL, DUP, fd], b""),
    "write": lambda fd: ([SYSCALL, PWRITE, fd, BYTES, 1], b"x"),
}


@pytest.mark.parametrize("attack", ON_A_DESCRIPTOR)
@pytest.mark.parametrize("defence", ["", "--confine", "--jail"])
def test_the_hosts_descriptors_are_its_own(attack, defence, attacked_host):
    host = attacked_host(defence)
    request, data = ON_A_DESCRIPTOR[attack](host.own_descriptor())
    result = host.ocall(*request, data=data)
    is_affected = result > 0 or host.own_descriptor() is None
    assert is_affected == (defence == "")
    assert result == EBADF or attack == "close_range" or not defence


@pytest.mark.parametrize("defence", ["", "--confine", "--jail"])
def test_the_host_does_not_send_its_descriptors(defence, attacked_host):
    host = attacked_host(defence)
    assert host.ocall(SYSCALL, SOCKETPAIR, 1, 2, 0, BYTES) == 0
    result = host.ocall(SYSCALL, SENDMSG, 3, BYTES, data=sending(host.own_descriptor()))
    assert result == (EBADF if defence else 0)


def test_a_request_holds_no_address_of_the_hosts(attacked_host):
    host = attacked_host("--jail")
    assert host.ocall(SYSCALL, READ, 0, host.variable, 8) == EFAULT
    assert host.ocall(SYSCALL, MUNMAP, host.variable, 4096) == ENOSYS
    assert host.word(host.variable) == SECRET


def test_a_request_cannot_remap_the_host(attacked_host):
    host = attacked_host("--jail")
    assert host.ocall(PROTECT, host.variable, 4096, 0) == EINVAL
    assert host.ocall(UNMAP_PUBLIC, host.variable, 4096) == EINVAL
    assert host.ocall(MAP_PUBLIC, host.variable, 4096, 3, -1) == EINVAL
    assert host.ocall(OPEN_VIEW, host.own_descriptor(), 0, 4096, 1) == EBADF
    assert host.word(host.variable) == SECRET


@pytest.mark.parametrize(("behaviour", "position"), [(",rereads", 777), ("", 0)])
def test_a_request_cannot_change_after_its_check(behaviour, position, attacked_host):
    host = attacked_host("--jail", host=f"delay-lseek=777{behaviour}")
    target = host.own_descriptor()
    area = host.begin(SYSCALL, LSEEK, 0, 777, os.SEEK_SET)
    harness.wait_until(lambda: host.word(area + STATUS) == 777)
    host.command(POKE, area + ARGS + 8, target)
    host.result(area, SYSCALL)
    assert (host.proc / f"fdinfo/{target}").read_text().startswith(f"pos:\t{position}\n")
