"""What an exit costs in the simulator."""

from measuring import Launcher, repeated
from results import NATIVE, Costs, Counts
from scratch import Scratch

TRIES = 3
MILLISECONDS = 50


def measure_costs(scratch: Scratch, ratel: Launcher) -> Costs:
    native = Launcher(NATIVE)
    if "--no-exitless" not in ratel.prefix:
        ratel = Launcher(ratel.name, (*ratel.prefix, "--no-exitless"), has_stats=True)

    def fastest(launcher: Launcher, *operation: str) -> tuple[float, Counts]:
        """The microseconds and counts for one. A busy machine must not lower the estimate."""
        measure = repeated(scratch, [scratch.compiled("calls"), *operation], MILLISECONDS)
        samples = [measure(launcher).sample for _ in range(TRIES)]
        best = min(samples, key=lambda sample: sample.seconds / sample.operations)
        counts, share = best.counts or Counts(0, 0, 0), 1 / best.operations
        return best.seconds * share * 1e6, counts.times(share)

    forwarded, forwarding = fastest(ratel, "null")
    # The way through DynamoRIO and the gate, and the kernel's own work, are no part of the exit.
    rest = fastest(ratel, "pid")[0] + fastest(native, "null")[0]
    return Costs(forwarded, max(0, forwarded - rest) / max(1, forwarding.exits))
