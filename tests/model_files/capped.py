"""Runs risky work in a child process, under a cap on memory and on CPU time."""

import multiprocessing
import resource
import signal
import traceback
from pathlib import Path


def _serve(attempt, cases, memory, seconds, pipe):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + memory, in_use + memory))
    for case in cases:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Unhandled, so that it also ends native code.
        try:
            pipe.send(attempt(case))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            pipe.send(f"{type(error).__name__} in {Path(place.filename).name}:{place.lineno}: {error!s:.100}")


def outcomes(attempt, cases, memory, seconds):
    """For each case what `attempt` gave, or a text that says how it failed. A child that dies is replaced.

    `memory` is the bytes of address space that the child may add, and `seconds` its CPU time for each case.
    """
    found = {}
    while left := cases[len(found) :]:
        reader, writer = multiprocessing.Pipe(duplex=False)
        arguments = (attempt, left, memory, seconds, writer)
        child = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        child.start()
        writer.close()
        for case in left:
            try:
                found[case] = reader.recv()
            except EOFError:
                child.join()
                found[case] = "out of time" if child.exitcode == -signal.SIGPROF else f"died ({child.exitcode})"
                break
        child.join()
    return found
