"""`mixed.py ROUNDS`: calls, objects, strings, JSON, regular expressions and the library."""

import ast
import csv
import difflib
import heapq
import io
import json
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Place:
    x: int
    y: int

    def neighbours(self, side: int) -> Iterator["Place"]:
        for across, down in (0, 1), (1, 0), (0, -1), (-1, 0):
            if 0 <= self.x + across < side and 0 <= self.y + down < side:
                yield Place(self.x + across, self.y + down)


def cheapest_route(side: int) -> int:
    costs, frontier = {Place(0, 0): 0}, [(0, Place(0, 0))]
    while frontier:
        cost, place = heapq.heappop(frontier)
        for other in place.neighbours(side):
            total = cost + 1 + (other.x * 31 + other.y * 17) % 9
            if total < costs.get(other, sys.maxsize):
                costs[other] = total
                heapq.heappush(frontier, (total, other))
    return costs[Place(side - 1, side - 1)]


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def convert_records(count: int) -> tuple[int, list[tuple[str, int]]]:
    records = [{"name": f"{index * 48271 % 1000003:x}", "id": str(index)} for index in range(count)]
    text = json.dumps(sorted(records, key=lambda record: record["name"]))
    table = io.StringIO()
    writer = csv.DictWriter(table, ["id", "name"])
    writer.writeheader()
    writer.writerows(json.loads(text))
    table.seek(0)
    total = sum(int(row["id"]) for row in csv.DictReader(table))
    return total, Counter(re.findall(r"[a-f]\d", text)).most_common(1)


def reformat(source: str) -> tuple[int, int]:
    tidy = ast.unparse(ast.parse(source))
    changes = list(difflib.ndiff(source.splitlines(), tidy.splitlines()))
    return len(changes), len(textwrap.wrap(source * 5))


for _ in range(int(sys.argv[1])):
    own_source = Path(__file__).read_text()
    print(fibonacci(25), cheapest_route(70), convert_records(15_000), reformat(own_source))
