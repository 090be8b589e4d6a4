"""Seeded operations on the files of a directory. Each prints its result."""

import errno
import hashlib
import mmap
import os
import random
import stat
import sys

os.chdir(sys.argv[1])
choice = random.Random(int(sys.argv[2]))
NAMES = ["a", "b", "c", "d", "d/a", "d/e", "d/e/b", "e", "e/a"]
descriptors = []


def name():
    return choice.choice(NAMES)


def size():
    return max(0, choice.choice([0, 9, 4096, 8192, 131072, 540672]) + choice.randint(-3, 3))


def held():
    return choice.choice(descriptors or [999])


def data():
    return choice.randbytes(size())


def digest(contents):
    return len(contents), hashlib.md5(contents).hexdigest()


def described(status):
    is_directory = stat.S_ISDIR(status.st_mode)
    return stat.filemode(status.st_mode), is_directory or (status.st_size, status.st_nlink)


def open_one():
    extras = [
        0,
        os.O_CREAT,
        os.O_CREAT,
        os.O_CREAT | os.O_EXCL,
        os.O_TRUNC,
        os.O_APPEND,
        os.O_NOFOLLOW,
    ]
    fd = os.open(
        name(), choice.choice([os.O_RDWR, os.O_RDWR, os.O_WRONLY]) | choice.choice(extras), 0o640
    )
    descriptors.append(fd)
    if len(descriptors) > 4:
        os.close(descriptors.pop(0))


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


def link():
    old, new = name(), name()
    if os.lstat(old).st_nlink < 5:
        os.link(old, new, follow_symlinks=False)


OPERATIONS = {
    **dict.fromkeys(["open", "open again", "open once more"], open_one),
    "write": lambda: os.write(held(), data()),
    "pwrite": lambda: os.pwrite(held(), data(), size()),
    "writev": lambda: os.writev(held(), [data(), b"", data()]),
    "read": lambda: digest(os.read(held(), size())),
    "pread": lambda: digest(os.pread(held(), size(), size())),
    "seek": lambda: os.lseek(held(), size() - 9, choice.randrange(3)),
    "ftruncate": lambda: os.ftruncate(held(), size()),
    "truncate": lambda: os.truncate(name(), size()),
    "fsync": lambda: os.fsync(held()),
    "fstat": lambda: described(os.fstat(held())),
    "stat": lambda: described(os.stat(name(), follow_symlinks=choice.random() < 0.5)),
    "chmod": lambda: os.chmod(name(), choice.choice([0o700, 0o755])),
    "read whole": read_whole,
    "map": change_mapping,
    "rename": lambda: os.rename(name(), name()),
    "link": link,
    "symlink": lambda: os.symlink(name(), name()),
    "readlink": lambda: os.readlink(name()),
    "unlink": lambda: os.unlink(name()),
    "remove a file": lambda: os.unlink(choice.choice("de")),
    "mkdir": lambda: os.mkdir(choice.choice(["d", "e", "d/e"])),
    "rmdir": lambda: os.rmdir(name()),
    "list": lambda: sorted(os.listdir(choice.choice([".", "d", "e"]))),
}

for step in range(int(sys.argv[3])):
    label = choice.choice(list(OPERATIONS))
    try:
        print(step, label, OPERATIONS[label]())
    except OSError as error:
        print(step, label, errno.errorcode[error.errno])
