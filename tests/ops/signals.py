"""Signals that arrive while kernels run."""

import ctypes
import signal
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None)
_LIBC.signal.argtypes, _LIBC.signal.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_void_p
#: The first reaches the main thread. The second reaches whichever thread is running.
_TIMERS = {signal.ITIMER_REAL: signal.SIGALRM, signal.ITIMER_PROF: signal.SIGPROF}


@contextmanager
def arriving(interval=3e-4):
    """Their frames go on the interrupted stack.

    Python's own handlers would use faulthandler's spare stack, which hides a kernel whose stack
    pointer is not safe. This handler also lets a thread that spins at a barrier give way.
    """
    handler = ctypes.cast(_LIBC.sched_yield, ctypes.c_void_p)
    before = {number: _LIBC.signal(number, handler) for number in _TIMERS.values()}
    for timer in _TIMERS:
        signal.setitimer(timer, interval, interval)
    try:
        yield
    finally:
        for timer, number in _TIMERS.items():
            signal.setitimer(timer, 0)
            _LIBC.signal(number, signal.SIG_IGN)  # Drops one that is still on its way.
            _LIBC.signal(number, before[number])
