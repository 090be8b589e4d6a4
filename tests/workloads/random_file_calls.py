"""Seeded operations on the files of a directory. Each prints its result.

The arguments are the directory, the seed, the count of steps, and the count of processes, which
take turns. They start with some descriptors in common. With `sgx1` after those, no mapping lasts.
"""

import ctypes
import errno
import fcntl
import hashlib
import mmap
import os
import random
import stat
import struct
import sys

os.chdir(sys.argv[1])
SEED, STEPS, PROCESSES = map(int, sys.argv[2:5])
KEEPS_MAPPINGS = "sgx1" not in sys.argv[5:]
TOP = os.getcwd()
NAMES = ["a", "b", "c", "d", "d/a", "d/e", "d/e/b", "e", "e/a"]
AT_FDCWD, IN_NAMES = -100, 0x3C0
libc = ctypes.CDLL(None, use_errno=True)
choice = random.Random()
descriptors = [os.open(it, os.O_RDWR | os.O_CREAT, 0o600) for it in "ab"]
mappings, directories = [], []
watcher = libc.inotify_init1(os.O_NONBLOCK)


def call(function, *arguments):
    if (result := function(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def name():
    return choice.choice([f"{TOP}/", f"{TOP}/", ""]) + choice.choice(NAMES)


def size():
    return max(0, choice.choice([0, 9, 4096, 8192, 131072, 540672]) + choice.randint(-3, 3))


def held():
    return choice.choice(descriptors)


def data():
    return choice.randbytes(size())


def digest(contents):
    return len(contents), hashlib.md5(contents).hexdigest()


def described(status):
    is_directory = stat.S_ISDIR(status.st_mode)
    return stat.filemode(status.st_mode), is_directory or (status.st_size, status.st_nlink)


def keep(kept, new, close=os.close):
    kept.append(new)
    if len(kept) > 4:
        close(kept.pop(choice.randrange(5)))


def open_one():
    creating = [os.O_CREAT, os.O_CREAT, os.O_CREAT | os.O_EXCL]
    extra = choice.choice([0, *creating, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW])
    access = choice.choice([os.O_RDWR, os.O_RDWR, os.O_WRONLY])
    keep(descriptors, os.open(name(), access | extra, 0o640))


def read_whole():
    with open(name(), "rb") as file:
        return digest(file.read())


def change_mapping():
    fd, flags = held(), choice.choice([mmap.MAP_PRIVATE, mmap.MAP_SHARED])
    if os.fstat(fd).st_size == 0:
        return None
    with mmap.mmap(fd, 0, flags) as mapping:
        mapping[choice.randrange(len(mapping))] ^= 0xFF
        return digest(mapping[:]), digest(os.pread(fd, len(mapping), 0))


def keep_mapping():
    fd = held()
    if KEEPS_MAPPINGS and os.fstat(fd).st_size != 0:
        keep(mappings, mmap.mmap(fd, 0), mmap.mmap.close)


def use_mapping():
    mapping = choice.choice(mappings or [None])
    # Past the file's end there is SIGBUS.
    if mapping is None or (length := min(len(mapping), mapping.size())) == 0:
        return None
    mapping[choice.randrange(length)] ^= 0x55
    return digest(mapping[:length])


def rename():
    old, new, flags = name().encode(), name().encode(), choice.randrange(3)
    return call(libc.renameat2, AT_FDCWD, old, AT_FDCWD, new, flags)


def fallocate():
    mode, place = choice.choice([0, 1, 3]), map(ctypes.c_long, [size(), size()])
    return call(libc.fallocate, held(), mode, *place)


def lock():
    kind = choice.choice(
        [fcntl.LOCK_SH | fcntl.LOCK_NB, fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_UN]
    )
    if choice.random() < 0.5:
        return fcntl.flock(held(), kind)
    return fcntl.lockf(held(), kind, choice.randrange(3), choice.randrange(3))


def inside(path):
    """Without the number that Linux makes up for a file with no name."""
    return path.removeprefix(TOP).split("#")[0]


def at_directory():
    fd, entry = choice.choice(directories or [999]), choice.choice("abe")
    keep(descriptors, os.open(entry, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=fd))
    return sorted(os.listdir(fd))


def events():
    queued, found = os.read(watcher, 1 << 16), []
    while queued:
        watch, mask, _, length = struct.unpack_from("iIII", queued)
        found.append((watch, hex(mask), queued[16 : 16 + length].rstrip(b"\0")))
        queued = queued[16 + length :]
    return [it for it in found if it[2]]


def attribute():
    return "user." + choice.choice("ab")


OPERATIONS = {
    **dict.fromkeys(["open", "open again", "open once more"], open_one),
    "unnamed": lambda: keep(descriptors, os.open(TOP, os.O_TMPFILE | os.O_RDWR, 0o600)),
    "reopen": lambda: keep(descriptors, os.open(f"/proc/self/fd/{held()}", os.O_RDWR)),
    "path of": lambda: inside(os.readlink(f"/proc/self/fd/{held()}")),
    "write": lambda: os.write(held(), data()),
    "pwrite": lambda: os.pwrite(held(), data(), size()),
    "writev": lambda: os.writev(held(), [data(), b"", data()]),
    "read": lambda: digest(os.read(held(), size())),
    "pread": lambda: digest(os.pread(held(), size(), size())),
    "seek": lambda: os.lseek(held(), size() - 9, choice.randrange(3)),
    "ftruncate": lambda: os.ftruncate(held(), size()),
    "truncate": lambda: os.truncate(name(), size()),
    "fallocate": fallocate,
    "fsync": lambda: os.fsync(held()),
    "fstat": lambda: described(os.fstat(held())),
    "stat": lambda: described(os.stat(name(), follow_symlinks=choice.random() < 0.5)),
    "chmod": lambda: os.chmod(name(), choice.choice([0o700, 0o755])),
    "lock": lock,
    "read whole": read_whole,
    "map": change_mapping,
    "keep a mapping": keep_mapping,
    **dict.fromkeys(["use a mapping", "use a mapping again"], use_mapping),
    "rename": rename,
    "link": lambda: os.link(name(), name(), follow_symlinks=False),
    "symlink": lambda: os.symlink(choice.choice(NAMES), name()),
    "readlink": lambda: os.readlink(name()),
    "unlink": lambda: os.unlink(name()),
    "remove a file": lambda: os.unlink(choice.choice("de")),
    "mkdir": lambda: os.mkdir(choice.choice([f"{TOP}/", ""]) + choice.choice(["d", "e", "d/e"])),
    "rmdir": lambda: os.rmdir(name()),
    "list": lambda: sorted(os.listdir(choice.choice([".", "d", "e"]))),
    "chdir": lambda: os.chdir(choice.choice([TOP, name()])),
    "getcwd": lambda: inside(os.getcwd()),
    "hold a directory": lambda: keep(directories, os.open(name(), os.O_DIRECTORY)),
    "at a directory": at_directory,
    "setxattr": lambda: os.setxattr(held(), attribute(), choice.randbytes(9), choice.randrange(3)),
    "getxattr": lambda: os.getxattr(name(), attribute()),
    "removexattr": lambda: os.removexattr(name(), attribute()),
    "listxattr": lambda: sorted(os.listxattr(held())),
    "watch": lambda: call(
        libc.inotify_add_watch, watcher, choice.choice([TOP, name()]).encode(), IN_NAMES
    ),
    "events": events,
}


def step(number):
    choice.seed(f"{SEED} {number}")
    label = choice.choice(list(OPERATIONS))
    try:
        print(number, label, OPERATIONS[label](), flush=True)
    except OSError as error:
        print(number, label, errno.errorcode[error.errno], flush=True)


turns = random.Random(SEED).choices(range(PROCESSES), k=STEPS)
pipes = [os.pipe() for _ in range(PROCESSES)]
own = next((index for index in range(1, PROCESSES) if os.fork() == 0), 0)
for number in (it for it in range(STEPS) if turns[it] == own):
    if number != 0:
        os.read(pipes[own][0], 1)
    step(number)
    # No process ends, and so lets go of its locks, before the last step.
    for following in turns[number + 1 : number + 2] or range(PROCESSES):
        os.write(pipes[following][1], b".")
os.read(pipes[own][0], 1)
for _ in range(1, PROCESSES if own == 0 else 0):
    os.wait()
