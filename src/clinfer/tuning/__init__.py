"""Measuring the configurations of a kernel and remembering the best. It knows nothing of neural networks."""

from clinfer.tuning.kernel_task import KernelTask
from clinfer.tuning.levels import LEVELS, Level
from clinfer.tuning.search import TuningResult
from clinfer.tuning.task import Choice, Task, Trial
from clinfer.tuning.tuner import Mode, Tuner

__all__ = ["LEVELS", "Choice", "KernelTask", "Level", "Mode", "Task", "Trial", "Tuner", "TuningResult"]
