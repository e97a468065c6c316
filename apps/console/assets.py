"""Static files, straight from the installed packages, so that there is nothing to collect."""

import mimetypes
from pathlib import Path

from django.contrib.staticfiles import finders
from django.http import Http404, HttpRequest, HttpResponse
from django.views.decorators.cache import cache_control
from django.views.decorators.gzip import gzip_page
from django.views.decorators.http import conditional_page, require_safe

# No segment starts with a dot, so no path leads out of a static folder.
PATH = r"(?P<path>(?:[\w-][\w.-]{0,99}/){0,9}[\w-][\w.-]{0,99})"
FRESH_SECONDS = 3600


@require_safe
@cache_control(public=True, max_age=FRESH_SECONDS)
@gzip_page
@conditional_page
def serve(request: HttpRequest, path: str) -> HttpResponse:
    found = finders.find(path) if path.isascii() else None
    if not found or not Path(found).is_file():
        raise Http404
    # Whole, since Django under ASGI warns about every file that is streamed.
    content_type = mimetypes.guess_type(found)[0] or "application/octet-stream"
    return HttpResponse(Path(found).read_bytes(), content_type=content_type)
