"""What a large policy and a channel cost."""

import json
from dataclasses import replace

from groups import defences, manifests, servers
from groups.operations import KIB, in_units
from measuring import Launcher, Measure, repeated
from results import WITH, WITHOUT
from rounds import Row
from scratch import Scratch, output_of

POLICY, CHANNEL = "1,000 rules and receipts", "Channel"
WEB_SERVER = "nginx, saturated: a request"
RECORD_SIZE = 64 * KIB


def policy_text(scratch: Scratch) -> str:
    def unused(count: int, form: str) -> list[str]:
        return [form.format(number) for number in range(count)]

    own = [f"{scratch.directory}/**", "/app/**", "/var/tmp/**", "/dev/**"]
    lists = {
        "files.read": [
            *own,
            "/usr/**",
            "/etc/**",
            "/sys/**",
            "/proc/**",
            *unused(494, "/srv/{}/**"),
        ],
        "files.write": [*own, *unused(198, "/var/lib/app-{}/*.db")],
        "files.deny": unused(100, "/home/*/.secret-{}/**"),
        "network.connect": unused(199, "10.0.{}.0/24:443"),
        "network.bind": ["127.0.0.1"],
    }
    lines = (f"{key} = {json.dumps(rules)}\n" for key, rules in lists.items())
    return "".join(lines) + "receipts.interval = '1s'\n"


def under_policy(row: Row, ratel: Launcher, *shared: str) -> Row:
    def prepare(scratch: Scratch) -> Measure:
        path = scratch.file("policy.toml", policy_text(scratch).encode())
        measure, options = row.prepare(scratch), ("--policy", path, "--receipts", "/dev/null")
        return lambda launcher: measure(
            replace(launcher, prefix=launcher.prefix + options)
            if launcher.name == WITH
            else launcher
        )

    both = [Launcher(name, (*ratel.prefix, *shared), has_stats=True) for name in (WITHOUT, WITH)]
    return replace(
        row, name=f"{POLICY}: {row.name}", prepare=prepare, launchers=both, rounds_factor=3
    )


def channel(ratel: Launcher) -> Row:
    def prepare(scratch: Scratch) -> Measure:
        command, program = ratel.prefix[0], scratch.compiled("channel")
        plain = manifests.signed(scratch, command, program, "plain = ['.']")
        signer = json.loads(output_of(command, "measure", "--json", plain))["mrsigner"]
        entry = f"path = 'talk', mrsigner = '{signer}', product_id = 0"
        line = f"plain = ['.']\nchannels = [{{ {entry} }}]"
        images = {WITHOUT: plain, WITH: manifests.signed(scratch, command, program, line)}
        return manifests.either(
            {
                name: repeated(scratch, [image, "send", str(RECORD_SIZE)], 300, RECORD_SIZE)
                for name, image in images.items()
            }
        )

    both = [Launcher(name, ratel.prefix, has_stats=True) for name in (WITHOUT, WITH)]
    return Row(f"{CHANNEL}: {in_units(RECORD_SIZE)}", "MiB/s", prepare, 1, both)


def rows(ratel: Launcher) -> list[Row]:
    work = [defences.paced_database(ratel), Row(WEB_SERVER, "µs", servers.brief_nginx)]
    # Receipts need that option.
    plain = [under_policy(row, ratel, "--isolate") for row in work]
    return [*plain, under_policy(servers.signed_nginx("--isolate"), ratel), channel(ratel)]
