"""`--container`: where an image comes from, what its layers make, and how it is signed."""

import base64
import gzip
import json
import random
import re
import shutil
import subprocess
import tarfile

import pytest

import container_images as images
import harness
from container_images import Layout, busybox, link

LIST = "find /a /b | sort; cat /a/kept /b/hard"
USERS = {"etc/passwd": "app:x:1234:99::/home/app:/bin/sh\n", "etc/group": "staff:x:99:\n"}


@pytest.fixture
def layout(project):
    (project / "scratch").mkdir()
    places = {"XDG_CACHE_HOME": str(project / "cache"), "TMPDIR": str(project / "scratch")}
    project.environment = project.environment | places
    return Layout(project / "image")


def output(project, *words, source="image", **how):
    result = project.command("run", "--container", source, *words, **how)
    assert (result.status, result.stderr) == (0, ""), result
    assert list((project / "scratch").iterdir()) == []
    return result.stdout


def refusal(project, source="image", **how):
    result = project.command("run", "--container", source, "sh", "-c", "echo ran", **how)
    assert (result.status, result.stdout, "help:" in result.stderr) == (125, "", True), result
    return result.stderr


def tool(project, command):
    result = project.run_anything(command.split())
    assert result.status == 0, result
    return result.stdout


@pytest.mark.parametrize("packing", images.PACKINGS)
def test_layers_and_whiteouts_apply(project, layout, packing):
    lower = {"a/kept": "old", "a/gone": "", "a/tree/leaf": "", "b/hidden": "", "a/turns": ""}
    upper = {"a/kept": "new\n", "a/.wh.gone": "", "a/.wh.tree": "", "a/turns/inner": ""}
    upper = {"a/turns": None} | upper | {"b/hard": link("a/kept", tarfile.LNKTYPE)}
    layout.tag(v1=layout.image(busybox() | lower, upper | {"b/.wh..wh..opq": ""}, packing=packing))
    expected = "/a /a/kept /a/turns /a/turns/inner /b /b/hard new new"
    assert output(project, "sh", "-c", LIST).split() == expected.split()


@pytest.mark.parametrize("seed", range(4))
def test_random_layers_give_what_umoci_gives(project, layout, seed):
    rng, layers = random.Random(seed), [busybox() | {"a": None, "b": None}]
    for number in range(5):
        layer = {}
        for folder in rng.sample(["a/x", "a/y", "b/x", "b/z"], 3):
            top, name = folder.split("/")
            layer |= rng.choice(
                [
                    {folder: f"{number}\n"},
                    {f"{top}/.wh.{name}": ""},
                    {folder: None, f"{folder}/{rng.randrange(3)}": f"{number}\n"},
                    {folder: None, f"{folder}/.wh..wh..opq": "", f"{folder}/new": "new\n"},
                ]
            )
        layers.append(layer)
    layout.tag(v1=layout.image(*layers))
    tool(project, "umoci raw unpack --rootless --image image:v1 theirs")
    script = "for it in $(find a b | sort); do echo $it; [ -d $it ] || cat $it; done"
    theirs = project.run_anything(["sh", "-c", script], cwd=project / "theirs").stdout
    assert output(project, "sh", "-c", script) == theirs != ""


def test_the_configuration_is_honoured(project, layout):
    script = 'echo "$0" "$PWD" "$HOME" "$A" "${LC_ALL-unset}" $(id -u) $(id -g)'
    config = {"Entrypoint": ["sh", "-c", script], "Cmd": ["usual"], "Env": ["A=a b"]}
    layout.tag(v1=layout.image(busybox() | USERS, WorkingDir="/new", User="app", **config))
    assert output(project) == "usual /new /home/app a b unset 1234 99\n"
    assert output(project, "--env", "A=c", "--", "-x").startswith("-x /new /home/app c ")
    assert output(project, "--entrypoint", "cat", "/etc/group") == USERS["etc/group"]
    assert project.command("run", "--container", "image", "--entrypoint", "no").status == 127


def test_a_run_leaves_nothing_for_the_next(project, layout):
    layout.tag(v1=layout.image(busybox() | {"file": "first\n"}))
    for _ in range(2):
        assert output(project, "sh", "-c", "cat /file; echo second > /file") == "first\n"


def test_the_variant_for_amd64_is_chosen(project, layout):
    both = [layout.image(busybox() | {"it": it}, architecture=it) for it in ("arm64", "amd64")]
    index = layout.blob("index.v1+json", {"schemaVersion": 2, "manifests": both})
    layout.tag(both=index, other=layout.image(busybox() | {"it": "other"}))
    assert output(project, "cat", "/it", source="image:both") == "amd64"
    assert "several images: both, other" in refusal(project)
    layout.tag(arm=both[0])
    assert "amd64" in refusal(project)


@pytest.mark.parametrize("form", ["oci-archive", "docker-archive"])
def test_an_archive_may_be_compressed(project, layout, form):
    layout.tag(v1=layout.image(busybox(), {"it": "found"}))
    tool(project, f"skopeo --insecure-policy copy oci:image:v1 {form}:saved.tar:app:1")
    project.write({"saved.tgz": gzip.compress((project / "saved.tar").read_bytes(), 1)})
    for source in ("saved.tar", "saved.tgz"):
        shutil.rmtree(project / "cache", ignore_errors=True)
        assert output(project, "cat", "/it", source=source) == "found"


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
def test_every_digest_is_checked(project, layout, part):
    layout.tag(v1=layout.image(busybox(), {"it": "true"}, packing="", Env=["A=true"]))
    blob = layout.path_of(layout.layers[1] if part == "layer" else getattr(layout, part))
    blob.write_bytes(re.sub(b"true|size", b"evil", blob.read_bytes(), count=1))
    assert "should have the digest" in refusal(project)


def test_a_changed_cache_is_not_believed(project, layout):
    layout.tag(v1=layout.image(busybox(), {"it": "true"}))
    assert output(project, "cat", "/it") == "true"
    for kept in (project / "cache/ratel/containers").iterdir():
        kept.write_bytes(kept.read_bytes().replace(b"true", b"evil"))
    assert output(project, "cat", "/it") == "true"


def test_no_entry_leaves_the_folder(project, layout):
    project.write({"outside/victim": "whole"})
    outside, upwards = project / "outside", "../" * 20 + str(project / "outside")
    cases = [
        {f"{upwards}/new": "x"},
        {f"{outside}/victim": "x"},
        {"way": link(outside), "way/victim": "x"},
        {"way": link(upwards), "way/.wh.victim": "", "way/.wh..wh..opq": ""},
        {"hard": link(f"{upwards}/victim", tarfile.LNKTYPE)},
        {"etc": link(outside), "soft": link(outside / "victim")},
        {".wh...": "", ".wh..": ""},
    ]
    before = harness.snapshot(outside)
    for case in cases:
        layout.tag(v1=layout.image(busybox(), case, {"soft": "x"}))
        result = project.command("run", "--container", "image", "sh", "-c", "echo x > /hard")
        assert (result.status in (0, 125), harness.snapshot(outside)) == (True, before), case


def test_a_layer_may_end_without_padding(project, layout):
    layout.tag(v1=layout.image(busybox(), images.tar({"it": "last"})[:516]))
    assert output(project, "cat", "/it") == "last"


def test_a_huge_archive_is_refused_by_its_header(project, layout):
    header = tarfile.TarInfo("huge")
    header.size = 33 << 30
    layout.tag(v1=layout.image(header.tobuf(tarfile.GNU_FORMAT)))
    assert "more than 32 GiB" in refusal(project)


def test_a_registry_gets_dockers_credentials(project, layout):
    layout.tag(v1=layout.image(busybox(), {"it": "pulled"}, Cmd=["cat", "/it"]))
    address = f"127.0.0.1:{harness.free_port()}"
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(project / "stored")}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "test", "path": str(project / "users")}},
    }
    login = {"auths": {address: {"auth": base64.b64encode(b"user:word").decode()}}}
    project.write({"registry.yml": json.dumps(settings), "docker/config.json": json.dumps(login)})
    project.write({"users": tool(project, "htpasswd -Bbn user word")})
    source, env = f"{address}/team/app:v1", {"DOCKER_CONFIG": str(project / "docker")}
    with project.start(["docker-registry", "serve", "registry.yml"]) as registry:
        try:
            assert any("listening on" in line for line in registry.stderr)
            push = "skopeo --insecure-policy copy --dest-tls-verify=false --dest-creds user:word"
            tool(project, f"{push} oci:image:v1 docker://{source}")
            assert "docker login" in refusal(project, source)
            assert output(project, source=source, env=env) == "pulled"
            project.succeed("init", "--container", source, env=env)
        finally:
            registry.kill()
    assert project.signed_output() == "pulled", "what is pinned and cached needs no registry"


def test_the_same_source_gives_the_same_bytes(project, layout):
    script = "cat /it; echo $A $PWD $(id -u); echo a secret >> /data/log; cat /data/log"
    config = {"Cmd": ["sh", "-c", script], "Env": ["A=a"], "WorkingDir": "/bin", "User": "app"}
    layout.tag(v1=layout.image(busybox() | USERS, {"it": "it\n", "data": None}, **config))
    pinned, archives = layout.manifest["digest"], []
    shutil.copytree(project / "image", project / "another/place/image")
    for folder, mask in ((project.directory, 0o22), (project / "another/place", 0o77)):
        how = {"cwd": folder, "umask": mask, "env": {"XDG_CACHE_HOME": str(folder / "cache")}}
        project.succeed("init", "--container", "image", "--encrypt", "/data", **how)
        # Each new manifest is another product.
        manifest = folder / "ratel.toml"
        manifest.write_text(re.sub(r"product_id = \d+", "product_id = 1", manifest.read_text()))
        sign = ["sign", "--json", "--key", project.key, "--container-output", "out.tar"]
        mrenclave = json.loads(project.succeed(*sign, **how))["mrenclave"]
        archives.append(images.digest((folder / "out.tar").read_bytes()))
    assert (archives[0], project.manifest()["container"]["digest"]) == (archives[1], pinned)
    labels = json.loads(tool(project, "skopeo inspect oci-archive:out.tar"))["Labels"]
    assert labels["ratel.mrenclave"] == mrenclave

    layout.tag(v1=layout.image(busybox(), {"it": "the tag has moved\n"}))
    (project / "containers").rename(project / "lost")
    for runs in (1, 2):
        project.sign_as_is()
        assert project.succeed("run", "app.img") == "it\na /bin 1234\n" + "a secret\n" * runs
    stored = [it.read_bytes() for it in (project / "volumes/data").iterdir()]
    assert (len(stored) > 0, b"secret" in b"".join(stored)) == (True, False)


def test_signing_replaces_only_its_own_archive(project, layout):
    layout.tag(v1=layout.image(busybox(), Cmd=["id"]))
    tool(project, "tar -cf source.tar -C image .")
    project.succeed("init", "--container", "source.tar")
    sign = ["sign", "--key", project.key, "--container-output"]
    statuses = [project.command(*sign, it).status for it in ("out.tar", "out.tar", "source.tar")]
    assert statuses == [0, 0, 125]


@pytest.mark.usefixtures("in_namespaces")
def test_a_container_runtime_runs_the_result(project, layout):
    script = "echo run >> /data/log; cat /data/log /it | sort"
    files = busybox() | {"it": "it\n", "data": None}
    layout.tag(v1=layout.image(files, Cmd=["sh", "-c", script], User="1234:99"))
    project.succeed("init", "--container", "image", "--encrypt", "/data")
    project.succeed("sign", "--key", project.key, "--container-output", "out.tar")
    (project / "volume").mkdir()
    variables = {"RATEL_BACKEND": project.environment["RATEL_BACKEND"]}
    command = images.bundle(
        project, "out.tar", variables, {"/app/volumes/data": project / "volume"}
    )
    for runs in (1, 2):
        result = project.run_anything(command, stdin=subprocess.DEVNULL)
        assert (result.status, result.stdout) == (0, "it\n" + "run\n" * runs), result
    [trusted] = project.directory.glob("bundle/rootfs/app/containers/*/it")
    trusted.write_text("no\n")
    assert project.run_anything(command).status == 125


@pytest.mark.parametrize("name", ["keyserver-key.pem", "shop.key", ".env"])
def test_a_secret_in_a_trusted_folder_is_not_shipped(project, name):
    text = project.key.read_text() if name.endswith(".pem") else "0" * 64
    project.write({f"folder/{name}": text, name: "another file of that name, which is listed"})
    sign = ["sign", "--key", project.key, "--container-output", "out.tar"]
    project.write_manifest(program="/bin/busybox", trusted=["/bin/busybox", "folder", name])
    result = project.command(*sign)
    assert (result.status, name in result.stderr, (project / "out.tar").exists()) == (
        125,
        True,
        False,
    )
    project.write_manifest(program="/bin/busybox", trusted=["/bin/busybox", f"folder/{name}"])
    project.succeed(*sign)


def test_only_ratels_own_leftovers_are_removed(project, layout):
    layout.tag(v1=layout.image(busybox()))
    project.write({"scratch/ratel-container-mine/root/notes": "mine"})
    wait = ["sh", "-c", "echo up; read line"]
    with project.start([project.ratel, "run", "--container", "image", *wait]) as killed:
        assert killed.stdout.readline() == "up\n"
        killed.kill()
    project.succeed("run", "--container", "image", "id")
    assert [it.name for it in (project / "scratch").iterdir()] == ["ratel-container-mine"]


def test_a_killed_sign_leaves_no_half_of_a_volume(project, layout):
    files = {f"db/{number}": "" for number in range(3000)}
    layout.tag(v1=layout.image(busybox() | files, Cmd=["find", "/db", "-type", "f"]))
    project.succeed("init", "--container", "image", "--plain", "/db")
    with project.start([project.ratel, "sign", "--key", project.key, "-o", "app.img"]) as sign:
        places = [project / f"volumes/{it}db/1" for it in ("", ".unfinished/volumes/")]
        harness.wait_until(lambda: any(it.exists() for it in places))
        sign.kill()
    assert len(project.signed_output().split()) == len(files)


def test_an_update_takes_the_hosts_names_too(project, layout):
    layout.tag(v1=layout.image(busybox()))
    for command in (["id"], ["cat", "/etc/hosts"]):
        project.succeed("init", "--container", "image", "--", *command)
    assert project.manifest()["hosts"] is True
