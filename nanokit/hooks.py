"""Changing what a module of a stock model does, for one block of code in one thread.

A server calls one model from several threads, so a hook that is added for the length of a call would run in the others.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LOCK = threading.Lock()
_THREAD = threading.local()  # its attributes are this thread's wrappers, by module


@contextmanager
def around(module: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within it, this thread's `module(*inputs)` is `wrapper(forward, *inputs)`. An outer block's comes first."""
    prepare(module)
    wrappers = vars(_THREAD).setdefault(str(id(module)), [])
    wrappers.append(wrapper)
    try:
        yield
    finally:
        wrappers.pop()


def prepare(*modules: Any) -> None:
    """The one lasting change, which does nothing outside `around`."""
    with _LOCK:
        for module in modules:
            if "_call_impl" not in vars(module):  # that is `forward` with the module's own hooks around it
                module._call_impl = functools.partial(_dispatch, module, module._call_impl)


def _dispatch(module: Any, forward: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
    for wrapper in reversed(vars(_THREAD).get(str(id(module)), [])):
        forward = functools.partial(wrapper, forward)
    return forward(*inputs, **named)
