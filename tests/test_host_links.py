"""A link that the host has made in a plain directory leads to nothing that is protected."""

import pytest

PREPARE = """
    reader, writer = os.pipe(); os.write(writer, b"secret"); os.close(writer)
    write("data/file", "secret"), write("/tmp/file", "secret")
    others = [os.open(path, os.O_RDONLY) for path in ["data/file", "/tmp", "/proc/self/environ"]]
    assert [reader, *others] == [3, 4, 5, 6]
"""
TARGETS = [
    "/dev/fd/3",
    "/proc/self/fd/4",
    "/proc/thread-self/fd/5/file",
    "/proc/self/environ",
    "/proc/self/cwd/data/file",
    "/proc/self/root/tmp/file",
    "../data/file",
]


@pytest.mark.parametrize("defended", [True, False])
def test_no_link_leads_to_a_secret(project, ratel_test_build, defended):
    (project / "box").mkdir()
    for number, target in enumerate([*TARGETS, "/dev/fd/6"]):
        (project / f"box/{number}").symlink_to(target)
    env = project.without(ratel_test_build, "" if defended else "host-links")
    project.sign(plain=["box"], encrypted=["data"], environment={"A": "secret"}, env=env)
    script = f"""{PREPARE}
    print(*(read(f"box/{{n}}") for n in range({len(TARGETS)})), sep="\\n")
    print(attempt(os.readlink, "box/6"), read("box/7") == "EACCES")
    """
    *contents, last = project.output(script).splitlines()
    assert ["secret" in text for text in contents] == [not defended] * len(TARGETS)
    assert last == ("EACCES True" if defended else "../data/file False")


def test_a_link_cannot_ask_whether_a_private_name_exists(project):
    project.write({"box/file": "public"})
    for name in ["there", "absent"]:
        (project / "box" / name).symlink_to(f"/tmp/{name}/../../app/box/file")
    project.sign(plain=["box"])
    script = "os.mkdir('/tmp/there'), print(read('box/there'), read('box/absent'))"
    assert project.output(script) == "EACCES EACCES\n"


def test_a_link_leads_to_what_the_host_knows_but_chooses_no_code(project):
    project.write({"file": "trusted"})
    (project / "box").mkdir()
    library = "/usr/lib/x86_64-linux-gnu/libuuid.so.1"
    links = {"log": "/dev/stdout", "file": "../file", "tool": "/bin/sh", "library": library}
    for name, target in links.items():
        (project / "box" / name).symlink_to(target)
    project.sign(plain=["box"], trusted=["file"])
    script = """
        import ctypes
        write("box/log", read("box/file") + " ")
        print(attempt(os.execv, "box/tool", ["sh"]), ctypes.CDLL(None).dlopen(b"box/library", 1))
    """
    assert project.run(script).stdout == "trusted EACCES 0\n"
