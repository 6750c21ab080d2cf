"""Runs independent tasks on threads. Kernels release the GIL, so these use every core.

Numba's own thread pools are avoided: they cannot report progress or stop on Ctrl-C, and the OpenMP one
neither survives a fork nor shares busy cores well.
"""

import functools
import numbers
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from numba import config

from tiletwin._errors import InputError
from tiletwin._recording import recorder

Task = Callable[[], None]
Progress = Callable[[float], None]
"""Called with the fraction done."""
MOST_THREADS = 1024


def thread_count(threads: int | None) -> int:
    if threads is None:
        return int(config.NUMBA_NUM_THREADS)
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MOST_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}.")
    return int(threads)


@functools.cache
def _pool(process_id: int, workers: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(workers, thread_name_prefix="tiletwin")


def run_all(tasks: Sequence[Task], threads: int, progress: Progress | None = None) -> None:
    """Run every task. The calling thread works too, and it alone reports the fraction taken up."""
    if len(tasks) == 1 and not progress:
        tasks[0]()
        return
    if listener := recorder.get():
        listener.tasks(tasks, threads)
        return
    waiting = deque(tasks)

    def work(report: Progress | None) -> None:
        try:
            while True:
                try:
                    task = waiting.popleft()
                except IndexError:
                    return
                task()
                if report:
                    report(1 - len(waiting) / len(tasks))
        finally:
            waiting.clear()  # after an error or Ctrl-C, the other threads stop at the end of their task

    count = min(threads, len(tasks)) - 1
    helpers = [_pool(os.getpid(), threads - 1).submit(work, None) for _ in range(count)]
    try:
        work(progress)
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]  # this waits for them
    for error in filter(None, errors):
        raise error


def start_helpers(task: Task, threads: int) -> None:
    """Run a task on each of the other threads. Nobody waits for them, or hears of their errors."""
    for _ in range(threads - 1):
        _pool(os.getpid(), threads - 1).submit(task)


def spans(length: int, step: int) -> list[slice]:
    if 0 < length <= step:
        return [slice(0, length)]
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def ceil_div(length: int, step: int) -> int:
    return -(-length // step)
