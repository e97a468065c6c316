"""Rewrites an upstream's names, URIs and results into what our callers see."""

from contextlib import suppress
from functools import partial

from mcpplatform.apps.upstreams.models import Promise, Tool, Upstream
from mcpplatform.functions.backend import public_name
from mcpplatform.functions.results import VALUE_KEY
from mcpplatform.protocol import content_blocks, sizes, ui, versions, wire
from mcpplatform.protocol.errors import ProtocolError
from mcpplatform.protocol.profiles import Profile
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.schemas import output_schemas

# These describe the hop to the upstream. Passed on, they would speak for this server.
_OWN_META = ("mcpplatform/", "io.modelcontextprotocol/")
_REWRITTEN = ("resultType", "_meta", "isError", "structuredContent")
_HINTS = {
    Promise.READ_ONLY.value: {"readOnlyHint": True, "idempotentHint": True},
    Promise.IDEMPOTENT.value: {"readOnlyHint": False, "idempotentHint": True},
}


class Output:
    """A tool's output schema as it is listed here, and its results made to fit that."""

    def __init__(self, declared: JsonObject) -> None:
        schema = output_schemas.portable(declared, trust_strings=False)
        # Clients of 2025 take only an object as structured content.
        self._wraps = declared.get("type") != "object"
        if self._wraps:
            schema = {"type": "object", "properties": {VALUE_KEY: schema}, "required": [VALUE_KEY]}
        elif "type" not in schema:  # It is nullable.
            schema = schema["anyOf"][0]
        self.schema = output_schemas.OutputSchema(schema, allow_unvalidated=True)

    @classmethod
    def of(cls, definition: JsonObject) -> "Output | None":
        declared = definition.get("outputSchema")
        return None if declared is None else cls(declared)

    def fitted(self, shown: JsonObject, original: JsonObject) -> JsonObject:
        """`shown`, with the structured content of `original` as far as the schema allows it."""
        value = original.get("structuredContent")
        if "structuredContent" in original and (fitting := self._with(shown, value)):
            return fitting
        if value is not None:
            wrapped = {VALUE_KEY: value} if self._wraps else value
            return self.schema.refitted(shown | {"structuredContent": wrapped})
        # Servers that forget structured content mostly have the same as text.
        has_value = not (shown.get("isError") or sizes.is_done_without_result(shown))
        if has_value and (text := output_schemas.text_of(shown)):
            with suppress(ValueError, ProtocolError):
                wire.check_depth(text.encode())
                if fitting := self._with(shown, wire.decode_exact(text)):
                    return fitting
            if fitting := self._with(shown, text):
                return fitting
        return self.schema.refitted(shown)

    def _with(self, shown: JsonObject, value: Json) -> JsonObject | None:
        structured = {VALUE_KEY: value} if self._wraps else value
        return shown | {"structuredContent": structured} if self.schema.fits(structured) else None


def public_uri(upstream: str, uri: str) -> str:
    """Prefix a URI's scheme, so that no upstream can stand in for another's resource.

    A host takes only `ui://` for a page, so there the prefix follows the scheme.
    """
    if uri.startswith(ui.SCHEME):
        return f"{ui.SCHEME}{upstream}+{uri.removeprefix(ui.SCHEME)}"
    return f"{upstream}+{uri}"


def profile(upstream: Upstream) -> Profile:
    """The server's own instructions speak of its tools by names that callers do not see."""
    served = upstream.profile
    if not served.instructions or "instructions" in (upstream.given_profile or {}):
        return served
    note = f"Here, the names of these tools and prompts begin with {upstream.name}_."
    return Profile(f"{served.instructions}\n\n{note}", served.icons, served.meta)


def entry(upstream: str, original: JsonObject) -> JsonObject:
    uris = {
        key: public_uri(upstream, original[key])
        for key in ("uri", "uriTemplate")
        if isinstance(original.get(key), str)
    }
    if uris:
        original = content_blocks.without_wrong_fields(original)
    return original | uris | {"name": public_name(upstream, None, original["name"])}


def tool_entry(
    upstream: str, tool: Tool, definition: JsonObject, output: Output | None
) -> JsonObject:
    listed = entry(upstream, definition)
    listed.pop("execution", None)  # Whether a call becomes a task is now for this server to say.
    listed["description"] = listed.get("description") or listed["name"]
    if hints := _HINTS.get(tool.promise):
        listed["annotations"] = (listed.get("annotations") or {}) | hints
    if meta := listed.get("_meta"):
        listed["_meta"] = ui.with_uris(meta, partial(public_uri, upstream))
    if output:
        listed["outputSchema"] = output.schema.listed
    return listed


def result(upstream: str, method: str, original: JsonObject, output: Output | None) -> JsonObject:
    shown = {k: value for k, value in original.items() if not (value is None or k in _REWRITTEN)}
    if meta := original.get("_meta"):
        meta = content_blocks.without_reserved(meta)
        if meta := {key: value for key, value in meta.items() if not key.startswith(_OWN_META)}:
            shown["_meta"] = ui.with_uris(meta, partial(public_uri, upstream))
    if method == versions.READ_RESOURCE:
        contents = map(content_blocks.well_formed_contents, shown["contents"])
        shown["contents"] = [_with_public_uri(upstream, each) for each in contents]
        shown["cacheScope"] = "private"  # Not everyone is granted the toolset.
    elif method == versions.GET_PROMPT:
        messages = shown["messages"]
        shown["messages"] = [m | {"content": _block(upstream, m["content"])} for m in messages]
    else:
        shown["content"] = [_block(upstream, each) for each in shown.get("content") or ()]
        if (failed := original.get("isError")) is not None:
            shown["isError"] = bool(failed) and str(failed).lower() != "false"
        if output:
            return output.fitted(shown, original)
        if (value := original.get("structuredContent")) is not None:
            shown["structuredContent"] = value if isinstance(value, dict) else {VALUE_KEY: value}
    return shown


def without_nulls(fields: JsonObject) -> JsonObject:
    """Python servers send null for a field that they leave out, and strict clients refuse that."""
    return {key: value for key, value in fields.items() if value is not None}


def _block(upstream: str, given: Json) -> JsonObject:
    block = content_blocks.well_formed(given)
    if block["type"] == "resource":
        return block | {"resource": _with_public_uri(upstream, block["resource"])}
    # A client fetches a link to the web for itself.
    if block["type"] == "resource_link" and not block["uri"].startswith(("https://", "http://")):
        return _with_public_uri(upstream, block)
    return block


def _with_public_uri(upstream: str, holder: JsonObject) -> JsonObject:
    return holder | {"uri": public_uri(upstream, holder["uri"])}
