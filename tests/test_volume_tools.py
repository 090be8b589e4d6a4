"""`ratel crypt` on a volume, and directories in format 1, which `stored/` has a sample of."""

import fcntl
import itertools
import os
import random
import shutil
import subprocess
import tarfile
import tempfile
import textwrap

import pytest

import harness
from key_server import serving

pytestmark = pytest.mark.simulator

LISTING = """\
- 0400            0 empty
d 0755         4096 folder
- 0644           10 folder/first
d 0700         4096 folder/hollow
"""
CHECK = """
    import stat
    os.chdir("data")
    print(*sorted(os.listdir()), *sorted(os.listdir("folder")), os.readlink("link"))
    print(read("note") + read("link"), os.path.samefile("second", "folder/first"))
    print(
        [
            oct(stat.S_IMODE(os.stat(it).st_mode))
            for it in ["empty", "folder/hollow", "folder/script"]
        ]
    )
    print(
        read("journal") == "n" * 5000, read("holes").replace("\\0", ""), os.stat("pages").st_mtime
    )
    print(open("pages", "rb").read() == bytes(it % 251 for it in range(10000)))
"""
WHOLE = """\
empty folder holes journal link note pages second first hollow script folder/first
from crypt
two names
 True
['0o400', '0o700', '0o750']
True startend 1000000000.0
True
"""


@pytest.fixture
def sample(project):
    with tarfile.open(harness.ROOT / "tests/stored/encrypted-files-1.tar.gz") as archive:
        archive.extractall(project.directory, filter="fully_trusted")


@pytest.fixture
def run_on_sample(project, sample):
    project.succeed("keyserver", "--new")

    def run_on_sample(script, env=None, **keys):
        server = {"address": "127.0.0.1:1", "certificate": "keyserver-certificate.pem"}
        identity = project.sign(
            encrypted=[{"path": "data", "key": "data"} | keys], key_server=server
        )
        with serving(project, {"mrenclave": identity["mrenclave"]}) as options:
            return project.run(script, options=options, env=env)

    return run_on_sample


def crypt(project, verb, *words, key="data.key"):
    return project.command("crypt", verb, "--key", key, *words)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_format_1_is_migrated_when_it_is_first_opened(project, run_on_sample):
    assert crypt(project, "decrypt", "data", "before").status == 0
    for _ in range(2):
        result = run_on_sample(CHECK)
        assert (result.status, result.stdout, result.stderr) == (0, WHOLE, "")
        assert sorted(os.listdir(project / "data")) == ["ratel-000001", "ratel-root"]
    assert crypt(project, "decrypt", "data", "after").status == 0
    assert harness.snapshot(project / "after") == harness.snapshot(project / "before")


def test_format_1_is_read_in_place_if_it_cannot_be_written(project, run_on_sample):
    before = harness.snapshot(project / "data")
    result = run_on_sample(textwrap.dedent(CHECK) + "print(write('note', ''))", read_only=True)
    assert (result.stdout, result.stderr) == (WHOLE + "EROFS\n", "")
    assert harness.snapshot(project / "data") == before
    flip(project / "data/pages", -100)
    assert run_on_sample(CHECK, read_only=True).status == 125


def test_a_file_that_format_1_cannot_read_is_kept_aside(project, run_on_sample):
    flip(project / "data/pages", -100)
    shutil.copy(project / "data/note", project / "data/folder/moved")
    damaged = {name: (project / "data" / name).read_bytes() for name in ["pages", "folder/moved"]}
    result = run_on_sample("print(read('data/pages'), read('data/note'))")
    assert (result.status, result.stdout) == (0, "ENOENT from crypt\n\n")
    assert "file /app/data/pages was changed or damaged" in result.stderr
    assert "file /app/data/folder/moved was written at another path" in result.stderr
    for name, contents in damaged.items():
        assert (project / "data/ratel-unreadable" / name).read_bytes() == contents


def test_migration_refuses_another_top_and_a_name_that_it_needs(project, run_on_sample):
    before = harness.snapshot(project / "data")
    result = run_on_sample("", path="data/folder")
    assert (result.status, "was written at another path" in result.stderr) == (125, True)
    assert crypt(project, "encrypt", "data.key", "data/folder").status == 125
    assert harness.snapshot(project / "data") == before
    (project / "data/note").rename(project / "data/ratel-root")
    assert 'which needs the name "' in run_on_sample("").stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="it changes its user")
@pytest.mark.parametrize("user", [0, 65534])
def test_migration_leaves_the_files_to_their_owner(project, sample, user):
    with tempfile.TemporaryDirectory() as top:
        ratel = shutil.copy(project.ratel, top)
        shutil.copytree(project.directory, top, dirs_exist_ok=True, copy_function=os.rename)
        os.chmod(f"{top}/data/folder", 0o555)
        subprocess.run(["chown", "-R", "65534:65534", top], check=True)
        rekey = [ratel, "crypt", "rekey", "--key", "data.key", "--new-key", "data.key", "data"]
        subprocess.run(rekey, cwd=top, user=user, check=True)
        owners = {it.name: it.stat().st_uid for it in os.scandir(f"{top}/data")}
        assert owners == {"ratel-root": 65534, "ratel-000001": 65534}
        listing = crypt(project, "list", f"{top}/data", key=f"{top}/data.key").stdout
        assert listing.startswith(LISTING.replace("0755", "0555"))


def test_migration_refuses_while_an_old_image_has_the_directory_open(project, run_on_sample):
    before = harness.snapshot(project / "data")
    with (project / "data/note").open("rb"):
        assert f"since process {os.getpid()} has it open" in run_on_sample("").stderr
    directory = os.open(project / "data", os.O_RDONLY)
    fcntl.flock(directory, fcntl.LOCK_SH)
    result = run_on_sample("")
    os.close(directory)
    assert (result.status, "since another run has it open" in result.stderr) == (125, True)
    assert harness.snapshot(project / "data") == before


def test_crypt_reads_both_formats_and_changes_the_key(project, sample):
    listing = crypt(project, "list", "data").stdout
    assert listing.startswith(LISTING)
    assert crypt(project, "check", "data").stdout == "data is whole (format 1)\n"
    keys = ["data.key", "second.key", "third.key"]
    for old, new in itertools.pairwise(keys):
        project.succeed("crypt", "keygen", new)
        assert crypt(project, "rekey", "--new-key", new, "data", key=old).status == 0
        assert crypt(project, "list", "data", key=new).stdout == listing
        assert "another key" in crypt(project, "list", "data", key=old).stderr
    assert "is whole (generation" in crypt(project, "check", "data", key=new).stdout


def test_crypt_saves_what_it_can_of_a_damaged_volume(project):
    files = {f"clear/{it:03}": random.Random(it).randbytes(9000) for it in range(100)}
    project.write(files)
    project.succeed("crypt", "keygen", "data.key")
    assert crypt(project, "encrypt", "clear", "data").status == 0
    flip(project / "data/ratel-000001", 50 * 4096)
    checked = crypt(project, "check", "data")
    name, cause = checked.stdout.removeprefix("data/").split(": ")
    assert (checked.status, cause) == (1, "it was changed or damaged\n")
    assert crypt(project, "decrypt", "data", "out").status == 125
    saved = {f"clear/{it.name}": it.read_bytes() for it in (project / "out").iterdir()}
    left, right = saved.pop(f"clear/{name}.damaged"), files.pop(f"clear/{name}")
    lost = [at for at in range(0, 9000, 4096) if left[at : at + 4096] != right[at : at + 4096]]
    assert (saved, len(left), len(lost)) == (files, 9000, 1)
