"""Marks the asyncio tasks that requests start, since several requests can await one task."""

import asyncio
from contextvars import copy_context
from typing import Any
from weakref import WeakSet

from .request import SharedTask, shared_tasks, under_way

_followed: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


def follow_tasks(loop: asyncio.AbstractEventLoop) -> None:
    if loop in _followed:
        return
    _followed.add(loop)
    earlier: Any = loop.get_task_factory()

    def create(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        return earlier(loop, work, **options) if earlier else asyncio.Task(work, loop=loop, **options)

    def factory(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        # asgiref starts a task for each switch from sync code, which only that code awaits.
        if under_way() is None or getattr(work, "__qualname__", "").startswith("AsyncToSync."):
            return create(loop, work, **options)
        context = (options.pop("context", None) or copy_context()).copy()
        shared = SharedTask()
        context.run(shared_tasks.set, (*shared_tasks.get(), shared))
        task = context.run(create, loop, work, **options)
        task.add_done_callback(shared.end)
        return task

    loop.set_task_factory(factory)
