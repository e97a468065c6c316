"""The OpenAPI schema and its browsable form. They hold no data, so they need no key."""

from functools import cache

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.renderers import OpenApiJsonRenderer


@require_safe
def schema(request: HttpRequest) -> HttpResponse:
    return HttpResponse(_document(), content_type="application/json")


@require_safe
def page(request: HttpRequest) -> HttpResponse:
    return render(request, "api/reference.html")


@cache
def _document() -> bytes:
    document = SchemaGenerator().get_schema(public=True)  # type: ignore[no-untyped-call]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return bytes(OpenApiJsonRenderer().render(document, renderer_context={}))
