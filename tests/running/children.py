"""Python processes of a test's own."""

import os
import subprocess
import sys
from contextlib import contextmanager

from running.lookup_model import MODEL

PRELUDE = """
import hashlib, os, sys
import numpy as np
import clinfer
from clinfer import Session
FEEDS = {"x": np.random.default_rng(0).standard_normal((6, 200), "f4"), "ids": np.array([0])}
def digest(session, feeds=FEEDS):
    return hashlib.sha256(session.run(feeds)["y"]).hexdigest()
def say(*words):
    print(*words, flush=True)
"""
PATIENCE = 240
"""Seconds. Only a guard against hangs."""


@contextmanager
def started(folder, code, *arguments, **variables):
    """Works in `folder`, which has the model as model.onnx."""
    if not (folder / "model.onnx").exists():
        (folder / "model.onnx").write_bytes(MODEL)
    command = [sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
    search_path = os.pathsep.join(os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep))
    variables["PYTHONPATH"] = search_path  # A relative one would mean something else in `folder`.
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def last_words(child):
    said, _ = child.communicate(timeout=PATIENCE)
    assert child.returncode == 0, said
    return said.splitlines()


def said_by(folder, code, *arguments, **variables):
    with started(folder, code, *arguments, **variables) as child:
        return last_words(child)
