"""`SessionOptions`, `RunOptions` and their enums. docs/compat.md says which have a meaning here."""

import logging
import os
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from clinfer.compat.errors import failure
from clinfer.compat.onnxruntime import errors
from clinfer.errors import OptionError

_ONLY_VALUES = {"session.gqa_value_layout": "BNSH", "session.load_model_format": "ONNX", "session.compile_only": "0"}
"""Entries that would change how the model, its inputs or its runs are understood."""

log = logging.getLogger("clinfer")


class GraphOptimizationLevel(IntEnum):
    """ONNX Runtime's levels of graph optimisation, which have no effect here."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """ONNX Runtime's choice of running nodes in turn or together, which has no effect here."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """ONNX Runtime's orders of nodes, which have no effect here."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """ONNX Runtime's options for a session."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _extents_by_name: dict[str, int] = field(default_factory=dict, init=False)
    _extents_by_denotation: dict[str, int] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        self._extents_by_name[name] = extent

    def add_free_dimension_override_by_denotation(self, denotation: str, extent: int) -> None:
        self._extents_by_denotation[denotation.lower()] = extent

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise failure(OptionError, errors.NotImplemented, f"clinfer cannot load ONNX Runtime's operators from {path}")

    def add_initializer(self, *arguments: object) -> NoReturn:
        message = "clinfer takes weights only from the model's files, or as inputs where the model lists them as such"
        raise failure(OptionError, errors.NotImplemented, message)

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


def check_session_options(options: SessionOptions) -> None:
    """Refuses what cannot be honoured, and tells of files that will not be written."""
    for key, only in _ONLY_VALUES.items():
        if (value := options._entries.get(key) or only) != only:
            raise failure(OptionError, errors.NotImplemented, f"the entry {key} can only be {only!r}, not {value!r}")
    if options.optimized_model_filepath:
        log.warning("%s is not written: clinfer caches compiled programs instead", options.optimized_model_filepath)
    if options._entries.get("ep.context_enable") == "1":
        log.warning("ep.context_enable writes no model: clinfer caches compiled programs instead")


def data_folder(options: SessionOptions) -> str | None:
    """Where the model's external data is, if not beside it."""
    folder = options._entries.get("session.model_external_initializers_file_folder_path")
    return os.path.abspath(folder) if folder else None


@dataclass(slots=True, eq=False)
class RunOptions:
    """ONNX Runtime's options for one run."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise failure(OptionError, errors.Fail, f"no configuration entry has the key {key!r}")
    return entries[key]
