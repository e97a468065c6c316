"""django-mcpz at its leanest: no middleware, no database, no authentication."""

import os
import secrets

import msgspec
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest
from django.urls import path
from django_mcpz.server import MCPServer, public

settings.configure(
    SECRET_KEY=secrets.token_urlsafe(),
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    USE_I18N=False,
    LOGGING_CONFIG=None,
)
app = get_wsgi_application()
server = MCPServer(name="bench", version="1", auth=public)


class Operands(msgspec.Struct):
    a: int
    b: int


class Sum(msgspec.Struct):
    result: int


@server.tool(description="Add two numbers.", read_only=True)
def add(request: HttpRequest, params: Operands) -> Sum:
    return Sum(params.a + params.b)


class Search(msgspec.Struct):
    customer: str
    tags: list[str]
    limit: int = 20
    least: float = 0


for number in range(int(os.environ.get("MANY_TOOLS", 0))):

    @server.tool(
        name=f"find_{number}",
        description="Count the orders of a customer that have all of these tags.",
        read_only=True,
    )
    def find(request: HttpRequest, params: Search) -> Sum:
        return Sum(params.limit)


urlpatterns = [path("mcp", server)]
