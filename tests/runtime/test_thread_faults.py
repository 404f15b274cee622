"""A fault reaches the thread that launched the kernel, and those that read its results."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitcore as jc


def elsewhere(action):
    """The result of a thread that has ended."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def stray(t, index=7):
    return jc.gather(t.Float, t.Float(1, 2), t.UInt32(1, index))


def launched(array):
    jc.eval(array)
    return array


def unrelated(t):
    values = list(jc.gather(t.Float, t.Float(1, 2), t.UInt32(1, 0)) * 2)
    jc.sync_thread()
    return values


def test_a_fault_waits_for_its_owner(t):
    found = launched(stray(t))
    assert elsewhere(lambda: unrelated(t)) == [4, 2]
    with pytest.raises(IndexError, match="index 7"):
        found.numpy()
    assert list(found) == [2, 0]


def test_each_thread_gets_its_own_fault(t):
    found = launched(stray(t, 7))
    with pytest.raises(IndexError, match="index 8"):
        elsewhere(lambda: stray(t, 8).numpy())
    with pytest.raises(IndexError, match="index 7"):
        found.numpy()


def copied_by_a_write(t, found):
    copy = t.Float(found)
    jc.scatter_add(copy, 1, t.UInt32(0, 0))
    return copy


@pytest.mark.parametrize(
    "use",
    [
        lambda t, found: found,
        lambda t, found: jc.sum(launched(found * 2)),
        lambda t, found: t.TensorXf(found, (1, 2)) @ t.TensorXf(np.ones((2, 2))),
        copied_by_a_write,
    ],
)
def test_a_fault_follows_the_results_of_a_thread_that_has_ended(t, use):
    found = elsewhere(lambda: launched(stray(t)))
    assert list(t.Float(1, 2) * 2) == [2, 4]
    assert elsewhere(lambda: unrelated(t)) == [4, 2]
    with pytest.raises(IndexError, match="index 7"):
        use(t, found).numpy()
    assert list(found) == [2, 0]


def test_a_fault_is_not_lost_to_a_thread_that_evaluates_our_array(t):
    found = stray(t)
    with pytest.raises(IndexError):
        elsewhere(found.numpy)
    with pytest.raises(IndexError):
        found.numpy()
    assert list(found) == [2, 0]


def test_what_is_computed_after_a_fault_was_heard_is_clean(t):
    found = stray(t)
    with pytest.raises(IndexError):
        found.numpy()
    later = launched(found + 1)
    assert elsewhere(lambda: list(later)) == [3, 1]


def test_the_main_thread_inherits_a_fault_that_nobody_saw(t):
    elsewhere(lambda: jc.eval(stray(t)))
    with pytest.raises(IndexError, match="index 7"):
        jc.sync_thread()
    jc.sync_thread()


def test_a_failed_hook_raises_in_the_launching_thread(t):
    with jc.launch_hooks.add(after=lambda _: 1 / 0):
        jc.opaque(t.Float, 1, 3)  # A fill is no evaluation, so the failure waits.
    assert elsewhere(lambda: unrelated(t)) == [4, 2]
    with pytest.raises(ZeroDivisionError):
        jc.sync_thread()
