"""Stock programs, and every kind of executable, must behave under Ratel as they do natively."""

import functools
import gzip
import http.server
import random
import shlex
import threading

import pytest

generator = random.Random(1)
WORDS = "".join(f"{generator.getrandbits(40):x} {number}\n" for number in range(20_000))
FILES = {
    "words": WORDS,
    "words.copy.gz": gzip.compress(WORDS.encode(), mtime=0),
    "binary": generator.randbytes(3 << 20),
    "tree/a.txt": "a needle\nhay\n",
    "tree/deep/er/b.txt": "hay\nanother needle\n",
    "tree/empty": "",
}

PYTHON_IMPORTS = """
import json, sqlite3, ssl
rows = sqlite3.connect(":memory:").execute("select 6 * 7").fetchall()
print(json.dumps([rows, ssl.OPENSSL_VERSION, ssl.create_default_context().verify_mode]))
"""
SQL = """
create table t(a integer primary key, b);
insert into t select value, hex(value * value) from generate_series(1, 5000);
create index by_b on t(b);
delete from t where a % 3 = 0;
select count(*), max(b) from t;
pragma integrity_check;
"""

COMMANDS = {
    "ls": "ls -lR",
    "cat": "cat words binary",
    "sort": "sort --parallel=1 words",
    "sort-with-temporary-files": "sort --parallel=1 -S 64K -T . -o sorted words",
    "grep": "grep -rc needle tree/deep",
    "sha256sum": "sha256sum words binary",
    "gzip": "gzip words",
    "gunzip": "gzip -d words.copy.gz",
    "bzip2": "bzip2 words",
    "tar": "tar --sort=name -cvf archive.tar tree words",
    "perl": r"""perl -lane '$n{length $F[0]} += $F[1]; END { print "@n{sort keys %n}" }' words""",
    "lua": """lua5.4 -e 'n = 0; for line in io.lines("words") do n = n + #line end; print(n)'""",
    "sqlite3": f"sqlite3 file.db {shlex.quote(SQL)}",
    "sqlite3-wal": f"sqlite3 file.db 'pragma journal_mode = wal' {shlex.quote(SQL)}",
    "busybox-awk": "busybox awk '{ sum += $2 } END { print sum }' words",
    "busybox-cp": "busybox cp -a tree copy",
    "busybox-sh": "busybox sh -c 'for i in 1 2 3; do echo $((i * i)) >> squares; done'",
    "python": "/usr/bin/python3 -c 'print(6*7)'",
    "python-imports": f"/usr/bin/python3 -c {shlex.quote(PYTHON_IMPORTS)}",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_program(name, compare):
    compare(shlex.split(COMMANDS[name]), files=FILES)


def test_failing_program(compare):
    assert "No such file" in compare(["ls", "missing"], status=2).stderr


def test_filter(compare):
    assert compare(["tr", "a-f", "A-F"], stdin=WORDS).stdout == WORDS.upper()


@pytest.fixture
def web_server(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "binary").write_bytes(FILES["binary"])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_curl(compare, web_server):
    result = compare(["curl", "-sSfO", "-w", "%{size_download}", f"{web_server}/binary"])
    assert int(result.stdout) == len(FILES["binary"])


LINKED = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static __thread int calls = 40;

int main(int argc, char **argv)
{
    char *large = memset(malloc(8 << 20), argc, 8 << 20);
    FILE *file = fopen("written", "w");
    fprintf(file, "%s %.3f\n", argv[1], atof(argv[1]) / 3);
    printf("%d %d\n", calls += argc, large[atoi(argv[1])]);
    return fclose(file) + 3;
}
"""


@pytest.mark.parametrize(
    "build",
    [
        "gcc -fPIE -pie",
        "gcc -fno-PIE -no-pie",
        "gcc -static",
        "gcc -static-pie",
        "musl-gcc",
        "musl-gcc -static",
    ],
)
def test_kind_of_executable(build, compile_c, compare):
    compiler, *flags = build.split()
    program = compile_c(LINKED, *flags, compiler=compiler)
    assert compare([program, "1000"], status=3).stdout == "42 2\n"


@pytest.mark.parametrize(
    "files",
    [
        {"script": '#!/bin/sh\necho "$0" "$@"\n'},
        {"script": '#!/usr/bin/perl -l\nprint "$0 @ARGV"\n'},
        {"script": "#! /bin/echo  one  argument \nunread\n"},
        {"script": "#!./inner outer\n", "inner": "#!/bin/echo inner\n"},
    ],
    ids=["sh", "option", "spaces", "nested"],
)
def test_script(files, compare):
    assert "./script a b" in compare(["./script", "a", "b"], files=files).stdout
