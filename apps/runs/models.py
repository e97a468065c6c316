"""The tables of runs, their journals, events and idempotency keys, and unexpected errors."""

import time
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from datetime import timedelta
from typing import Any, Self

from django.conf import settings
from django.contrib.auth.models import User
from django.db import models

from mcpplatform.apps.access import people
from mcpplatform.apps.database import clock, encryption, randomness
from mcpplatform.apps.database.encryption import Stored
from mcpplatform.apps.database.fields import JsonText
from mcpplatform.apps.runs import originals
from mcpplatform.apps.runs.states import (
    FINISHED,
    NEXT,
    Awaiting,
    EntryState,
    EventSource,
    EventState,
    KeySource,
    Kind,
    RunStatus,
)
from mcpplatform.apps.runs.stored_results import RESULT_OF, ResultText
from mcpplatform.protocol.wire import Json, JsonObject
from mcpplatform.serialization import canonical
from mcpplatform.serialization.sensitive import SensitiveValues

RUN_ID = r"run_[0-9a-f]{36}"
# A run's id has its host's time, and its row the database's.
CLOCKS_DIFFER = timedelta(hours=1)
DEFAULT_QUEUE = "default"
# Each can hold megabytes.
LARGE_COLUMNS = ("arguments", "given", "sealed", "result", "ending", "sensitive", "originals")
OUTCOME_COLUMNS = ("result", "error", "ending")
# In place of a digest of inputs, from which a short value could be guessed.
SEALED_INPUTS = "sealed"
# The parts of an entry's request that its author words, and that may so quote an argument.
_WORDED = ("message", "params", "checked_by", "problem", "outdated", "key", "item")


def new_run_id() -> str:
    """An id that is ordered by time, so that indexes grow at one end, with 100 random bits."""
    return f"run_{time.time_ns() // 1_000_000:011x}{randomness.hex_digits(25)}"


def first_run_id(timestamp: float) -> str:
    """The lowest id of a run that a host begins at this time or later."""
    milliseconds = max(0, min(int(1000 * timestamp), 16**11 - 1))
    return f"run_{milliseconds:011x}".ljust(40, "0")


class RunQuerySet(models.QuerySet["Run"]):
    def visible_to(self, user: User) -> "RunQuerySet":
        """A person's own runs, and those of the toolsets of teams that they decide for."""
        if user.is_superuser:
            return self
        return self.filter(
            models.Q(user=user) | models.Q(team__in=people.teams_of(user, deciding=True))
        )

    def for_lists(self) -> "RunQuerySet":
        return self.select_related("user").defer(*LARGE_COLUMNS)


class Run(models.Model):
    id = models.CharField(primary_key=True, max_length=40, default=new_run_id)

    # Who asked.
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, db_index=False)
    client_id = models.CharField(max_length=200, blank=True)
    credential = models.CharField(max_length=200)
    only_toolsets = JsonText(null=True)  # Those that its key or token was limited to.
    client = JsonText()
    trace = JsonText(null=True)  # The span that began it, which all of its work goes under.
    # The workflow that called it. It may be purged first.
    parent = models.ForeignKey(
        "self", models.DO_NOTHING, "children", null=True, db_index=False, db_constraint=False
    )

    # What for. `name` is a tool's or prompt's name, or a resource's URI.
    method = models.CharField(max_length=32)
    name = models.TextField()
    toolset = models.CharField(max_length=64)
    team = models.CharField(max_length=64)
    version = models.CharField(max_length=64, blank=True)
    # The tool as the process that accepted the call had it. See `engine.compatibility`.
    fingerprint = models.CharField(max_length=32, blank=True, default="", db_default="")
    gates = JsonText(null=True)
    queue = models.CharField(max_length=64)
    arguments = JsonText()  # With defaults resolved and secrets masked.
    given = JsonText(null=True)  # As sent, where that differs and holds no secret.
    sealed = models.TextField(blank=True)  # Both forms, encrypted, where there is a secret.
    # Encrypted, if it has sensitive values: the arguments as approvers see them, and those values.
    sensitive = models.TextField(blank=True, default="", db_default="")
    originals = models.TextField(blank=True, default="", db_default="")  # Of its outcome.
    digest = models.CharField(max_length=64)
    guarded = models.BooleanField(default=False)  # It has a key or a gate, or is a workflow.

    # How it stands. `due_at` is when the sweeper looks next: a lease's end, a timer, an expiry.
    # On a failed run, it is how long its user may still confirm what their client declined.
    status = models.CharField(max_length=16, choices=RunStatus)
    awaiting = models.CharField(max_length=16, choices=Awaiting, blank=True)
    note = JsonText(default="")
    reported = JsonText(null=True)  # The epoch, count and total of its latest progress.
    epoch = models.PositiveIntegerField(default=0)
    due_at = models.DateTimeField(null=True)
    round = models.PositiveIntegerField(default=0)
    detached = models.BooleanField(default=False)
    cancel_requested = models.BooleanField(default=False)
    started = models.BooleanField(default=False)
    took_effect = models.BooleanField(default=False)
    broke_off = models.BooleanField(default=False, db_default=False)  # In the middle of a write.
    duplicates = models.PositiveIntegerField(default=0)
    crashes = models.PositiveSmallIntegerField(default=0, db_default=0)  # See `runs.crashes`.

    # How it ended: with a result, or with a JSON-RPC error.
    result = ResultText(null=True)
    error = JsonText(null=True)
    fault = models.CharField(max_length=32, blank=True)
    ending = JsonText(null=True)  # How it will end, while it is being undone. See `endings`.
    undo_failed = models.BooleanField(default=False, db_default=False)  # Until a person says.

    created_at = models.DateTimeField(default=clock.now)
    updated_at = models.DateTimeField(default=clock.now)
    finished_at = models.DateTimeField(null=True)
    delivered_at = models.DateTimeField(null=True)

    objects = RunQuerySet.as_manager()

    # The entries that wait for the caller's answer, where whoever loaded the run needs them.
    questions: "tuple[Entry, ...]" = ()
    # Its user's name, if they could confirm all of those in the console but for a sign-in.
    lacks_sign_in = ""
    _opened: tuple[str, SensitiveValues] = ("", SensitiveValues(()))

    class Meta:
        indexes = [
            models.Index(fields=["user", "-id"], name="mcp_runs_by_user"),
            models.Index(fields=["team", "-id"], name="mcp_runs_by_team"),
            models.Index(fields=["status", "due_at"], name="mcp_runs_due"),
            # Counts the waiting runs without reading them. A call that never waits skips it.
            models.Index(
                fields=["status", "team", "awaiting"],
                name="mcp_runs_waiting",
                condition=models.Q(status="waiting"),
            ),
            # What they need of a worker, likewise. The second has those with a URI for a name.
            models.Index(
                fields=["name", "version", "queue", "toolset", "team"],
                name="mcp_runs_waiting_tools",
                condition=models.Q(status="waiting", method="tools/call"),
            ),
            models.Index(
                fields=["method"],
                name="mcp_runs_waiting_others",
                condition=models.Q(status="waiting") & ~models.Q(method="tools/call"),
            ),
            models.Index(
                fields=["user"], name="mcp_runs_open", condition=models.Q(finished_at=None)
            ),
            models.Index(
                fields=["finished_at"],
                name="mcp_runs_finished",
                condition=models.Q(finished_at__isnull=False),
            ),
            models.Index(
                fields=["parent"],
                name="mcp_runs_by_parent",
                condition=models.Q(parent__isnull=False),
            ),
            models.Index(
                fields=["id"], name="mcp_runs_to_repair", condition=models.Q(undo_failed=True)
            ),
            # Written once, as a run ends. A resource's URI can be too long for an index.
            models.Index(
                fields=["name", "user"],
                name="mcp_runs_by_tool",
                condition=models.Q(finished_at__isnull=False, method="tools/call"),
            ),
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def finished(self) -> bool:
        return self.status in FINISHED

    @property
    def progress(self) -> JsonObject | None:
        """How far the execution in progress has got, if it has said."""
        if self.status != RunStatus.RUNNING or not self.reported:
            return None
        epoch, done, total = self.reported
        return {"done": done, "total": total} if epoch == self.epoch else None

    @property
    def can_cancel(self) -> bool:
        is_ending = self.cancel_requested or self.ending is not None
        return RunStatus.CANCELLED in NEXT[self.status] and not is_ending

    @property
    def can_give_up(self) -> bool:
        """Whether it is to be undone, and no process is at that now."""
        return self.ending is not None and self.status in (RunStatus.QUEUED, RunStatus.WAITING)

    @property
    def hidden_texts(self) -> list[str]:
        """Its sensitive values, except those that the caller also sent as a plain argument."""
        return self.sensitive_values.not_shown_in(self.arguments) if self.sensitive else []

    @property
    def arguments_for_approvers(self) -> JsonObject:
        """Its arguments with their sensitive values, and with secrets still masked."""
        shown: JsonObject = (
            encryption.decrypt(self.sensitive)[0] if self.sensitive else self.arguments
        )
        return shown

    @property
    def sensitive_values(self) -> SensitiveValues:
        if self._opened[0] != self.sensitive:
            # Without the key the run cannot be executed either, so nothing can repeat a value.
            with suppress(encryption.Undecryptable):
                texts = encryption.decrypt(self.sensitive)[1]
                self._opened = self.sensitive, SensitiveValues(texts)
        return self._opened[1]

    def mask(self, value: Json) -> Json:
        return self.sensitive_values.mask(value) if self.sensitive else value

    def masked_outcome(self, changes: dict[str, Any]) -> dict[str, Any]:
        """`changes` as they are stored: the outcome masked, and its originals encrypted."""
        real = {name: changes[name] for name in OUTCOME_COLUMNS if name in changes}
        if not real:
            return changes
        masked = {name: value and self._mask_outcome(value) for name, value in real.items()}
        return changes | masked | {"originals": originals.seal(real, masked)}

    def _mask_outcome(self, outcome: JsonObject) -> JsonObject:
        own = {name: outcome[name] for name in ("status", "at", "code", "fault") if name in outcome}
        return dict(self.mask(outcome)) | own

    def open(self) -> Self:
        """Put the originals of its outcome back, in memory. Only for the engine and its caller."""
        if self.originals:
            with suppress(encryption.Undecryptable):
                stored = {name: getattr(self, name) for name in OUTCOME_COLUMNS}
                self.assign(originals.restore(self.originals, stored) | {"originals": ""})
        return self

    def load_arguments(self) -> tuple[JsonObject, JsonObject]:
        """Its arguments as they were sent, and with their defaults resolved."""
        if self.sealed:
            given, resolved = encryption.decrypt(self.sealed)
            return given, resolved
        return self.arguments if self.given is None else self.given, self.arguments

    def update(self, changes: Mapping[str, Any]) -> None:
        """Store these columns.

        Unlike `save`, this also works for a row that a group commit has stored.
        """
        Run.objects.filter(pk=self.pk).update(**changes)
        self.assign(changes)

    def assign(self, changes: Mapping[str, Any]) -> None:
        """Set columns, by their `attname`."""
        self.__dict__.update(changes)


class ArgumentBlock(models.Model):
    """What text the runs between two ids may have in their arguments. See `argument_index`."""

    last = models.CharField(primary_key=True, max_length=40)
    after = models.CharField(max_length=40, unique=True)  # So that two processes cut it once.
    bits = models.BinaryField(null=True)  # A Bloom filter. Without one, the runs are read.
    size = models.PositiveIntegerField(default=1)  # Of the filter, in bytes.
    fill_at = models.DateTimeField(null=True, db_index=True)

    def __str__(self) -> str:
        return self.last


class Entry(models.Model):
    """One line of a run's journal: a step or a wait, and how it turned out."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="journal", db_index=False)
    position = models.PositiveIntegerField()
    part_of = models.PositiveIntegerField(null=True)  # The position of its steps side by side.
    name = models.CharField(max_length=128)
    kind = models.CharField(max_length=16, choices=Kind)
    inputs = models.CharField(max_length=64, blank=True)  # A digest.
    state = models.CharField(max_length=16, choices=EntryState)
    attempt = models.PositiveIntegerField(default=1)
    round = models.PositiveIntegerField(default=0)
    request = JsonText(null=True)  # What was asked, or the schema of a step's value.
    value = JsonText(null=True)  # The answer, the step's value, or how it failed.
    sealed = models.TextField(blank=True)
    originals = models.TextField(blank=True, default="", db_default="")
    created_at = models.DateTimeField(default=clock.now)
    finished_at = models.DateTimeField(null=True)

    _opened_for: Run | None = None

    class Meta:
        ordering = ["position"]
        verbose_name_plural = "entries"
        constraints = [
            models.UniqueConstraint(fields=["run", "position"], name="mcp_one_entry_a_position")
        ]

    def __str__(self) -> str:
        return self.name

    def save(self, *args: Any, **options: Any) -> None:
        row = self.masked(self._opened_for) if self._opened_for else self
        models.Model.save(row, *args, **options)

    def open(self, run: Run) -> Self:
        """Put its originals back, in memory. Saving it then masks them again."""
        self._opened_for = run if run.sensitive else None
        if self.originals:
            self._set_parts(originals.restore(self.originals, self._parts()))
            self.originals = ""
        return self

    def masked(self, run: Run) -> "Entry":
        """A copy as it is stored, if the run has sensitive values."""
        if not run.sensitive:
            return self
        try:
            row = copy(self).open(run)
        except encryption.Undecryptable:  # Then it is masked still.
            return self
        real = row._parts()
        masked = {name: run.mask(part) for name, part in real.items()}
        masked["inputs"] = SEALED_INPUTS if row.inputs and not row.is_gate else row.inputs
        if row.kind in (Kind.APPROVAL, Kind.CONFIRM):  # The platform's own record of a decision.
            masked["value"] = row.value
        if row.kind == Kind.VISIT and "key" in real:  # The platform's own, and looked up.
            masked["key"] = real["key"]
        row._set_parts(masked)
        row.originals = originals.seal(real, masked)
        return row

    def _parts(self) -> JsonObject:
        worded = {name: self.request[name] for name in _WORDED if name in (self.request or ())}
        return {"inputs": self.inputs, "value": self.value, **worded}

    def _set_parts(self, parts: JsonObject) -> None:
        self.inputs, self.value = parts.get("inputs", self.inputs), parts.get("value", self.value)
        if worded := {name: parts[name] for name in _WORDED if name in parts}:
            self.request = self.request | worded

    @property
    def stored(self) -> Stored:
        return Stored(self.value, self.sealed)

    @property
    def result_of(self) -> str | None:
        """For a call: the id of the child, if only that has the result."""
        return (self.value or {}).get(RESULT_OF) if self.kind == Kind.CALL else None

    @property
    def is_gate(self) -> bool:
        """Whether the platform asked it, and not a workflow's code."""
        request = self.request or {}
        if self.kind != Kind.APPROVAL:
            return self.kind == Kind.CONFIRM and not self.inputs
        if "gate" in request or "policy" in request:
            return bool(request.get("gate", True))
        # 0.1.0 left no mark. A gate's inputs have no message, and a waived one has no team.
        return "team" not in request or self.inputs == canonical.digest([request["team"], ""])

    @property
    def renews(self) -> int | None:
        """For a gate: the position of the workflow's own approval whose place it takes."""
        position: int | None = (self.request or {}).get("renews")
        return position

    @property
    def seen(self) -> dict[str, int]:
        """For a confirmation or an approval: the revision of each workspace that it covers."""
        return dict((self.request or {}).get("seen", {}))

    def begin(self) -> None:
        self.state, self.finished_at = EntryState.STARTED, None

    def end(self, state: EntryState, stored: Stored | None = None) -> None:
        self.state, self.finished_at = state, clock.now()
        self.value, self.sealed = stored or (None, "")


class Mailbox(models.Model):
    """Where a run receives the event of one name."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="mailboxes", db_index=False)
    name = models.CharField(max_length=128)
    address = models.TextField(blank=True)  # Encrypted.
    token_digest = models.CharField(max_length=64, blank=True)
    slot = models.CharField(max_length=64, blank=True)  # A digest of its correlation key.
    shape = JsonText(null=True)  # Of its model, once that is known.
    expires_at = models.DateTimeField(null=True)  # Set once the workflow has reached its wait.
    is_closed = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "name"], name="mcp_one_mailbox")]
        indexes = [
            models.Index(fields=["token_digest"], name="mcp_mailboxes_by_token"),
            models.Index(fields=["slot"], name="mcp_mailboxes_by_key"),
        ]

    def __str__(self) -> str:
        return self.name


class Event(models.Model):
    """One delivery to a mailbox, or to a correlation key that no run has waited for yet."""

    mailbox = models.ForeignKey(Mailbox, models.CASCADE, related_name="events", null=True)
    slot = models.CharField(max_length=64, blank=True)  # While it has no mailbox.
    state = models.CharField(max_length=16, choices=EventState)
    source = models.CharField(max_length=16, choices=EventSource)
    sent_by = models.CharField(max_length=150, blank=True)
    digest = models.CharField(max_length=64)
    body = models.TextField(blank=True)  # Encrypted, and only while it is kept.
    problem = JsonText(default="")
    received_at = models.DateTimeField(default=clock.now)

    class Meta:
        ordering = ["id"]
        indexes = [
            models.Index(
                fields=["slot"], name="mcp_events_unclaimed", condition=models.Q(mailbox=None)
            )
        ]

    def __str__(self) -> str:
        return self.get_state_display()


class IdempotencyKey(models.Model):
    """A key that makes a call with the same slot join its run, and not start another."""

    slot = models.CharField(primary_key=True, max_length=64)
    run = models.ForeignKey(Run, models.CASCADE, related_name="keys")
    source = models.CharField(max_length=16, choices=KeySource)
    text = models.TextField(blank=True)
    expires_at = models.DateTimeField(null=True)
    replays = models.PositiveIntegerField(default=0)
    conflicts = models.PositiveIntegerField(default=0)
    # Whether people see it. A second spelling of a key, or a plain call's, would only be noise.
    listed = models.BooleanField(default=True, db_default=True)

    class Meta:
        # Partial, so that a call with no key of its own writes to none of them.
        indexes = [
            models.Index(fields=["text"], name="mcp_keys_by_text", condition=models.Q(text__gt="")),
            models.Index(
                fields=["run"], name="mcp_keys_replayed", condition=models.Q(replays__gt=0)
            ),
            models.Index(
                fields=["run"], name="mcp_keys_in_conflict", condition=models.Q(conflicts__gt=0)
            ),
        ]

    def __str__(self) -> str:
        return self.text or self.get_source_display()


class Fault(models.Model):
    """An unexpected exception. Callers get the reference; the traceback stays here."""

    reference = models.CharField(primary_key=True, max_length=32)
    at = models.DateTimeField(default=clock.now, db_index=True)
    team = models.CharField(max_length=64, blank=True)
    subject = models.TextField()
    run_id = models.CharField(max_length=40, blank=True)
    traceback = models.TextField()

    def __str__(self) -> str:
        return self.reference
