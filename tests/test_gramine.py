"""`ratel init --from-gramine`, and Gramine's files in the hands of other commands."""

import hashlib
import json

import pytest

TEMPLATE = """\
# A shell that reads, writes and starts a child.
libos.entrypoint = "{{ shell }}"
loader.argv = ["dash", "job.sh"]
loader.env.LD_LIBRARY_PATH = "/lib:{{ arch_libdir }}"
loader.env.PATH = "/usr/bin"
loader.env.GUEST = { passthrough = true }
fs.mounts = [
  { path = "/lib", uri = "file:{{ gramine.runtimedir() }}" },
  {% for folder in [arch_libdir, "/usr/bin"] %}
  { path = "{{ folder }}", uri = "file:{{ folder }}" },
  {% endfor %}
  { path = "/settings", uri = "file:conf" },
  { path = "/vault", uri = "file:vault", type = "encrypted", key_name = "_sgx_mrsigner" },
  { path = "/scratch", type = "tmpfs" },
]
sgx.isvsvn = 3
sgx.trusted_files = [
  "file:{{ gramine.runtimedir() }}/", "file:{{ shell }}", "file:/usr/bin/cat",
  "file:job.sh", "file:conf/",
]
sgx.allowed_files = ["file:out"]
"""
JOB = """echo "$GUEST" > /scratch/name; echo a secret > /vault/file; echo done > out/log
cat /settings/greeting /scratch/name /vault/file; cat unlisted 2> /dev/null || echo denied"""
CONVERT = ["init", "--from-gramine", "app.template", "-D", "shell=/usr/bin/dash"]


@pytest.fixture
def convert(project):
    project.write({"job.sh": JOB, "conf/greeting": "hello\n", "out/log": "", "unlisted": "x"})
    (project / "vault").mkdir()

    def convert(text=TEMPLATE):
        project.write({"app.template": text})
        return project.command(*CONVERT, "--force")

    return convert


def test_a_template_runs_at_the_first_try(project, convert):
    assert convert().status == 0
    assert project.signed_output(env={"GUEST": "you"}) == "hello\nyou\na secret\ndenied\n"
    assert ((project / "out/log").read_text(), project.manifest()["security_version"]) == (
        "done\n",
        3,
    )
    assert not any(b"secret" in it.read_bytes() for it in (project / "vault").iterdir())
    project.write({"conf/greeting": "other\n"})
    assert project.command("run", "app.img").status == 125


def test_the_file_may_be_as_people_save_it(project, convert):
    manifests = []
    for text in (TEMPLATE, "\ufeff" + TEMPLATE.replace("\n", "\r\n\r\n")):
        assert convert(text).status == 0
        manifests.append(project.manifest())
    assert manifests[0] == manifests[1]


@pytest.mark.parametrize(
    ("line", "remark"),
    [
        ("sys.disallow_subprocesses = true", "weaker than under Gramine"),
        ('sgx.cpu_features.avx = "required"', "weaker than under Gramine"),
        ("loader.insecure__use_host_env = true", "not carried over"),
        ("sgx.max_threads = 4", "not carried over"),
        ("sgx.of_the_future = 1", "does not know it"),
    ],
)
def test_each_key_that_is_left_out_is_named(line, remark, project, convert):
    for text in (convert(TEMPLATE + line).stderr, (project / "ratel.toml").read_text()):
        assert any(line.split()[0] in it and remark in it for it in text.splitlines()), text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("= 3", "= {{ version }}", "-D version=VALUE"),
        ("= 3", '= "three"', "`sgx.isvsvn` is wrong"),
        ("file:job.sh", "file:out/missing", "lies in an allowed folder"),
        ("tmpfs", "nfs", "unknown type"),
        ('"file:job.sh"', '{ uri = "file:job.sh", sha256 = "00" }', "does not have the `sha256`"),
    ],
)
def test_bad_input_is_named(old, new, cause, project, convert):
    result = convert(TEMPLATE.replace(old, new))
    assert (result.status, cause in result.stderr, project.manifest()) == (125, True, None), result


def test_what_is_no_longer_pinned_or_trusted_gets_a_warning(project, convert):
    pinned = f'{{ uri = "file:job.sh", sha256 = "{hashlib.sha256(JOB.encode()).hexdigest()}" }}'
    text = TEMPLATE.replace('"file:job.sh"', f'{pinned}, "file:/etc/passwd"')
    warnings = [it for it in convert(text).stderr.splitlines() if "weaker than" in it]
    assert [("`sha256`" in it, "/etc/passwd" in it) for it in warnings] == [
        (True, False),
        (False, True),
    ]


def test_a_provisioned_key_never_becomes_a_sealing_one(project, convert):
    convert(TEMPLATE.replace("_sgx_mrsigner", "mrsigner"))
    assert project.manifest()["encrypted"][0]["key"] == "provisioned-mrsigner"


def test_other_commands_say_what_a_file_is(project, convert):
    convert()
    header = bytes.fromhex("06000000e10000000000010000000000")
    sigstruct = header.ljust(960, b"\0") + b"\xab" * 32 + bytes(32) + b"\7\0\3\0"
    project.write({"app.sig": sigstruct.ljust(1808, b"\0")})
    report = json.loads(project.succeed("measure", "--json", "app.sig"))
    assert (report["mrenclave"], report["product_id"], report["security_version"]) == (
        "ab" * 32,
        7,
        3,
    )
    assert "is a SIGSTRUCT" in project.command("sign", "app.sig", "-o", "it").stderr
    for words in (["sign", "-o", "it"], ["measure"]):
        assert "--from-gramine app.template" in project.command(*words, "app.template").stderr
