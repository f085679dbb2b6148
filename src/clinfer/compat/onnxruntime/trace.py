"""A profile as the Chrome trace that ONNX Runtime writes."""

import json
import os
from datetime import datetime
from pathlib import Path

from clinfer.errors import OptionError
from clinfer.runtime.profile import Profile


def write_trace(profile: Profile | None, prefix: str) -> str:
    """Gives the file's name. With no profile, as before any run, the trace is empty."""
    path = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
    try:
        Path(path).write_text(json.dumps(_events(profile) if profile else []), encoding="utf-8")
    except OSError as error:
        raise OptionError(f"cannot write the profile {path}: {error.strerror}") from error
    return path


def _events(profile: Profile) -> list[dict[str, object]]:
    def event(category: str, name: str, start_ms: float, ms: float, **details: object) -> dict[str, object]:
        times = {"ts": 1000 * start_ms, "dur": 1000 * ms}
        return {"cat": category, "name": name, "ph": "X", "pid": os.getpid(), "tid": 0, **times, "args": details}

    events = [event("Session", "model_run", 0, profile.total_ms, device=profile.device)]
    events += [event("Session", span.kind, span.start_ms, span.ms, layers=span.layers) for span in profile.spans]
    for kernel in profile.kernels:
        name = f"{next(iter(kernel.layers), kernel.name)}_kernel_time"
        events.append(event("Node", name, kernel.start_ms, kernel.ms, op_name=kernel.operator, layers=kernel.layers))
    return events
