import secrets

from django.conf import settings
from django.contrib.auth.models import User
from django.db import models

from apps.access import people
from apps.runs.models import Run
from apps.runtime import clock
from apps.runtime.fields import JsonText


def new_approval_id() -> str:
    return f"apr_{secrets.token_hex(12)}"


class ApprovalQuerySet(models.QuerySet["ApprovalRequest"]):
    def visible_to(self, user: User) -> "ApprovalQuerySet":
        """What a person asked for, and what is put to the teams that they decide for."""
        if user.is_superuser:
            return self
        return self.filter(
            models.Q(run__user=user) | models.Q(team__in=people.teams_of(user, deciding=True))
        )

    def awaiting(self, user: User) -> "ApprovalQuerySet":
        """What `user` can decide now."""
        return self.visible_to(user).filter(status="pending").exclude(run__user=user)


class ApprovalRequest(models.Model):
    class Status(models.TextChoices):
        PENDING = "pending"
        APPROVED = "approved"
        REJECTED = "rejected"
        EXPIRED = "expired"
        WITHDRAWN = "withdrawn"

    id = models.CharField(primary_key=True, max_length=32, default=new_approval_id)
    run = models.ForeignKey(Run, models.CASCADE, related_name="approvals", db_index=False)
    position = models.PositiveIntegerField()  # Of its entry in the run's journal.
    team = models.CharField(max_length=64)
    message = JsonText()
    workspaces = JsonText(default=dict)  # By handle: the type, revision and state that it covers.
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    created_at = models.DateTimeField(default=clock.now)
    expires_at = models.DateTimeField()
    decided_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True)
    decided_at = models.DateTimeField(null=True, blank=True)
    reason = JsonText(default="")

    objects = ApprovalQuerySet.as_manager()

    class Meta:
        verbose_name = "approval"
        constraints = [
            models.UniqueConstraint(fields=["run", "position"], name="mcp_one_approval_a_wait")
        ]
        indexes = [
            models.Index(fields=["status", "team", "-created_at"], name="mcp_approvals_inbox")
        ]

    def __str__(self) -> str:
        return self.id
