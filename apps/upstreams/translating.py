"""An upstream's names, URIs and results as our callers see them."""

from apps.catalog.operations import public_name
from apps.catalog.results import VALUE_KEY
from apps.protocol import versions
from apps.protocol.wire import Json, JsonObject
from apps.upstreams.models import Promise, Tool

# These describe the hop to the upstream. Passed on, they would speak for this server.
_OWN_META = ("mcpplatform/", "io.modelcontextprotocol/")
_HINTS = {
    Promise.READ_ONLY.value: {"readOnlyHint": True, "idempotentHint": True},
    Promise.IDEMPOTENT.value: {"readOnlyHint": False, "idempotentHint": True},
}


def public_uri(upstream: str, uri: str) -> str:
    """The prefix goes into the scheme, so that no upstream can stand in for another's resource."""
    return f"{upstream}+{uri}"


def entry(upstream: str, original: JsonObject) -> JsonObject:
    uris = {
        key: public_uri(upstream, original[key])
        for key in ("uri", "uriTemplate")
        if isinstance(original.get(key), str)
    }
    return original | uris | {"name": public_name(upstream, None, original["name"])}


def tool_entry(upstream: str, tool: Tool, definition: JsonObject) -> JsonObject:
    listed = entry(upstream, definition)
    listed.pop("execution", None)  # Whether a call becomes a task is now for this server to say.
    listed["description"] = listed.get("description") or listed["name"]
    if hints := _HINTS.get(tool.promise):
        listed["annotations"] = (listed.get("annotations") or {}) | hints
    if wraps_output(definition):
        inner = dict(listed["outputSchema"])
        shared = {
            key: inner.pop(key) for key in ("$schema", "$defs", "definitions") if key in inner
        }
        wrapper = {"type": "object", "properties": {VALUE_KEY: inner}, "required": [VALUE_KEY]}
        listed["outputSchema"] = wrapper | shared
    return listed


def wraps_output(definition: JsonObject) -> bool:
    """Clients of 2025 take only an object as structured content."""
    schema = definition.get("outputSchema")
    return isinstance(schema, dict) and schema.get("type") != "object"


def result(upstream: str, method: str, original: JsonObject, *, wrap: bool) -> JsonObject:
    shown = {key: value for key, value in original.items() if key not in ("resultType", "_meta")}
    meta = original.get("_meta") or {}
    if meta := {key: value for key, value in meta.items() if not key.startswith(_OWN_META)}:
        shown["_meta"] = meta
    if method == versions.READ_RESOURCE:
        shown["contents"] = [_located(upstream, each) for each in shown["contents"]]
        shown["cacheScope"] = "private"  # Not everyone is granted the toolset.
    elif method == versions.GET_PROMPT:
        messages = shown["messages"]
        shown["messages"] = [m | {"content": _block(upstream, m["content"])} for m in messages]
    else:
        shown["content"] = [_block(upstream, each) for each in shown.get("content") or ()]
        structured: Json = shown.pop("structuredContent", None)
        if structured is not None or (wrap and "structuredContent" in original):
            is_bare = wrap or not isinstance(structured, dict)
            shown["structuredContent"] = {VALUE_KEY: structured} if is_bare else structured
    return shown


def _block(upstream: str, block: JsonObject) -> JsonObject:
    if block["type"] == "resource":
        return block | {"resource": _located(upstream, block["resource"])}
    # A client fetches a link to the web for itself.
    if block["type"] == "resource_link" and not block["uri"].startswith(("https://", "http://")):
        return _located(upstream, block)
    return block


def _located(upstream: str, holder: JsonObject) -> JsonObject:
    return holder | {"uri": public_uri(upstream, holder["uri"])}
