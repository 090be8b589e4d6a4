"""Calls, dictionaries, strings, sorting, JSON and regular expressions."""

import json
import re
from collections import Counter


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def records(count: int) -> list[dict[str, str]]:
    return [{"name": f"{index * 48271 % 1000003:x}", "id": str(index)} for index in range(count)]


for _ in range(10):
    text = json.dumps(sorted(records(100_000), key=lambda record: record["name"]))
    common = Counter(re.findall(r"[a-f]\d", text)).most_common(1)
    print(fibonacci(29), len(json.loads(text)), common)
