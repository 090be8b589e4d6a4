"""Builds Linux's own SGX driver, unmodified, as a library that a program can preload.

The driver, its vDSO entry and its selftests come from Debian's source package. The C files here
stand in for the rest of the kernel, and the simulator for the CPU. It reads these variables:

SGX_DEVICE    A file that is opened in place of /dev/sgx_enclave, so that its rights count.
SGX_VDSO      The vDSO. Without this the process seems to have none.
SGX_VERSION   1 for a CPU without SGX2.
SGX_DRIVER    "simulator" for the simulator's driver, in place of Linux's.
SGX_RESTARTS  A signal seems to restart the driver's ioctl at every Nth page.
"""

import os
import re
from pathlib import Path

import harness

HERE = Path(__file__).parent
ARCHIVE = Path("/usr/src/linux-source-6.12.tar.xz")
DRIVER = "arch/x86/kernel/cpu/sgx"
SELFTESTS = "tools/testing/selftests/sgx"
MEMBERS = [
    DRIVER,
    "arch/x86/entry/vdso/extable.h",
    "arch/x86/entry/vdso/vsgx.S",
    "arch/x86/include/asm/enclu.h",
    "arch/x86/include/asm/sgx.h",
    "arch/x86/include/uapi/asm/sgx.h",
    SELFTESTS,
    "tools/include",
    "tools/testing/selftests/kselftest*.h",
]


def succeed(*argv, **how):
    result = harness.execute(argv, os.environ, timeout=1200, **how)
    assert result.status == 0, result
    return result.stdout


def unpacked_source():
    """Unpacking takes a while, so the files are kept for as long as the package stays the same."""
    source = harness.TARGET / "linux-sgx" / str(ARCHIVE.stat().st_mtime_ns)
    if not (source / "complete").exists():
        source.mkdir(parents=True, exist_ok=True)
        members = [f"*/{member}" for member in MEMBERS]
        succeed("tar", "-xf", ARCHIVE, "--strip-components=1", "--wildcards", *members, cwd=source)
        (source / "complete").touch()
    return source


def empty_headers(sources, directory):
    """kernel.h has all that the driver needs of these."""
    for source in sources:
        for name in re.findall(r"^#include <(.*)>", source.read_text(), re.M):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).touch()
    return directory


def build(directory):
    """Gives the variables for a program that is to have the device."""
    library, vdso, device = (directory / name for name in ["sgx.so", "vdso.so", "sgx_enclave"])
    variables = {"LD_PRELOAD": library, "SGX_VDSO": vdso, "SGX_DEVICE": device}
    if not device.exists():
        source = unpacked_source()
        driver, entry = source / DRIVER, source / "arch/x86/entry/vdso/vsgx.S"
        include = source / "arch/x86/include"
        used = [*driver.glob("*.[ch]"), entry, include / "asm/sgx.h"]
        paths = ["-I", include, "-idirafter", empty_headers(used, directory / "include")]

        layout = "-Wl,--hash-style=both,-z,noseparate-code,-z,noexecstack"
        link = ["-shared", "-nostdlib", layout, "-o", vdso]
        succeed("gcc", *paths, "-include", HERE / "vdso.h", entry, *link)

        flags = ["-O2", "-g", "-fPIC", "-D_GNU_SOURCE", "-fno-strict-aliasing", *paths]
        first = [HERE / "kernel.h", driver / "encls.h", HERE / "leaves.h"]
        first = [word for header in first for word in ["-include", header]]
        theirs = [driver / name for name in ["driver.c", "encl.c", "ioctl.c"]]
        succeed("gcc", *flags, "-Werror", *first, "-c", *theirs, cwd=directory)

        # Were it built with the command, that would get its features.
        cargo = ["cargo", "build", "--locked", "--release", "--package", "ratel-simulated-cpu"]
        succeed(*cargo, cwd=harness.ROOT)
        cpu = directory / "cpu.so"
        cpu.write_bytes((harness.TARGET / "release/libratel_simulated_cpu.so").read_bytes())
        ours = [*HERE.glob("*.c"), "-Wall", "-Wextra", "-Werror", "-isystem", driver]
        link = ["-ftls-model=initial-exec", "-shared", "-Wl,-z,defs,-z,now", "-o", library]
        succeed("gcc", *flags, *ours, *directory.glob("*.o"), cpu, *link)
        device.touch(mode=0o600)
    return {name: str(path) for name, path in variables.items()}


def build_selftests(directory):
    """As their Makefile does, which needs more of the kernel's tree."""
    source = unpacked_source()
    tests, include = source / SELFTESTS, ["-D_GNU_SOURCE", "-I", source / "tools/include"]
    host = ["main.c", "load.c", "sigstruct.c", "call.S", "sign_key.S", "-z", "noexecstack"]
    succeed("gcc", *include, *host, "-lcrypto", "-o", directory / "test_sgx", cwd=tests)
    flags = ["-static-pie", "-nostdlib", "-ffreestanding", "-fPIE", "-fno-stack-protector"]
    enclave = ["test_encl.c", "test_encl_bootstrap.S", "-Wl,-T,test_encl.lds,--build-id=none"]
    succeed("gcc", *include, *flags, *enclave, "-o", directory / "test_encl.elf", cwd=tests)
    return directory / "test_sgx"


def rule_tests():
    """The executable of `driver/tests/simulator`."""
    crates = ["--workspace", "--exclude=ratel-runtime", "--exclude=ratel-monitors"]
    cargo = ["cargo", "test", "--locked", *crates, "--tests", "--no-run", "--message-format=json"]
    return re.search(r'"executable":"([^"]*/simulator-\w+)"', succeed(*cargo, cwd=harness.ROOT))[1]
