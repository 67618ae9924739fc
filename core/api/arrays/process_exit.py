"""How this process will end, which decides how long a background write may be left alone."""

import ctypes
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from contextlib import suppress


def is_exiting() -> bool:
    """Whether the caller is an `atexit` handler, after which Python waits for no thread."""
    main = threading.main_thread()
    return threading.current_thread() is main and not main.is_alive()


def is_pool_worker() -> bool:
    """Whether the parent may kill this process between two tasks, or ignores its exit status."""
    if multiprocessing.parent_process() is None:
        return False
    # The workers of `ProcessPoolExecutor` and joblib are no daemons, and have no other mark.
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return multiprocessing.current_process().daemon or "_process_worker" in functions


def join_other_threads() -> None:
    """Waits for the threads that keep the process alive, the main one included."""
    this = threading.current_thread()
    while others := [
        each
        for each in threading.enumerate()
        if each.is_alive() and not each.daemon and each != this
    ]:
        others[0].join()


def fail(messages: Iterable[str]) -> None:
    """Prints `messages`, and makes 1 the exit status of a process that is already ending."""
    with suppress(OSError, ValueError):  # The program may have closed its streams.
        for message in messages:
            print(f"arrayfs: {message}", file=sys.stderr, flush=True)
        print(end="", flush=True)
    if multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn":
        os._exit(1)  # A forked child of multiprocessing is about to end in this way anyhow.
    # Python has no way to change the status now, and `os._exit` would lose the program's unflushed
    # files. So the C library calls `exit(1)` once Python has cleaned up.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)
