"""An executable's guards as text, in the model's own names for its dimensions."""

import re
from collections.abc import Iterator

from clinfer.executable.signature import Signature
from clinfer.graph.dims import formula, from_terms, terms_of

_LARGEST_SHOWN = 500_000


def conditions(signature: Signature) -> list[str]:
    """Such as `batch*length <= 384`. Bounds of half a million and more concern overflow, and are left out."""
    names = {dim.text: name for dim, name in signature.names.items()}

    def named(text: str) -> str:
        return re.sub(r"d\d+_\d+", lambda match: names[match[0]], text)

    return [named(each) for each in dict.fromkeys(_spelt(signature))]


def _spelt(signature: Signature) -> Iterator[str]:
    for size, relation in signature.guards:
        if abs(terms_of(size).get((), 0)) > _LARGEST_SHOWN:
            continue
        left = from_terms((monomial, count) for monomial, count in terms_of(size).items() if count > 0)
        right, sign = left - size, str(relation)
        if isinstance(left, int):
            left, right, sign = right, left, sign.replace(">", "<")
        # Python's precedence makes the brackets around a lone name or number needless.
        yield re.sub(r"\((\w+)\)", r"\1", f"{formula(left)} {sign} {formula(right)}")
