"""Container images for the tests, and a container runtime to run them."""

import gzip
import hashlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

MEDIA = "application/vnd.oci.image"
PACKINGS = {
    "": lambda data: data,
    "+gzip": gzip.compress,
    # In two frames, as tools that pull a part of a layer write it.
    "+zstd": lambda data: b"".join(
        subprocess.run(["zstd"], input=part, capture_output=True, check=True).stdout
        for part in (data[:700], data[700:])
    ),
}
# crun refuses a machine that has both versions of cgroups, so it gets mounts of its own.
RUNTIME = """mount -t tmpfs none /sys/fs/cgroup
exec crun --root "$PWD/state" --cgroup-manager=disabled run --no-new-keyring --bundle "$0" app"""


def tar(entries):
    """An entry is a file's contents, None for a directory, or a dictionary of a header's fields."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, entry in entries.items():
            header, contents = tarfile.TarInfo(name), b""
            header.mode = 0o755
            if entry is None:
                header.type = tarfile.DIRTYPE
            elif isinstance(entry, dict):
                for field, value in entry.items():
                    setattr(header, field, value)
            else:
                contents = entry.encode() if isinstance(entry, str) else entry
                header.size = len(contents)
            archive.addfile(header, io.BytesIO(contents))
    return data.getvalue()


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": str(target)}


def busybox():
    tools = {f"bin/{name}": link("busybox") for name in ("sh", "cat", "find", "id", "sort")}
    return {"bin/busybox": Path("/bin/busybox").read_bytes(), "tmp": None} | tools


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Layout:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs/sha256").mkdir(parents=True)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def path_of(self, descriptor):
        return self.folder / "blobs" / descriptor["digest"].replace(":", "/")

    def blob(self, kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        descriptor = {"mediaType": f"{MEDIA}.{kind}", "digest": digest(data), "size": len(data)}
        self.path_of(descriptor).write_bytes(data)
        return descriptor

    def image(self, *layers, packing="+gzip", architecture="amd64", **config):
        tars = [it if isinstance(it, bytes) else tar(it) for it in layers]
        platform = {"architecture": architecture, "os": "linux"}
        files = {"type": "layers", "diff_ids": list(map(digest, tars))}
        self.layers = [self.blob(f"layer.v1.tar{packing}", PACKINGS[packing](it)) for it in tars]
        self.config = self.blob("config.v1+json", platform | {"config": config, "rootfs": files})
        manifest = {"schemaVersion": 2, "config": self.config, "layers": self.layers}
        manifest["mediaType"] = f"{MEDIA}.manifest.v1+json"
        self.manifest = self.blob("manifest.v1+json", manifest)
        return self.manifest | {"platform": platform}

    def tag(self, **images):
        named = [
            it | {"annotations": {"org.opencontainers.image.ref.name": name}}
            for name, it in images.items()
        ]
        index = {"schemaVersion": 2, "manifests": named}
        (self.folder / "index.json").write_text(json.dumps(index))


def bundle(project, archive, variables, volumes):
    """Unpacks an archive with umoci. Gives the command that runs it with a read-only root."""
    (project / "unpacked").mkdir()
    for step in (
        f"tar -xf {archive} -C unpacked",
        "umoci unpack --rootless --image unpacked bundle",
    ):
        result = project.run_anything(step.split())
        assert result.status == 0, result
    config = json.loads((project / "bundle/config.json").read_text())
    config["process"]["terminal"], config["root"]["readonly"] = False, True
    config["process"]["env"] += [f"{name}={value}" for name, value in variables.items()]
    # Without root, the namespace has one user, and that is the image's.
    for field, key in (("uidMappings", "uid"), ("gidMappings", "gid")):
        inside = config["process"]["user"][key]
        config["linux"][field] = [{"containerID": inside, "hostID": 0, "size": 1}]
    unwanted = {"/sys", "/sys/fs/cgroup", "/etc/resolv.conf", *volumes}
    config["mounts"] = [it for it in config["mounts"] if it["destination"] not in unwanted]
    devices = {it: it for it in ["/dev/sgx_enclave"] if Path(it).exists()}
    for inside, source in (volumes | devices).items():
        mount = {"destination": inside, "source": str(source), "type": "bind", "options": ["bind"]}
        config["mounts"].append(mount)
    (project / "bundle/config.json").write_text(json.dumps(config))
    return ["unshare", "--map-root-user", "--mount", "sh", "-ec", RUNTIME, "bundle"]
