"""Finds few layers that, kept in fp32, bring an fp16 run within the tolerance."""

from collections.abc import Callable, Sequence

from clinfer.diagnosis.trace import Stored

MOST_TRIALS = 24
"""For dropping layers again. Each compiles the kernels that changed."""


def layers_to_keep(
    stored: Sequence[Stored], watch: Callable[[list[str]], Sequence[Stored]], agrees: Callable[[list[str]], bool]
) -> list[str] | None:
    """`watch` and `agrees` run the model with some layers kept. None if keeping all of them does not help.

    The kernels in which the error grows most are kept, twice as many each round, and then what can be is dropped.
    """
    order = list(dict.fromkeys(layer.name for each in stored for layer in each.layers))
    if not agrees(order):
        return None
    kept: list[str] = []
    count = 1
    while True:
        left = [each for each in stored if not all(layer.name in kept for layer in each.layers)]
        left.sort(key=lambda each: -each.growth)
        taken = left[: max(count, sum(each.growth == float("inf") for each in left))]
        kept = list(dict.fromkeys([*kept, *(layer.name for each in taken for layer in each.layers)])) if left else order
        if agrees(kept):
            break
        stored, count = watch(kept), 2 * count
    needed = _pruned(kept, agrees)
    return sorted(needed, key=lambda name: order.index(name) if name in order else len(order))


def _pruned(kept: list[str], agrees: Callable[[list[str]], bool]) -> list[str]:
    """Drops stretches, shorter each pass, and the least suspected first."""
    trials, length = 0, len(kept)
    while length > 1:
        length = (length + 1) // 2
        for end in range(len(kept), 0, -length):
            fewer = kept[: max(end - length, 0)] + kept[end:]
            if fewer and trials < MOST_TRIALS:
                trials += 1
                kept = fewer if agrees(fewer) else kept
    return kept
