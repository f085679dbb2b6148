"""Looking up stored choices, and spending a time budget on the missing ones."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from clinfer.errors import OptionError, TuningFileError
from clinfer.opencl import Context
from clinfer.opencl.cache_home import cache_home
from clinfer.progress import Progress, silent
from clinfer.tuning import table
from clinfer.tuning.file import TuningFile
from clinfer.tuning.levels import EFFORTS, LEVELS, Level, Sampling, covers
from clinfer.tuning.measure import Bench
from clinfer.tuning.search import DeviceLostError, Search, TuningResult
from clinfer.tuning.task import Choice, Task

Mode = Literal["use", "update"]
Confirm = Callable[[Mapping[str, Choice]], bool]
"""Says whether the choices, by their tasks' keys, are a gain."""

_SURVEY = Sampling(2, 9, 0.02)
_SURVEY_SHARE = 0.5
"""The most of a budget that goes to timing the defaults."""
_EVEN_SHARE = 0.3
"""The part of a budget that is shared evenly, so that cheap tasks get a few candidates too."""


@dataclass
class _PendingTask:
    """A task that lacks a result, with its row's id and what it costs a run."""

    id: str
    task: Task
    uses: int
    cost: float = 0.0


class Tuner:
    """The stored choices for one device. In "update" mode it also measures new ones.

    `file=None` is one file in the user's cache folder. `budget` is the seconds that each call of `tune` may take;
    None means 90 on a CPU and 45 on a GPU at level "rapid", and no limit at the others.
    """

    def __init__(
        self,
        context: Context,
        file: str | os.PathLike[str] | None = None,
        *,
        mode: Mode = "use",
        level: Level = "rapid",
        budget: float | None = None,
        progress: Progress = silent,
    ) -> None:
        if mode not in ("use", "update"):
            raise OptionError(f"the tuner's mode is 'use' or 'update', not {mode!r}")
        if level not in LEVELS:
            raise OptionError(f"the tuning level is one of {', '.join(LEVELS)}, not {level!r}")
        if budget is not None and not (isinstance(budget, int | float) and budget > 0):
            raise OptionError(f"the tuning budget is a positive number of seconds, not {budget!r}")
        effort = EFFORTS[level]
        self.mode = mode
        self.level = level
        self.budget = budget or (effort.cpu_budget if context.device.kind == "cpu" else effort.gpu_budget)
        self.path = (cache_home() / "tuning.csv" if file is None else Path(file)).absolute()
        self.hits = 0
        self.misses = 0
        self.postponed: list[str] = []
        """Labels of the tasks that the last `tune` had no time for. The next one takes them up."""
        self._context = context
        self._progress = progress
        self._used: set[str] = set()
        self._file = TuningFile(self.path)
        if mode == "use" and not os.path.exists(self.path):
            if file is not None:
                raise TuningFileError(f"the tuning file {self.path} does not exist, and only tuning makes one")
            self._table = table.Table()
        else:
            self._table = self._file.read()

    def lookup(self, key: str, accepts: Callable[[Choice], bool] | None = None) -> Choice | None:
        """The stored choice for a task's key on this device. One that `accepts` refuses is a miss."""
        name = table.task_id(key, self._context.device.identity)
        entry = self._table.entries.get(name)
        if entry is None or (accepts and not accepts(entry.choice)):
            self.misses += 1
            return None
        self.hits += 1
        self._used.add(name)
        return entry.choice

    def _peek(self, key: str) -> str | None:
        """The schedule that is stored for a key. It counts as no hit and no miss."""
        entry = self._table.entries.get(table.task_id(key, self._context.device.identity))
        return entry.choice.schedule if entry else None

    @property
    def unused_ids(self) -> list[str]:
        """The rows that nothing has asked for yet: those of other programs, devices and computations."""
        return [name for name, _ in self._table.rows if name not in self._used and not table.is_fatal(name)]

    @property
    def unused_rows(self) -> int:
        return len(self.unused_ids)

    def tune(self, tasks: Iterable[Task]) -> list[TuningResult]:
        """Measure the tasks that have no result at this level, costliest first, saving each as it is done."""
        return self._tune(tasks, None)

    def _tune(self, tasks: Iterable[Task], confirm: Confirm | None) -> list[TuningResult]:
        """With `confirm`, new winners are saved last, and only if it finds that they gain together."""
        if self.mode != "update":
            raise OptionError("a tuner in 'use' mode measures nothing: make it with mode='update'")
        start = time.perf_counter()
        end = start + self.budget
        self._table = self._file.read()
        jobs = self._missing(tasks)
        self.postponed = []
        if not jobs:
            return []
        results: list[TuningResult] = []
        unconfirmed: dict[int, _PendingTask] = {}
        steps = 2 * len(jobs)
        with self._file.note() as leave, self._context.experimenting():
            self._table = self._file.read()  # Now with what dead processes left.
            ranked = self._survey(jobs, start + self.budget * _SURVEY_SHARE, steps)
            for position, job in enumerate(ranked):
                self._progress("tuning", len(jobs) + position, steps)
                now = time.perf_counter()
                # However small the budget, each call gets one task done.
                left, cutoff = end - now, end if results else math.inf
                if now >= cutoff:
                    break
                if self._is_tuned(job):  # Another process may have got there first.
                    continue
                if result := self._search(job, now + left * _share(ranked[position:]), cutoff, leave):
                    if confirm and result.choice != self._present(job):
                        unconfirmed[len(results)] = job
                    else:
                        self._save(job, result)
                    results.append(result)
            is_gain = confirm and unconfirmed and confirm({results[at].key: results[at].choice for at in unconfirmed})
            for at, job in unconfirmed.items():
                if not is_gain:
                    results[at] = replace(results[at], choice=self._present(job), best_ms=results[at].default_ms)
                self._save(job, results[at])
        searched = {result.key for result in results}
        self.postponed = [job.task.label for job in jobs if not (job.task.key in searched or self._is_tuned(job))]
        self._progress("tuning", steps, steps)
        return results

    def _stored(self, job: _PendingTask) -> table.StoredResult | None:
        """None also for a choice that the task does not accept, such as one that another release stored."""
        entry, accepts = self._table.entries.get(job.id), getattr(job.task, "accepts", None)
        return None if entry and accepts and not accepts(entry.choice) else entry

    def _present(self, job: _PendingTask) -> Choice:
        entry = self._stored(job)
        return entry.choice if entry else job.task.default

    def _save(self, job: _PendingTask, result: TuningResult) -> None:
        refused = None if self._stored(job) else self._table.entries.get(job.id)
        entry = table.StoredResult(result.choice, result.level)
        row = table.result_row(job.id, entry, result.best_ms, result.default_ms, job.task.label)
        self._table = self._file.add(row, refused)
        self._used.add(job.id)

    def _is_tuned(self, job: _PendingTask) -> bool:
        entry = self._stored(job)
        if entry is None or not covers(entry.level, self.level):
            return False
        self._used.add(job.id)
        return True

    def _missing(self, tasks: Iterable[Task]) -> list[_PendingTask]:
        jobs: dict[str, _PendingTask] = {}
        for task in tasks:
            job = _PendingTask(table.task_id(task.key, self._context.device.identity), task, 0)
            if not self._is_tuned(job):
                jobs.setdefault(job.id, job).uses += task.uses
        # Should the survey run out of time, let it have seen those with no result at all.
        return sorted(jobs.values(), key=lambda job: (self._stored(job) is not None, -job.uses))

    def _survey(self, jobs: list[_PendingTask], deadline: float, steps: int) -> list[_PendingTask]:
        """Time the defaults, and give the jobs by falling cost."""
        bench = Bench(self._context)
        timed: list[_PendingTask] = []
        for job in jobs:
            self._progress("tuning", len(timed), steps)
            if timed and time.perf_counter() > deadline:
                break
            try:
                trial = job.task.prepare(job.task.default)
                bench.sample(trial)
                job.cost = bench.compare([trial], _SURVEY)[0] * max(job.uses, 1)
            finally:
                job.task.release()
            timed.append(job)
        return sorted(timed, key=lambda job: -job.cost)

    def _search(
        self, job: _PendingTask, deadline: float, cutoff: float, leave: Callable[[str], None]
    ) -> TuningResult | None:
        task = job.task
        fatal = {name for name, _ in self._table.rows if table.is_fatal(name)}
        earlier = self._stored(job)

        def announce(choice: Choice | None) -> None:
            leave(table.fatal_row(job.id, choice, task.label) if choice else "")

        try:
            search = Search(task, Bench(self._context), self.level, announce)
            first = earlier.choice if earlier else None
            result = search.run(deadline, cutoff, first, lambda choice: table.fatal_id(job.id, choice) in fatal)
            if result is None:
                return None
            if earlier and covers(earlier.level, result.level):
                result = replace(result, level=earlier.level)
        except DeviceLostError as error:
            self._table = self._file.add(table.fatal_row(job.id, error.choice, task.label))
            raise
        finally:
            task.release()
        return replace(result, uses=job.uses)


def _share(jobs: list[_PendingTask]) -> float:
    """The first job's part of the time that is left for all of them."""
    return _EVEN_SHARE / len(jobs) + (1 - _EVEN_SHARE) * jobs[0].cost / sum(job.cost for job in jobs)
