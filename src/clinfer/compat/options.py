"""`Session`'s options as providers and delegates carry them: in a dict, and often as text."""

from collections.abc import Callable, Mapping
from typing import Any

from clinfer.compiler.backends import parse_backends
from clinfer.engine.dims import read_dim
from clinfer.errors import OptionError
from clinfer.opencl import Context, select_device


def flag(text: str) -> bool:
    return {"1": True, "true": True, "0": False, "false": False}[text.lower()]


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def ranges(text: str) -> dict[str, int | tuple[int, int]]:
    return dict(map(read_dim, names(text)))


OWN_OPTIONS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(["device", "precision", "tuning", "tuning_file", "family"], str),
    **dict.fromkeys(["backends", "keep_fp32"], names),
    **dict.fromkeys(["share_scratch", "reuse_tensors", "chain_kernels", "quirks"], flag),
    "dims": ranges,
    "threads": int,
    "tuning_budget": float,
}
"""How each is read from text."""


def parsed(name: str, value: object, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(str(value))
    except (ValueError, LookupError):
        raise OptionError(f"the option {name!r} cannot be {value!r}") from None


def session_options(given: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in given if name not in OWN_OPTIONS]:
        raise OptionError(f"there is no option {unknown[0]!r}: clinfer's own are {', '.join(OWN_OPTIONS)}")
    return {
        name: parsed(name, value, OWN_OPTIONS[name]) if isinstance(value, str) else value
        for name, value in given.items()
    }


def with_cpu_threads(options: Mapping[str, Any], threads: int | None) -> dict[str, Any]:
    """Programs set a thread count wherever they run, and `Session` refuses one unless the device is a CPU."""
    device, backends = options.get("device", "auto"), parse_backends(options.get("backends", "fused"))
    applies = threads and backends.device and not isinstance(device, Context)
    if applies and (backends.needs_cpu or select_device(device).kind == "cpu"):
        return {"threads": threads, **options}
    return dict(options)
