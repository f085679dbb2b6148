"""The options that decide what is compiled: checked, applied to a model, or compared with a compiled file's."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from clinfer.compiler.backends import parse_backends
from clinfer.compiler.options import Options
from clinfer.engine.dims import parse_dims
from clinfer.engine.entries import Signatures
from clinfer.errors import OptionError
from clinfer.formats.model import Model


class _DefaultText(str):
    """A default that can be told from the same text when given, as a compiled file may have another."""


PRECISION: Any = _DefaultText("fp32")
BACKENDS = ("fused", "reference")


def refuse(condition: object, message: str) -> None:
    if condition:
        raise OptionError(message)


class Choices:
    """Those options, under `Session`'s names."""

    def __init__(
        self,
        precision: str = PRECISION,
        backends: Sequence[str] = BACKENDS,
        keep_fp32: Collection[str] = (),
        family: str | None = None,
        share_scratch: bool = True,
        reuse_tensors: bool = True,
        chain_kernels: bool = True,
        dims: Any = None,
        state: Any = None,
        pictures: Any = None,
    ) -> None:
        self._given = {"precision": precision is not PRECISION, "backends": backends is not BACKENDS}
        if isinstance(backends, Iterable) and not isinstance(backends, str):
            backends = tuple(backends)
        kept = self._kept = frozenset([keep_fp32] if isinstance(keep_fp32, str) else keep_fp32)
        self.options = Options(
            parse_backends(backends),
            precision == "fp16",
            kept,
            share_scratch,
            reuse_tensors,
            chain_kernels,
            bfloat16=precision == "bf16",
        )
        refuse(precision not in ("fp32", "fp16", "bf16"), f"precision is 'fp32', 'fp16' or 'bf16', not {precision!r}")
        refuse(kept and precision == "fp32", "keep_fp32 needs precision='fp16' or 'bf16'")
        self.precision, self.backends, self.family, self._dims = precision, backends, family, dims
        self.state, self.pictures = (dict(x) if isinstance(x, Mapping) else x for x in (state, pictures))

    @property
    def chains(self) -> bool:
        return self.options.chain_kernels and self.options.backends.device == "fused"

    def arguments(self) -> dict[str, Any]:
        """For another session of the same model."""
        options, named = self.options, {"precision": self.precision, "backends": self.backends}
        return {name: value for name, value in named.items() if self._given[name]} | {
            "keep_fp32": self._kept,
            "family": self.family,
            "share_scratch": options.share_scratch,
            "reuse_tensors": options.reuse_tensors,
            "chain_kernels": options.chain_kernels,
            "dims": options.ranges,
            "state": self.state,
            "pictures": self.pictures,
        }

    def apply(self, model: Model) -> Signatures:
        """Gives its signatures, and completes `options` with what follows from them."""
        if model.compiled:
            return self._settled(model)
        kept = self.options.keep_fp32
        if self.pictures is not None:
            from clinfer.pictures.framing import with_pictures

            model = with_pictures(model, self.pictures)
        signatures = Signatures(model, self.state)
        models = signatures.runnable() if kept or self._dims else []
        unknown = sorted(kept and kept - {layer.name for each in models for layer in each.layers})
        refuse(unknown, f"keep_fp32 names no layer of the model: {', '.join(map(repr, unknown))}")
        ranges = parse_dims(self._dims, [info for each in models for info in each.fed])
        self.options = replace(self.options, ranges=ranges, is_decoder=signatures.default.is_decoder)
        return signatures

    def _settled(self, model: Model) -> Signatures:
        """Of a compiled file, which has decided all of them. Only `dims` may be narrower."""
        options, saved, signatures = self.options, model.compiled.settings, Signatures(model, None)
        pairs = {
            "precision": (saved.precision, self._given["precision"] and self.precision),
            "backends": (saved.backend, self._given["backends"] and (options.backends.device or "reference")),
            "keep_fp32": (sorted(saved.keep_fp32), sorted(options.keep_fp32)),
            "family": (saved.family, self.family),
            "state": (saved.state, self.state),
        }
        for name, (value, given) in pairs.items():
            refuse(given and given != value, f"the file was compiled with {name}={value!r}, not {given!r}")
        refuse(saved.reuse_tensors and not options.reuse_tensors, "the file was compiled with reuse_tensors=True")
        refuse(self.pictures is not None, "a compiled file takes frames as it was compiled to, and takes no pictures=")
        ranges = parse_dims(self._dims, [info for each in model.compiled.models for info in each.fed])
        for name, (low, high) in ranges.items():
            lowest, highest = saved.dims.get(name, (low, high))
            message = f"the file was compiled for {name!r} from {lowest} to {highest}, not from {low} to {high}"
            refuse(low < lowest or high > highest, message)
        self.options = replace(
            options,
            backends=replace(options.backends, device=saved.backend),
            half=saved.precision == "fp16",
            bfloat16=saved.precision == "bf16",
            keep_fp32=frozenset(saved.keep_fp32),
            reuse_tensors=saved.reuse_tensors,
            ranges={**saved.dims, **ranges},
        )
        return signatures
