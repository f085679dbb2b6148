"""The options of Arm NN's delegate and of TFLite's GPU delegate, as options of `Session`."""

import os
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from clinfer.compat.errors import translated
from clinfer.compat.options import flag, names, parsed, session_options
from clinfer.compiler.backends import parse_backends
from clinfer.errors import Error, OptionError

_STOOD_IN_FOR = ("clinfer", "armnn", "gpu", "xnnpack")
"""Parts of libraries' names."""

_TRANSLATIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "gpu-tuning-level": ("tuning", {"0": None, "1": "rapid", "2": "normal", "3": "exhaustive"}.__getitem__),
    "gpu-tuning-file": ("tuning_file", str),
    "reduce-fp32-to-fp16": ("precision", lambda text: "fp16" if flag(text) else "fp32"),
    "inference_preference": ("tuning", {"0": None, "1": "rapid", "2": None}.__getitem__),
    "inference_priority1": ("precision", {"1": "fp32", "2": "fp16", "3": "fp16"}.__getitem__),
    # Last, as it overrides the priorities. -1 leaves the choice to them.
    "is_precision_loss_allowed": ("precision", lambda text: None if text == "-1" else "fp16" if flag(text) else "fp32"),
}
WITHOUT_MEANING = (
    *("allow-expanded-dims", "cached-network-filepath", "counter-capture-period", "debug-data"),
    *("dynamic-backends-path", "enable-external-profiling", "enable-fast-math", "enable-internal-profiling"),
    *("file-only-external-profiling", "gpu-enable-profiling", "gpu-kernel-profiling-enabled", "gpu-mlgo-tuning-file"),
    *("incoming-capture-file", "infer-output-shape", "internal-profiling-detail", "logging-severity", "memory-import"),
    *("outgoing-capture-file", "profiling-file-format", "save-cached-network", "serialize-to-dot"),
    *("timeline-profiling", "experimental_flags", "inference_priority2", "inference_priority3"),
    *("max_delegated_partitions", "model_token", "serialization_dir"),
)


class Delegate:
    """A stand-in for a delegate, which carries options and loads no library. `threads` is for a CPU device."""

    def __init__(self, library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> None:
        given = {name: value for name, value in (options or {}).items() if name not in WITHOUT_MEANING}
        try:
            if not any(part in PurePath(library).name.lower() for part in _STOOD_IN_FOR):
                raise OptionError(f"clinfer stands in for the GPU, Arm NN and XNNPACK delegates, and not for {library}")
            self.threads: int = parsed("number-of-threads", given.pop("number-of-threads", 0), int)
            self.options = _session_options(given)
        except Error as error:
            raise translated(error, ValueError) from None


def load_delegate(library: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Delegate:
    """`load_delegate("clinfer", {"precision": "fp16"})` passes clinfer's own options."""
    return Delegate(library, options)


def _session_options(given: dict[str, Any]) -> dict[str, Any]:
    options = {}
    for theirs, (ours, parse) in _TRANSLATIONS.items():
        if theirs in given and (value := parsed(theirs, given.pop(theirs), parse)) is not None:
            options[ours] = value
    strict = parsed("disable-tflite-runtime-fallback", given.pop("disable-tflite-runtime-fallback", False), flag)
    backends = given.get("backends", ["fused"] if strict else None)
    if backends is not None:
        backends = names(backends) if isinstance(backends, str) else list(backends)
        parse_backends(backends)
        # What Arm NN's back ends cannot run, its delegate leaves to TFLite.
        of_arm_nn = any(name.startswith(("Gpu", "Cpu")) for name in backends)
        given["backends"] = [*backends, "reference"] if of_arm_nn and not strict else backends
    return options | session_options(given)
