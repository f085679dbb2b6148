"""Creating a pyopencl kernel without its invoker.

pyopencl gives each new kernel a generated Python function for `kernel(...)`, fetched from an SQLite file in the
user's cache folder. That costs 150 µs a kernel and fails where the folder is unwritable, and we never call it.
"""

import functools
import importlib
import sys
import threading
from typing import Any

import pyopencl as cl

from clinfer.opencl.driver import Handle

_MODULE = "pyopencl.invoker"
_lock = threading.Lock()


def create_kernel(program: Handle, name: str) -> Handle:
    with _lock:
        invoker = _invoker_module()
        generate = invoker.generate_enqueue_and_set_args
        invoker.generate_enqueue_and_set_args = functools.partial(_postponed, generate)
        try:
            return cl.Kernel(program, name)
        finally:
            invoker.generate_enqueue_and_set_args = generate


def _postponed(generate: Any, *description: Any, **details: Any) -> tuple[Any, Any]:
    """Invokers that are generated when called, and so are right for an application's kernels too."""
    made: list[Any] = []

    def invoke(which: int, *arguments: Any, **keywords: Any) -> Any:
        if not made:
            made.extend(generate(*description, **details))
        return made[which](*arguments, **keywords)

    return functools.partial(invoke, 0), functools.partial(invoke, 1)


class _InMemory(dict[object, object]):
    def store_if_not_present(self, key: object, value: object) -> None:
        self.setdefault(key, value)


def _invoker_module() -> Any:
    if _MODULE in sys.modules:
        return sys.modules[_MODULE]
    # The import opens the file unless pyopencl's caches are off; an application's kernels then need a stand-in.
    settings: Any = cl
    was_off, settings._PYOPENCL_NO_CACHE = settings._PYOPENCL_NO_CACHE, True
    try:
        module: Any = importlib.import_module(_MODULE)
        module.invoker_cache = _InMemory()
        return module
    finally:
        settings._PYOPENCL_NO_CACHE = was_off
