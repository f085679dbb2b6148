"""The `clinfer` command."""

import sys
from collections.abc import Sequence

import typer

from clinfer.cli import bench, cache, devices, inspect, profile, run, tune
from clinfer.cli.options import grouped
from clinfer.cli.terminal import complain, warnings_shown
from clinfer.errors import Error

__all__ = ["main"]

_INTERRUPTED = 130


def _application() -> typer.Typer:
    application = typer.Typer(
        help="Run ONNX and TFLite models on any OpenCL device.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in (devices.devices, run.run, tune.tune, bench.bench, profile.profile, inspect.inspect, cache.cache):
        application.command()(grouped(command))
    return application


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends by raising `SystemExit`."""
    try:
        with warnings_shown():
            _application()(arguments, prog_name="clinfer")
    except (Error, MemoryError) as error:
        complain("error", str(error) or "out of memory")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
