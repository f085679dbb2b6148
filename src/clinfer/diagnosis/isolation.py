"""Runs a function in a child process, so that a driver's crash or hang is an answer and not the end."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from clinfer.errors import DeviceError, Error

Send = Callable[[Any], None]

_MARK = b"clinfer says: "
"""Tells answers from whatever else reaches standard output before the child has redirected it."""
_OUTPUT_KEPT = 4000


class ChildLost(DeviceError):
    """The error for a child process that crashed or hung. `output` is the last that it printed."""

    def __init__(self, how: str, output: str, hung: bool = False) -> None:
        super().__init__(how)
        self.output, self.hung = output, hung


def isolated(function: Callable[..., None], *arguments: object, patience: float) -> Iterator[Any]:
    """What `function(send, *arguments)` sends, each within `patience` seconds. Arguments and items are plain data.

    A `clinfer.Error` in the child is raised here as a `DeviceError` with its message.
    """
    command = [sys.executable, "-P", "-m", __name__, function.__module__, function.__name__, json.dumps(arguments)]
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=output)
        answers: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(child, answers), daemon=True).start()

        def printed() -> str:
            output.seek(0)
            return output.read().decode(errors="replace").strip()[-_OUTPUT_KEPT:]

        try:
            while answer := answers.get(timeout=patience):
                if "error" in answer:
                    raise DeviceError(answer["error"])
                if "item" not in answer:
                    return
                yield answer["item"]
            raise ChildLost(_ending(child.wait(patience)), printed())
        except (queue.Empty, subprocess.TimeoutExpired):
            raise ChildLost(f"gave no answer in {patience:g} s", printed(), hung=True) from None
        finally:
            # Not awaited: a process that is stuck in a kernel driver may never go.
            child.kill()


def _listen(child: subprocess.Popen[bytes], answers: queue.SimpleQueue[dict[str, Any] | None]) -> None:
    assert child.stdout
    with child:
        for line in child.stdout:
            if _MARK in line and line.endswith(b"\n"):
                answers.put(json.loads(line.partition(_MARK)[2]))
        answers.put(None)


def _ending(status: int) -> str:
    return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"


def _serve(module: str, name: str, arguments: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def answer(**message: object) -> None:
        answers.write(_MARK + json.dumps(message).encode() + b"\n")
        answers.flush()

    try:
        getattr(import_module(module), name)(lambda item: answer(item=item), *json.loads(arguments))
    except Error as error:
        answer(error=str(error))
    else:
        answer(finished=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
