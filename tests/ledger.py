"""A service with one number in an encrypted directory, and the key servers that keep its root.

Its manifest and the server's file come from Ratel's commands alone.
"""

import contextlib
import json
import shutil

import harness
from key_server import running_server

# It answers each line with the balance. After "fork", its volume is the coordinator's.
SCRIPT = """
    os.makedirs("data", exist_ok=True)
    file = os.open("data/balance", os.O_RDWR | os.O_CREAT)
    balance = int(os.read(file, 20) or 0)
    print(balance, flush=True)
    for line in sys.stdin:
        if line == "fork\\n":
            os.waitpid(os.fork() or os._exit(0), 0)
        else:
            balance += 1
            os.pwrite(file, b"%20d" % balance, 0)
            line == "add\\n" and os.fsync(file)
        print(balance, flush=True)
"""
VOLUME = "bank/data"


class Ledger:
    def __init__(self, project, stack):
        self.project, self.stack = project, stack
        self.addresses = [f"127.0.0.1:{harness.free_port()}" for _ in range(2)]
        project.succeed("keyserver", "--new")
        options = [f"--key-server={address}" for address in self.addresses]
        options += ["--key-server-certificate=keyserver-certificate.pem", "--encrypt=data=bank"]
        result, _ = project.init(SCRIPT, *options, stdin="add\nfork\n")
        assert result.status == 0, result
        self.report = project.sign_as_is().stdout
        self.owner("release", "app.img", "--allow-simulated")

    def owner(self, *words):
        return self.project.succeed("keyserver", *words)

    def records(self):
        return {it["name"]: it for it in json.loads(self.owner("volumes", "--json"))["volumes"]}

    def edit(self, name, old, new):
        text = (self.project / name).read_text()
        assert old in text, text
        self.project.write({name: text.replace(old, new, 1)})

    def sign_with(self, old, new, image="app.img"):
        self.edit("ratel.toml", old, new)
        return self.project.succeed("sign", "--force", "--key", self.project.key, "-o", image)

    def serve(self, number=0, *options):
        server = running_server(self.project, listen=self.addresses[number], options=options)
        return self.stack.enter_context(server)[0]

    def start(self, *options):
        run = self.stack.enter_context(
            self.project.start([self.project.ratel, "run", *options, "app.img"])
        )
        self.stack.callback(run.kill)
        run.balance = answer(run)
        assert run.balance is not None, run.stderr.read()
        return run

    def run(self, *options, adds=0, image="app.img"):
        """Gives the balance at the start."""
        result = self.project.command("run", *options, image, stdin="add\n" * adds)
        assert (result.status, result.stderr) == (0, ""), result
        return int(result.stdout.split()[0])

    def refusal(self, *options, image="app.img"):
        result = self.project.command("run", *options, image)
        assert (result.status, result.stdout) == (125, ""), result
        return result.stderr

    def copy(self, source, destination):
        shutil.rmtree(self.project / destination, ignore_errors=True)
        shutil.copytree(self.project / source, self.project / destination)


def tell(run, word):
    with contextlib.suppress(BrokenPipeError):
        print(word, file=run.stdin, flush=True)


def answer(run):
    line = run.stdout.readline()
    return int(line) if line else None


def ask(run, word):
    tell(run, word)
    return answer(run)


def finish(run):
    """Gives its status, and what Ratel has said."""
    run.stdin.close()
    return run.wait(harness.TIMEOUT_SECONDS), run.stderr.read()


def kill(process):
    process.kill()
    process.wait()
