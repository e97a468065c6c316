from typing import Any

from django import forms
from django.contrib.admin import display
from django.contrib.auth.models import User
from django.db.models import Q, QuerySet
from django.http import HttpRequest

from apps.approvals import decisions
from apps.approvals.models import ApprovalRequest
from apps.console.pages.section import ByTeam, Choice, Section, cleaned, link, viewer
from apps.console.templatetags.console import badge, relative, visible
from apps.runs.models import Run


class ReasonForm(forms.Form):
    reason = forms.CharField(required=False, max_length=decisions.MAX_REASON)

    def clean_reason(self) -> str:
        return str(self.cleaned_data["reason"]).replace("\r\n", "\n")


class ByStatus(Choice):
    title = "status"
    parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return ApprovalRequest.Status.choices


class Approvals(Section):
    model = ApprovalRequest
    slug, title, icon = "approvals", "Approvals", "approval"
    when_empty = "Calls that need a second person appear here, for the requester and the approvers."
    row_actions = ("approve", "reject")
    list_display = ["question", "state", "tool", "requester", "team", "timing"]
    list_filter = [ByStatus, ByTeam]
    ordering = ["-created_at"]
    search_fields = ["id"]
    search_help_text = "Id, run, requester or tool"

    def rows(self, user: User) -> QuerySet[ApprovalRequest]:
        return ApprovalRequest.objects.visible_to(user).select_related("run__user", "decided_by")

    def matching(self, term: str) -> Q:
        named = Q(run__user__username=term) | Q(run__name__icontains=term)
        return Q(id=term) | Q(run_id=term) | named

    def menu_item(self, request: HttpRequest) -> dict[str, Any]:
        item = super().menu_item(request)
        item["link"] += "?status=pending"
        if waiting := ApprovalRequest.objects.awaiting(viewer(request)).count():
            item["badge"] = item["badge_callback"] = waiting
        return item

    def page_context(self, row: ApprovalRequest, user: User) -> dict[str, Any]:
        return {
            "title": "Approval",
            "approval": row,
            "run": row.run,
            "journal": decisions.history(row, user),
            "obstacle": decisions.obstacle(row, user),
            "sees_run": Run.objects.visible_to(user).filter(pk=row.run_id).exists(),
            "max_reason": decisions.MAX_REASON,
        }

    def approve(self, request: HttpRequest, row: ApprovalRequest) -> str:
        decisions.approve(row, by=viewer(request), **cleaned(ReasonForm(request.POST)))
        return "Approved. The call goes on in the background."

    def reject(self, request: HttpRequest, row: ApprovalRequest) -> str:
        decisions.reject(row, by=viewer(request), **cleaned(ReasonForm(request.POST)))
        return "Rejected. The caller is told, with your reason if you gave one."

    @display(description="Request")
    def question(self, row: ApprovalRequest) -> str:
        return link(row, row.message)

    @display(description="Status")
    def state(self, row: ApprovalRequest) -> str:
        return badge(row.status)

    def tool(self, row: ApprovalRequest) -> str:
        return visible(row.run.name)

    def requester(self, row: ApprovalRequest) -> str:
        return visible(row.run.user.username)

    @display(description="Ends")
    def timing(self, row: ApprovalRequest) -> str:
        return relative(row.decided_at or row.expires_at)
