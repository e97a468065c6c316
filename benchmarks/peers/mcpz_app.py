"""django-mcpz at its leanest: no middleware, no database, no authentication."""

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


urlpatterns = [path("mcp", server)]
