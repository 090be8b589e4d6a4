"""Writes the generated part of docs/reference/compatibility.md, for `scripts/test`."""

import harness
from compatibility.table import CASES, EXCEPTIONS

PAGE = harness.ROOT / "docs" / "reference" / "compatibility.md"
BEGIN = "<!-- From here to the end mark, `scripts/test --compatibility` writes this page. -->\n"
END = "<!-- End of the generated part. -->\n"


def package_row(package):
    programs = [case.program for case in CASES if case.package == package]
    passing = [program for program in programs if program not in EXCEPTIONS]
    names = " ".join(f"`{name}`" if name in passing else f"~~`{name}`~~" for name in programs)
    return f"| {package} | {len(passing)} of {len(programs)} | {names} |"


def generated_part():
    packages = sorted({case.package for case in CASES})
    passing = len(CASES) - len(EXCEPTIONS)
    lines = [
        "## Debian's programs",
        "",
        f"**{passing} of {len(CASES)} programs ({passing / len(CASES):.1%})** from {len(packages)} "
        "packages of Debian 12 behave under Ratel, in the simulator, as they do natively. Each "
        "does a small job both ways, and its output, exit status and files are compared. Output "
        "that varies from run to run, such as a pid, is left out. Links to one file count as one "
        "program.",
        "",
        "[`tests/compatibility/programs.txt`](../../tests/compatibility/programs.txt) has the "
        "jobs. `scripts/test` runs a sample, and `scripts/test --full` runs all on SGX2 and SGX1.",
        "",
        "### Exceptions",
        "",
        "| Program | Cause |",
        "|---|---|",
        *(f"| `{program}` | {cause} |" for program, cause in sorted(EXCEPTIONS.items())),
        "",
        "### By package",
        "",
        "| Package | Pass | Programs |",
        "|---|--:|---|",
        *map(package_row, packages),
    ]
    return "\n".join(lines) + "\n"


def current_page():
    before, rest = PAGE.read_text().split(BEGIN)
    _, after = rest.split(END)
    return f"{before}{BEGIN}\n{generated_part()}\n{END}{after}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
