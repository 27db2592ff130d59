"""Watches psycopg's cursors. Django's own `execute_wrapper` misses other aliases, threads and `callproc`."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from psycopg.pq import TransactionStatus

from .request import Login, Request, shared_tasks, stray, under_way

SETS_THE_ROLE = re.compile(
    r"\s*(set\s+(session\s+|local\s+)?(role|session\s+authorization)\b|select\s+set_config\s*\(\s*'role')",
    re.IGNORECASE,
)


@dataclass
class Session:
    has_other_role: bool = False
    # The request that began its transaction.
    opener: Request | None = None


_sessions: WeakKeyDictionary[Any, Session] = WeakKeyDictionary()


@cache
def watch_driver() -> None:
    for cursor in (psycopg.Cursor, psycopg.ServerCursor):
        _patch(cursor, "execute", _execute)
    for async_cursor in (psycopg.AsyncCursor, psycopg.AsyncServerCursor):
        _patch(async_cursor, "execute", _execute_async)
    for kind in (psycopg.Cursor, psycopg.AsyncCursor):
        for name in ("copy", "executemany", "stream"):
            _patch(kind, name, _unreported)
    for connection in (psycopg.Connection, psycopg.AsyncConnection):
        _patch(connection, "transaction", _transaction)


def _patch(owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(wrap(original)))


def _execute(original: Any) -> Any:
    def execute(cursor: Any, query: Any, params: Any = None, **options: Any) -> Any:
        with _running(cursor, query, params):
            return original(cursor, query, params, **options)

    return execute


def _execute_async(original: Any) -> Any:
    async def execute(cursor: Any, query: Any, params: Any = None, **options: Any) -> Any:
        with _running(cursor, query, params):
            return await original(cursor, query, params, **options)

    return execute


def _unreported(original: Any) -> Any:
    def call(cursor: Any, *arguments: Any, **options: Any) -> Any:
        request = under_way()
        if request:
            request.lose(f"it uses {original.__name__}()")
        with _ownership(request):
            return original(cursor, *arguments, **options)

    return call


def _transaction(original: Any) -> Any:
    def transaction(connection: Any, *arguments: Any, **options: Any) -> Any:
        _session(connection, under_way())
        return original(connection, *arguments, **options)

    return transaction


def _session(connection: Any, request: Request | None) -> Session:
    """For a connection that is about to send something."""
    session = _sessions.get(connection) or _sessions.setdefault(connection, Session())
    if connection.pgconn.transaction_status == TransactionStatus.IDLE:
        session.opener = request
    return session


def _ownership(request: Request | None) -> AbstractContextManager[None]:
    return stray(request) if request is None or shared_tasks.get() else nullcontext()


def _running(cursor: Any, query: Any, params: Any) -> AbstractContextManager[None]:
    request = under_way()
    session = _session(cursor.connection, request)
    if isinstance(query, str) and SETS_THE_ROLE.match(query):
        session.has_other_role = True
    if request and request.is_reported:
        if session.opener is not request:
            request.lose("it is in a transaction that another request began")
        try:
            _record(request, session, cursor, query, params)
        except Exception:  # noqa: BLE001 The app's own call will raise what is wrong with it, if anything is.
            request.lose("a statement cannot be written as text")
    return _ownership(request)


def _record(request: Request, session: Session, cursor: Any, query: Any, params: Any) -> None:
    info = cursor.connection.info
    if info.parameter_status("in_hot_standby") == "on":
        request.lose("it reads a replica")
    # With its values as literals, which keeps their types.
    writer = cursor if hasattr(cursor, "mogrify") else psycopg.ClientCursor(cursor.connection)
    role = "" if session.has_other_role or "role" in info.options else info.user
    request.record(writer.mogrify(query, params), Login(f"{info.host}:{info.port}", info.dbname, role))
