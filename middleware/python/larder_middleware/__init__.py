"""Django middleware that reports the SQL which each request ran, so that Larder can cache its response."""

import asyncio
import hmac
import os
from collections.abc import Callable
from typing import Any

from asgiref.sync import SyncToAsync, iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest
from django.http.response import HttpResponseBase

from .driver import watch_driver
from .request import Request
from .tasks import follow_tasks

__all__ = ["LarderMiddleware"]


class LarderMiddleware:
    """Put it first in MIDDLEWARE. It works under WSGI and ASGI, and takes its key from LARDER_UPSTREAM_KEY."""

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        if not settings.MIDDLEWARE[0].endswith("LarderMiddleware"):
            raise ImproperlyConfigured("LarderMiddleware must be first in MIDDLEWARE, so that it sees all SQL.")
        self.get_response = get_response
        self.key: bytes = os.environ.get("LARDER_UPSTREAM_KEY", "").strip().encode()
        self.is_async: bool = iscoroutinefunction(get_response)
        if self.is_async:
            markcoroutinefunction(self)
        if self.key:
            watch_driver()

    def __call__(self, incoming: HttpRequest) -> Any:
        if not self.key:
            return self.get_response(incoming)
        given = incoming.META.pop("HTTP_LARDER_REPORT", "")
        request = Request(is_reported=hmac.compare_digest(given.encode(), self.key))
        if self.is_async:
            return self._call_async(request, incoming)
        if isinstance(incoming, ASGIRequest):
            # Sync middleware further in has put this on a thread, and async views still run on the server's loop.
            follow_tasks(SyncToAsync.threadlocal.main_event_loop)
        with request:
            return _with_report(request, self.get_response(incoming))

    async def _call_async(self, request: Request, incoming: HttpRequest) -> HttpResponseBase:
        follow_tasks(asyncio.get_running_loop())
        with request:
            return _with_report(request, await self.get_response(incoming))


def _with_report(request: Request, response: HttpResponseBase) -> HttpResponseBase:
    if request.is_reported:
        if response.streaming:
            request.lose("its body is streamed")
        name, value = request.report()
        response[name] = value
    return response
