"""A profile as data for other programs."""

from dataclasses import asdict
from typing import Any

from clinfer.runtime.profile import KernelTime, Profile

_TOTALS = ("upload_ms", "kernel_ms", "gap_ms", "host_ms", "download_ms", "queue_ms", "total_ms")
_TRACKS = {"kernel": 1, "upload": 2, "download": 3, "host": 4}


def as_json(profile: Profile) -> dict[str, Any]:
    return {
        "device": profile.device,
        **{name: getattr(profile, name) for name in _TOTALS},
        "by_operator": profile.by_operator,
        "kernels": [_fields(kernel) for kernel in profile.kernels],
        "spans": [asdict(span) for span in profile.spans],
    }


def as_chrome_trace(profile: Profile) -> dict[str, Any]:
    """In the Trace Event Format, whose times are in microseconds."""
    events = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": profile.device}}]
    events += [
        {"ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": {"name": name}}
        for name, track in _TRACKS.items()
    ]
    slices = [("kernel", each.operator, each.start_ms, each.ms, _fields(each)) for each in profile.kernels]
    slices += [(each.kind, each.kind, each.start_ms, each.ms, {"layers": each.layers}) for each in profile.spans]
    events += [
        {
            "ph": "X",
            "pid": 1,
            "tid": _TRACKS[kind],
            "cat": kind,
            "name": name,
            "ts": 1e3 * start,
            "dur": 1e3 * ms,
            "args": details,
        }
        for kind, name, start, ms, details in slices
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _fields(kernel: KernelTime) -> dict[str, Any]:
    fields = asdict(kernel) | {"gflops": kernel.gflops, "gbytes": kernel.gbytes}
    del fields["source"]
    return fields
