"""Everything that this process can serve, and the part of it that a caller may see."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache

from django.conf import settings
from msgspec import Raw

from apps.authoring import Caller, Toolset
from apps.authoring.errors import DefinitionError
from apps.authoring.toolset import Listing, watchers
from apps.catalog import builtin, loading, switches
from apps.catalog.compiling import CompiledToolset
from apps.catalog.operations import Operation
from apps.events import bus
from apps.protocol import cursors, versions, wire
from apps.protocol.wire import JsonObject

TOPIC = "catalog"
MAX_URI = 8192
_LISTINGS = {
    versions.CALL_TOOL: "tools",
    versions.GET_PROMPT: "prompts",
    versions.READ_RESOURCE: "resources",
}


class Catalog:
    def __init__(self, compiled: Iterable[CompiledToolset]) -> None:
        self.toolsets: dict[str, CompiledToolset] = {}
        self._operations: dict[tuple[str, str], Operation] = {}
        self._entries: dict[str, list[tuple[str, str, Raw]]] = {}
        self._templates: list[Operation] = []
        for each in compiled:
            toolset = each.toolset
            first = self.toolsets.setdefault(toolset.name, each).toolset
            if first is not toolset:
                raise _clash(f"toolset {toolset.name!r}", toolset.location, first.location)
            for operation in each.operations:
                self._add(operation)
        for entries in self._entries.values():
            entries.sort(key=lambda entry: entry[0])
        self._visible_entries = lru_cache(maxsize=256)(self._select)

    def operations(self) -> Iterable[Operation]:
        return self._operations.values()

    def find(self, method: str, name: str, caller: Caller | None) -> Operation | None:
        """To a caller without access it does not exist. `caller=None` sees everything."""
        operation = self._operations.get((method, name))
        return operation if operation and _visible(operation.toolset, caller) else None

    def resolve(
        self, method: str, name: str, caller: Caller | None
    ) -> tuple[Operation, JsonObject] | None:
        """Like `find`, but a URI may also match a template, whose variables come with it."""
        operation = self.find(method, name, caller)
        if operation and not operation.template:
            return operation, {}
        if method == versions.READ_RESOURCE and len(name) <= MAX_URI and name.isprintable():
            for operation in self._templates:
                assert operation.template
                variables = operation.template.match(name)
                if variables is not None and _visible(operation.toolset, caller):
                    return operation, variables
        return None

    def visible_to(self, caller: Caller) -> frozenset[str]:
        toolsets = self.toolsets.items()
        return frozenset(name for name, each in toolsets if _visible(each.toolset, caller))

    def page(self, listing: str, caller: Caller, cursor: str | None) -> JsonObject:
        names, entries = self._visible_entries(listing, self.visible_to(caller), switches.off)
        start = bisect_right(names, cursors.read(listing, cursor)) if cursor else 0
        end = start + settings.MCP_PAGE_SIZE
        more = {"nextCursor": cursors.after(listing, names[end - 1])} if end < len(names) else {}
        return {listing: entries[start:end], **more}

    def _add(self, operation: Operation) -> None:
        definition = operation.definition
        name = definition.uri or operation.name
        first = self._operations.setdefault((operation.method, name), operation)
        if first is not operation:
            what = f"{definition.kind} {name!r}"
            raise _clash(what, definition.location, first.definition.location)
        if operation.template:
            self._templates.append(operation)
        listing = "resourceTemplates" if operation.template else _LISTINGS[operation.method]
        entry = name, operation.toolset.name, Raw(wire.encode(operation.describe()))
        self._entries.setdefault(listing, []).append(entry)

    def _select(
        self, listing: str, toolsets: frozenset[str], off: frozenset[str]
    ) -> tuple[list[str], list[Raw]]:
        chosen = [entry for entry in self._entries.get(listing, ()) if entry[1] in toolsets]
        if listing == "tools":
            chosen = [entry for entry in chosen if entry[0] not in off]
        return [entry[0] for entry in chosen], [entry[2] for entry in chosen]


_current: Catalog | None = None


def current() -> Catalog:
    return _current or install(loading.discover())


def install(toolsets: Iterable[Toolset]) -> Catalog:
    global _current
    _current = Catalog(map(CompiledToolset, [builtin.platform, *toolsets]))
    return _current


def _visible(toolset: Toolset, caller: Caller | None) -> bool:
    return not caller or caller.may_use(toolset.name, toolset.team) or toolset is builtin.platform


def _clash(what: str, location: str, first: str) -> DefinitionError:
    return DefinitionError(f"{location}: the {what} is already defined at {first}.")


def _announce(toolset: Toolset, listing: Listing, uri: str | None) -> None:
    global _current
    if _current is None or toolset.name not in _current.toolsets:
        return
    if uri is None:
        _current = Catalog({**_current.toolsets, toolset.name: CompiledToolset(toolset)}.values())
    bus.publish(TOPIC, {"toolset": toolset.name, "listing": listing, "uri": uri})


def _announce_switch(toolset: str) -> None:
    # Only here: each process reads the switches for itself.
    bus.publish_here(TOPIC, {"toolset": toolset, "listing": "tools", "uri": None})


watchers.append(_announce)
bus.subscribe(switches.CHANGED, _announce_switch)
