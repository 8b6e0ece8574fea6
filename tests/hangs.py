"""A pytest plugin that ends a hung test, where pytest-timeout alone would wait for ever.

pytest-timeout interrupts a test once, with a signal, and reports the line that it had reached. That
leaves three gaps: the test's `with` blocks may hang again while they unwind, its fixtures are torn
down with no limit after a failure, and native code that never returns does not see the signal.
"""

import faulthandler
import os
import signal
import sys
from collections.abc import Generator
from typing import Any

import pytest

# After the first interruption, a test gets this long for each further wait.
_REPEAT_SECONDS = 20
# So long after its timeout, a test that still runs has its stacks printed and its process ended.
_GRACE_SECONDS = 120

_STDERR = pytest.StashKey[int]()
_SETTINGS = pytest.StashKey[Any]()


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_STDERR] = os.dup(sys.__stderr__.fileno())  # Not captured yet.


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Any) -> Generator[None, bool, bool]:
    result = yield
    item.stash[_SETTINGS] = settings
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, settings.timeout, _REPEAT_SECONDS)
    stderr = item.config.stash[_STDERR]
    faulthandler.dump_traceback_later(settings.timeout + _GRACE_SECONDS, file=stderr, exit=True)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_timeout_cancel_timer() -> Generator[None, bool, bool]:
    faulthandler.cancel_dump_traceback_later()
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_exception_interact(node: pytest.Item | pytest.Collector) -> Generator[None, None, None]:
    """Starts the timers again for the teardown: pytest-timeout stops them at a failure."""
    yield
    if _SETTINGS in node.stash:
        node.config.hook.pytest_timeout_set_timer(item=node, settings=node.stash[_SETTINGS])
