"""Whenever Ctrl-C comes, every array holds a whole value."""

import contextlib
import ctypes
import itertools
import signal
import sys
import threading
import time

import pytest

import jitcore as jc
from jitcore.backends import interrupts
from jitcore.backends.interrupts import Hold
from jitcore.backends.llvm import launcher

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX signals")
on_the_host = pytest.mark.parametrize("t", ["reference", "llvm"], indirect=True)
_WATCHED = "scheduler.py", "commands.py", "launcher.py", "interrupts.py", "function>"


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(number, before)


def interrupted_at(line, action):
    """Send Ctrl-C before the runtime's line number `line`. False if it runs fewer lines."""
    count = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(count) == line:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.endswith(_WATCHED) else None

    before, raised = sys.gettrace(), False
    with handling(signal.SIGINT, signal.default_int_handler):
        sys.settrace(trace)
        try:
            action()
        except KeyboardInterrupt:
            raised = True
        finally:
            sys.settrace(before)
    assert raised == (next(count) > line)
    return raised


@pytest.fixture(autouse=True)
def _mend_the_lock():
    """A tracer can raise where a signal cannot: between a `with` block and the lock's release."""
    from jitcore.tracing.node import lock

    yield
    while lock._is_owned():
        lock.release()


def test_ctrl_c_at_every_line_of_an_evaluation(t):
    for line in itertools.count():
        alone, shared, index = t.Float(1, 2, 3), t.Float(4, 5, 6), t.UInt32(0, 1)
        other = t.Float(shared)
        jc.scatter_add(alone, 10, index)
        jc.scatter_add(shared, 10, index)
        raised = interrupted_at(line, jc.eval)
        assert [list(x) for x in (alone, shared, other)] == [[11, 12, 3], [14, 15, 6], [4, 5, 6]]
        if not raised:
            break
    assert line > 50


def test_ctrl_c_at_every_line_of_a_replay(native):
    step = jc.freeze(lambda total, index: jc.scatter_add(total, 10, index))
    index = native.UInt32(0, 1)
    for _ in range(4):
        step(native.Float(1, 2, 3), index)
    for line in itertools.count():
        total = native.Float(1, 2, 3)
        raised = interrupted_at(line, lambda total=total: step(total, index))
        assert list(total) in ([1, 2, 3], [11, 12, 3])
        if not raised:
            break
    assert line > 10


def count_up(t, total, limits):
    """Add 1 to an element in each round of a loop, which is endless for a limit below 0."""
    lane = jc.arange(t.UInt32, len(limits))

    def body(i):
        jc.scatter_add(total, 1, lane)
        return ((i + 1) & 0xFFFF,)

    limit = t.Int32(limits)
    jc.while_loop((t.Int32(0),), lambda i: i != limit, body)


@contextlib.contextmanager
def alarm_in_the_kernel(handler):
    def arm(launch):
        if launch["type"] is jc.KernelType.JIT:
            signal.setitimer(signal.ITIMER_REAL, 0.01)

    with handling(signal.SIGALRM, handler), jc.launch_hooks.add(before=arm):
        yield


@on_the_host
@pytest.mark.parametrize("way", ["copy", "rehearsal", "shared"])
def test_an_endless_loop_stops_and_its_writes_are_undone(t, way, monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE", 0.02)
    monkeypatch.setattr(launcher, "_COPY_RATE", 1 if way == "rehearsal" else 1e30)
    total, bystander = t.UInt32(10, 20, 30), t.Float(1, 2, 3)
    for limits in [1, 2], [2, 1], [5, -1]:
        kept = t.UInt32(total) if way == "shared" else None
        count_up(t, total, limits)
        jc.scatter_add(bystander, 1, t.UInt32(0, 2))
        if -1 not in limits:
            jc.eval()
    with alarm_in_the_kernel(signal.default_int_handler), pytest.raises(KeyboardInterrupt) as info:
        jc.eval()
    assert "undone" in info.value.__notes__[0]
    assert list(total) == [13, 23, 30] and list(bystander) == [4, 2, 6]
    del info, kept


@on_the_host
def test_a_handler_waits_for_a_short_kernel_and_reads_its_result(t):
    total, seen = t.UInt32(10, 20), []
    count_up(t, total, [3, 4])
    hook = jc.launch_hooks.add(before=lambda _: seen or signal.raise_signal(signal.SIGTERM))
    with handling(signal.SIGTERM, lambda *_: seen.append(list(total))), hook:
        jc.eval()
    assert seen == [[13, 24]]


def test_a_scatter_copies_nothing(t, launches):
    total = t.Float(1, 2, 3)
    address = total._node.buffer.address
    jc.scatter_add(total, 1, t.UInt32(0, 1))
    jc.eval()
    assert total._node.buffer.address == address and not launches(jc.KernelType.Memcpy)


def test_an_interrupt_from_a_hook_after_the_launch_does_not_repeat_the_write(t):
    def interrupt(_):
        raise KeyboardInterrupt

    total = t.Float(1, 2, 3)
    jc.scatter_add(total, 1, t.UInt32(0, 1))
    with jc.launch_hooks.add(after=interrupt), pytest.raises(KeyboardInterrupt):
        jc.eval()
    assert list(total) == [2, 3, 3]


def test_holds_nest_and_deliver_every_signal_at_the_end():
    order = []
    with (
        handling(signal.SIGINT, signal.default_int_handler),
        handling(signal.SIGUSR1, lambda *_: order.append("handler")),
    ):
        with pytest.raises(KeyboardInterrupt), Hold():
            with Hold():
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGUSR1)
            order.append("block")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert order == ["block", "handler"]


def test_a_hold_in_another_thread_holds_nothing_back():
    inside, done = threading.Event(), threading.Event()

    def work():
        with Hold():
            inside.set()
            done.wait(10)

    (thread := threading.Thread(target=work)).start()
    inside.wait(10)
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
        time.sleep(1)
    done.set()
    thread.join()


def test_a_hold_keeps_the_handler_of_a_native_library():
    native = ctypes.CDLL(None).signal
    native.restype, native.argtypes = ctypes.c_void_p, [ctypes.c_int, ctypes.c_void_p]
    with handling(signal.SIGUSR1, lambda *_: None):
        native(signal.SIGUSR1, int(signal.SIG_IGN))
        with Hold():
            pass
        assert native(signal.SIGUSR1, int(signal.SIG_IGN)) == int(signal.SIG_IGN)
