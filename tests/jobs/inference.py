"""A network of 128 MiB: `generate` writes its weights, and `infer` classifies a batch.

All values are small whole numbers, so sums are exact in whatever order the BLAS takes them.
"""

import hashlib
import sys

import numpy as np

LAYERS = 8
WIDTH = 2048
random = np.random.default_rng(1)


def generate():
    for layer in range(LAYERS):
        weights = random.integers(-1, 2, (WIDTH, WIDTH), dtype=np.int8)
        np.save(f"layer{layer}.npy", weights.astype(np.float32))


def infer():
    # Half of the layers are read, and half are mapped.
    layers = [np.load(f"layer{n}.npy", mmap_mode="r" if n % 2 else None) for n in range(LAYERS)]
    batch = random.integers(0, 64, (32, WIDTH)).astype(np.float32)
    for weights in layers:
        scores = batch @ weights
        scores -= np.floor(scores.sum(axis=0) / len(scores))
        batch = np.clip(np.floor(scores / 16), 0, 255)
        print(hashlib.sha256(batch.astype(np.uint8)).hexdigest())
    print(*scores.argmax(axis=1))


{"generate": generate, "infer": infer}[sys.argv[1]]()
