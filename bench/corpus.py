"""Data to compress, like an archive's: prose, logs, JSON, binary tables and a little noise."""

import itertools
import json
import random
import struct

# More than xz's window, so that repeating it makes no compressor's work easier.
DISTINCT_BYTES = 10 << 20
LETTERS = "eeeeettttaaaooooiiinnnssshhrrddllcumwfgypbvk"


def corpus(size: int) -> bytes:
    chance = random.Random(1)
    vocabulary = [
        "".join(chance.choices(LETTERS, k=2 + rank.bit_length() // 2)) for rank in range(20_000)
    ]
    zipf = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))

    def words(count: int) -> list[str]:
        return chance.choices(vocabulary, cum_weights=zipf, k=count)

    def prose() -> bytes:
        sentences = (" ".join(words(chance.randint(5, 25))).capitalize() for _ in range(1500))
        return ".\n".join(sentences).encode()

    def log() -> bytes:
        start = chance.getrandbits(30)
        return "".join(
            f"{start + line * 3} 10.0.{chance.getrandbits(3)}.{chance.getrandbits(8)} "
            f'"GET /static/{word}.html HTTP/1.1" 200 {chance.getrandbits(14)}\n'
            for line, word in enumerate(words(1000))
        ).encode()

    def records() -> bytes:
        items = [{"name": word, "price": chance.getrandbits(16) / 100} for word in words(1000)]
        return json.dumps(items, indent=2).encode()

    def table() -> bytes:
        offsets = itertools.accumulate(chance.getrandbits(9) for _ in range(3000))
        return b"".join(
            struct.pack("<QIf", at, at % 5, chance.getrandbits(10) / 8) for at in offsets
        )

    def noise() -> bytes:
        return chance.randbytes(10_000)

    distinct = bytearray()
    while len(distinct) < min(size, DISTINCT_BYTES):
        distinct += chance.choice([prose, log, records, table, noise])()
    return bytes(distinct * (size // len(distinct) + 1))[:size]
