"""An app that reads `items.v` in every way that can lose a statement. `/WAY/ID` answers with that row's value."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import django
import psycopg
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection, connections, models, transaction
from django.http import JsonResponse, StreamingHttpResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

ONE = "select v from items where id = %s"


def database(variable, **options):
    parts = conninfo_to_dict(os.environ[variable])
    named = {name.upper(): parts[name] for name in ("user", "password", "host", "port")}
    return {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"], "OPTIONS": options, **named}


def sync_only(get_response):
    return lambda request: get_response(request)


settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    SECRET_KEY="for tests",
    TIME_ZONE="Europe/Oslo",
    MIDDLEWARE=["larder_middleware.LarderMiddleware", *[f"{__name__}.sync_only"] * ("SYNC_ONLY" in os.environ)],
    DATABASES={
        "default": database("DATABASE_URL"),
        "alias": database("DATABASE_URL", server_side_binding=True),
        "second": database("SECOND_URL"),
        "replica": database("REPLICA_URL"),
    },
)
django.setup()


class Item(models.Model):
    v = models.IntegerField()

    class Meta:
        app_label = "tests"
        db_table = "items"


threads = ThreadPoolExecutor(3)
open_transaction = psycopg.connect(os.environ["DATABASE_URL"])
tasks = {}


def orm(id, alias="default"):
    return Item.objects.using(alias).get(id__in=[id, 0]).v


def callproc(id):
    with connection.cursor() as cursor:
        cursor.callproc("value_of", [id])
        return cursor.fetchone()[0]


def copy(id):
    with connection.cursor() as cursor, cursor.copy(f"copy ({ONE % id}) to stdout") as rows:
        [(value,)] = rows.rows()
        return int(value)


def second(id):
    connections["second"].cursor().execute("select 1")
    return orm(id)


def counted(id):
    Item.objects.filter(id=id).update(v=models.F("v"))
    return orm(id)


async def direct(id):
    async with await psycopg.AsyncConnection.connect(os.environ["DATABASE_URL"]) as own, own.transaction():
        return (await (await own.execute(ONE, [id])).fetchone())[0]


async def read_all():
    rows = await sync_to_async(lambda: dict(Item.objects.values_list("id", "v")))()
    await asyncio.sleep(0.05)
    tasks.clear()
    return rows


async def shared(id):
    loop = asyncio.get_running_loop()
    await Item.objects.filter(id=0).aexists()
    if loop not in tasks:
        tasks[loop] = asyncio.create_task(read_all())
    return (await tasks[loop])[id]


async def async_orm(id):
    return (await Item.objects.aget(id=id)).v


WAYS = {
    "orm": orm,
    "alias": lambda id: orm(id, "alias"),
    "atomic": transaction.atomic(orm),
    "iterator": lambda id: sum(item.v for item in Item.objects.filter(id=id).iterator()),
    "callproc": callproc,
    "queue": lambda id: threads.submit(orm, id).result() + 0 * orm(id),
    "transaction": lambda id: open_transaction.execute(ONE, [id]).fetchone()[0],
    "cursor": copy,
    "second": second,
    "replica": lambda id: orm(id, "replica"),
    "counted": counted,
    "cookie": orm,
}
ASYNC_WAYS = {"async": async_orm, "direct": direct, "shared": shared}


def view(_, way, id):
    response = JsonResponse(WAYS[way](id), safe=False)
    if way == "cookie":
        response.set_cookie("csrf", "x")
    return response


async def async_view(_, way, id):
    return JsonResponse(await ASYNC_WAYS[way](id), safe=False)


urlpatterns = [
    path("stream/<int:id>", lambda _, id: StreamingHttpResponse([str(orm(id))])),
    *(path(f"{way}/<int:id>", async_view, {"way": way}) for way in ASYNC_WAYS),
    path("<way>/<int:id>", view),
]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
