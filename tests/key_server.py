"""Runs `ratel keyserver` in a project's folder."""

import contextlib
import http.client

import signing


def rules_text(release, **keys):
    rules = {"private_key": "keyserver-key.pem", "keys": {"data": "data.key"}}
    rules["release"] = [{"keys": ["data"], "allow_simulated": True} | release]
    return signing.manifest_text(rules | keys)


@contextlib.contextmanager
def running_server(project, stdin="", listen="127.0.0.1:0", options=()):
    """Gives the process, and the options with which an image reaches it."""
    with project.start([project.ratel, "keyserver", "--listen", listen, *options]) as server:
        try:
            server.stdin.write(stdin)
            server.stdin.close()
            first = server.stderr.readline()
            assert "listening on" in first, first + server.stderr.read()
            yield server, ["--key-server", first.split()[-1]]
        finally:
            server.kill()


@contextlib.contextmanager
def serving(project, release, **keys):
    project.write({"keyserver.toml": rules_text(release, **keys)})
    with running_server(project) as (_, options):
        yield options


def health(address, path="/health"):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status
