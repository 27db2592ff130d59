"""What one request has run."""

import base64
import json
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

MOST_STATEMENTS = 5000
# What proxies between the app and Larder usually let through.
LARGEST_HEADER = 32 * 1024
# A task that has run no statement for this many seconds is the app's own cache, if others still wait for it.
LONGEST_TASK = 10
STRAY = "a statement ran in a thread or a task that another request may share"

current: ContextVar["Request | None"] = ContextVar("larder_request", default=None)
# The tasks, each inside the one before, that a request has started and that other requests can await too.
shared_tasks: ContextVar[tuple["SharedTask", ...]] = ContextVar("larder_shared_tasks", default=())

_lock = threading.Lock()
_under_way: set["Request"] = set()
# For each request, or for none, how many of its statements are running whose results may reach others.
_strays: Counter["Request | None"] = Counter()
# The shared tasks that hold results and have not ended, with the time of their last statement.
_holding: dict["SharedTask", float] = {}


class SharedTask:
    has_ended = False

    def end(self, _: object) -> None:
        with _lock:
            self.has_ended = True
            _holding.pop(self, None)


class Login(NamedTuple):
    server: str
    database: str
    role: str


class Request:
    """Statements belong to it inside its `with` block."""

    def __init__(self, is_reported: bool) -> None:
        self.is_reported = is_reported
        self.has_ended = False
        self._lost: str | None = None
        self._logins: set[Login] = set()
        # In order, and without repeats.
        self._statements: dict[str, None] = {}

    def __enter__(self) -> None:
        self._token = current.set(self)
        if self.is_reported:
            with _lock:
                _under_way.add(self)
                if _strays or any(time.monotonic() - last < LONGEST_TASK for last in _holding.values()):
                    self.lose(STRAY)

    def __exit__(self, *_: object) -> None:
        self.has_ended = True
        current.reset(self._token)
        if self.is_reported:
            with _lock:
                _under_way.discard(self)

    def lose(self, reason: str) -> None:
        self._lost = self._lost or reason

    def record(self, sql: str, login: Login) -> None:
        self._logins.add(login)
        if len(self._statements) < MOST_STATEMENTS:
            self._statements[sql] = None
        else:
            self.lose("too many statements")

    def report(self) -> tuple[str, str]:
        """The header that reports it."""
        logins = list(self._logins) or [Login("", "", "")]
        if len({login[:2] for login in logins}) > 1:
            self.lose("it uses a second database")
        report = {
            "database": logins[0].database,
            "role": logins[0].role if len(logins) == 1 else "",
            "statements": [{"sql": sql, "values": [[]]} for sql in list(self._statements)],
        }
        text = base64.b64encode(zlib.compress(json.dumps(report).encode())).decode()
        if len(text) > LARGEST_HEADER:
            self.lose("the report is too large")
        return ("Larder-Lost", self._lost) if self._lost else ("Larder-Reads", text)


def under_way() -> Request | None:
    request = current.get()
    return None if request is None or request.has_ended else request


@contextmanager
def stray(owner: Request | None) -> Iterator[None]:
    """Around a statement whose result may reach any request. All but its owner lose track."""
    with _lock:
        _strays[owner] += 1
        for request in _under_way - {owner}:
            request.lose(STRAY)
    try:
        yield
    finally:
        with _lock:
            _holding.update({task: time.monotonic() for task in shared_tasks.get() if not task.has_ended})
            _strays[owner] -= 1
            if not _strays[owner]:
                del _strays[owner]
