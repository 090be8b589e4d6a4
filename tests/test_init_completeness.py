"""`ratel init` writes a manifest that serves beyond the watched run, and on another checkout."""

import json
import os
import shutil
import subprocess

import pytest

import signing

LATER = ["--pass-env", "LATER"]


def test_what_a_later_run_imports_is_there(project):
    project.write({"own.py": "", "package/__init__.py": "", "site/used.py": "", "site/late.py": ""})
    project.write({"site/weights": ""})
    os.truncate(project / "site/weights", 301 << 20)
    script = """
        import used
        if "LATER" in os.environ:
            import bz2, ctypes, late, lzma, own, package, sqlite3, ssl
            import socket, zoneinfo
            print(*sqlite3.connect(":memory:").execute("select 6 * 7"))
            print(zoneinfo.ZoneInfo("Asia/Tokyo"), socket.gethostbyname("localhost"))
            print(len(ssl.create_default_context().get_ca_certs()))
    """
    project.init(script, *LATER, "--env", "PYTHONPATH=site")
    assert "lacks" not in project.sign_as_is().stderr
    later = {"LATER": "", "PYTHONPATH": "site"}
    signed = project.succeed("run", "app.img", env=later)
    assert signed == project.run_anything([signing.PYTHON, "main.py"], env=later).stdout != ""


def chain_of_needs(project):
    """A script, its interpreter, that one's library, and a file behind a link."""
    project.write({"far/word.c": "int word(void) { return 42; }", "elsewhere/text": "linked"})
    main = '#include <stdio.h>\nint word(void); int main(void) { printf("%d\\n", word()); }'
    project.write({"far/main.c": main, "tools/script": "#!/usr/bin/env interpreter\n"})
    (project / "tools/script").chmod(0o755)
    (project / "tools/link").symlink_to("../elsewhere")
    build = """mkdir bin lib; gcc -shared far/word.c -o lib/libword.so
        gcc far/main.c -Llib -lword -Wl,-rpath,'$ORIGIN/../lib' -o bin/interpreter"""
    subprocess.run(["sh", "-ec", build], cwd=project.directory, check=True)


def test_interpreters_libraries_and_links_are_followed(project):
    chain_of_needs(project)
    script = "echo tools/*; [ -z $LATER ] || { tools/script; read x <tools/link/text; echo $x; }"
    search = f"PATH={project / 'bin'}:/usr/bin"
    project.succeed("init", *LATER, "--env", search, "/bin/sh", "-c", script)
    assert project.signed_output(env={"LATER": "1"}).splitlines()[1:] == ["42", "linked"]


def test_sign_names_what_a_manifest_lacks(project):
    chain_of_needs(project)
    lacking = project.sign(trusted=["tools"], environment={"PATH": "/app/bin:/usr/bin"})["missing"]
    assert sorted(lacking) == ["bin/interpreter", "elsewhere", "lib/libword.so"]
    assert '"bin/interpreter" needs "lib/libword.so"' in project.sign_as_is().stderr


def test_a_link_is_not_followed_to_a_secret_of_the_system(project):
    project.write({"d/file": ""})
    (project / "d/link").symlink_to("/etc/shadow")
    _, manifest = project.init("os.listdir('d')")
    assert ("d" in manifest["trusted"], "shadow" in str(manifest)) == (True, False)


def test_two_checkouts_have_one_manifest_and_one_measurement(project, tmp_path):
    project.write({"service/lib/a.py": "", "shared/b.py": "", "service/input": "in"})
    script = "import a, b, sys; print(open(sys.argv[1]).read()); open('../shared/out', 'w')"
    project.write({"service/main.py": script})
    seen = set()
    for name in ["one", "another"]:
        top = shutil.copytree(project.directory, tmp_path / name, copy_function=shutil.copy)
        here = {"cwd": top / "service"}
        search = f"PYTHONPATH={top}/service/lib:../shared"
        command = [signing.PYTHON, top / "service/main.py", top / "service/input"]
        project.succeed("init", "-o", "../ratel.toml", "--env", search, *command, **here)
        assert str(tmp_path) not in (top / "ratel.toml").read_text()
        words = ["sign", "--json", "--key", project.key, "-o", "app.img"]
        seen.add(json.loads(project.succeed(*words, cwd=top))["mrenclave"])
        moved = top.rename(top.with_suffix(".moved"))
        assert project.succeed("run", moved / "app.img") == "in\n"
    assert len(seen) == 1


@pytest.mark.full
def test_a_program_whose_files_name_the_checkout_keeps_that_path(project):
    project.write({"settings": str(project / "input"), "input": "in"})
    result, manifest = project.init("print(read(read('settings')))")
    assert (manifest["directory"], "holds that path" in result.stderr) == (
        str(project.directory),
        True,
    )
    assert project.signed_output() == "in\n"


@pytest.mark.full
def test_the_image_is_as_large_as_the_watched_enclave(project):
    script = (
        "import mmap; print(len(mmap.mmap(-1, 40 << 30, prot=0, flags=mmap.MAP_PRIVATE)) >> 30)"
    )
    result, manifest = project.init(script, "--size", "128G")
    assert (manifest["size"], project.signed_output()) == ("128G", result.stdout)
    (project / "ratel.toml").unlink()
    assert project.init(script)[0].stdout == project.signed_output() == "40\n"


@pytest.mark.full
def test_node_has_its_packages_and_the_machines_counts(project, tool):
    script = """const os = require("os"); require("./used");
        console.log(os.cpus().length, os.totalmem(), process.env.LATER && require("./lib/late"))"""
    project.write({"app.js": script, "used.js": "", "node_modules/late/index.js": "exports.a = 1"})
    project.write({"lib/late.js": "module.exports = require('late')"})
    watched = project.succeed("init", *LATER, tool("node"), "app.js")
    assert "cgroup" not in str(project.manifest())
    assert project.signed_output(env={"LATER": "1"}) == watched.replace("undefined", "{ a: 1 }")


JAVA = """
public class Main {
    public static void main(String[] words) throws Exception {
        Runtime runtime = Runtime.getRuntime();
        System.out.println(runtime.availableProcessors() + " " + runtime.maxMemory());
        if (System.getenv("LATER") != null) {
            var factory = javax.net.ssl.TrustManagerFactory.getInstance("PKIX");
            factory.init((java.security.KeyStore) null);
            var manager = (javax.net.ssl.X509TrustManager) factory.getTrustManagers()[0];
            System.out.println(manager.getAcceptedIssuers().length);
            System.out.println(javax.net.ssl.SSLContext.getDefault().createSSLEngine() != null);
        }
    }
}
"""


@pytest.mark.full
def test_a_jvm_makes_its_first_use_of_tls_only_when_signed(project, tool):
    project.write({"Main.java": JAVA})
    assert project.run_anything([tool("javac"), "Main.java"]).status == 0
    project.succeed("init", *LATER, tool("java"), "Main")
    assert "cgroup" not in str(project.manifest())
    native = project.run_anything([tool("java"), "Main"], env={"LATER": ""})
    assert project.signed_output(env={"LATER": ""}) == native.stdout
