"""A loss of power, after a run with `RATEL_TEST_HOST=flushed=DIRECTORY`."""

SECTOR = 512


def lose_power(directory, flushed, chance):
    """Of what was written since its last flush, each file keeps any sectors, and either length."""
    share = chance.choice([0, 0.5, 0.99])
    for path in directory.iterdir():
        copy = flushed / path.name
        old, new = copy.read_bytes() if copy.exists() else b"", path.read_bytes()
        longest = max(len(old), len(new))
        kept, written = bytearray(old.ljust(longest, b"\0")), new.ljust(longest, b"\0")
        for start in range(0, longest, SECTOR):
            if chance.random() < share:
                kept[start : start + SECTOR] = written[start : start + SECTOR]
        del kept[chance.choice([len(old), len(new)]) :]
        path.write_bytes(kept)
        copy.write_bytes(kept)
