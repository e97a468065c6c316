from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.models import User
from django.db.models import Count, OuterRef, Q, QuerySet, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.views.decorators.http import require_POST

from apps.access import people
from apps.access.errors import InvalidChange
from apps.approvals import conditions, decisions
from apps.approvals.models import ApprovalRequest, Vote
from apps.console.pages.section import ByTeam, Choice, Section, cleaned, viewer
from apps.runs.models import Run

# Counting further would take as long as the inbox is large.
MOST_COUNTED = 99


def with_badge(item: dict[str, Any], waiting: QuerySet[Any]) -> dict[str, Any]:
    if count := waiting[: MOST_COUNTED + 1].count():
        item["badge"] = item["badge_callback"] = (
            count if count <= MOST_COUNTED else f"{MOST_COUNTED}+"
        )
    return item


class ReasonForm(forms.Form):
    reason = forms.CharField(required=False, max_length=decisions.MAX_REASON)

    def clean_reason(self) -> str:
        return str(self.cleaned_data["reason"]).replace("\r\n", "\n")


class ByStatus(Choice):
    title = "status"
    parameter_name = "status"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        return model_admin.model.Status.choices


class Approvals(Section):
    model = ApprovalRequest
    slug, title, icon = "approvals", "Approvals", "approval"
    when_empty = "Calls that need a second person appear here, for the requester and the approvers."
    row_actions = ("approve", "reject", "withdraw")
    change_list_template = "console/approvals_list.html"
    list_filter = [ByStatus, ByTeam]
    ordering = ["-created_at"]
    search_fields = ["id"]
    search_help_text = "Id, run, requester or tool"

    def rows(self, user: User) -> QuerySet[ApprovalRequest]:
        votes = Vote.objects.filter(approval=OuterRef("pk")).order_by().values("approval")
        rows = ApprovalRequest.objects.visible_to(user).select_related("requester", "decided_by")
        return rows.annotate(
            yeses=Subquery(votes.annotate(count=Count("pk")).values("count")),
            own_yes=Subquery(votes.filter(user=user).values("pk")),
        ).defer("workspaces")

    def matching(self, term: str) -> Q:
        requester = User.objects.filter(username=term).values_list("pk", flat=True)
        return Q(id=term) | Q(run_id=term) | Q(tool=term) | Q(requester__in=list(requester))

    def menu_item(self, request: HttpRequest) -> dict[str, Any]:
        item = super().menu_item(request)
        item["link"] += "?status=pending"
        return with_badge(item, ApprovalRequest.objects.awaiting(viewer(request)))

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(require_POST(self._reject_chosen))
        return [path("reject/", view, name=self._route("reject_chosen")), *super().get_urls()]

    def page_context(self, row: ApprovalRequest, user: User) -> dict[str, Any]:
        votes = decisions.standing_votes(row)
        others = ApprovalRequest.objects.awaiting(user).exclude(pk=row.pk)
        return {
            "title": "Approval",
            "approval": row,
            "run": row.run,
            "votes": votes,
            "has_voted": any(vote.user == user for vote in votes),
            "policy_when": row.policy and conditions.describe(row.policy.conditions),
            "sees_policy": people.decides_for(user, row.team),
            "journal": decisions.history(row, user),
            "obstacle": decisions.obstacle(row, user),
            "sees_run": Run.objects.visible_to(user).filter(pk=row.run_id).exists(),
            "next_up": others.order_by("created_at").only("pk").first(),
            "max_reason": decisions.MAX_REASON,
        }

    def approve(self, request: HttpRequest, row: ApprovalRequest) -> str:
        decisions.approve(row, by=viewer(request), **cleaned(ReasonForm(request.POST)))
        if row.status == ApprovalRequest.Status.PENDING:
            return f"Your approval is recorded. The call needs {row.quorum} in all."
        return "Approved. The call goes on in the background."

    def reject(self, request: HttpRequest, row: ApprovalRequest) -> str:
        decisions.reject(row, by=viewer(request), **cleaned(ReasonForm(request.POST)))
        return "Rejected. The caller is told, with your reason if you gave one."

    def withdraw(self, request: HttpRequest, row: ApprovalRequest) -> str:
        decisions.withdraw(row, by=viewer(request))
        return "Withdrawn. The call is cancelled."

    def _reject_chosen(self, request: HttpRequest) -> HttpResponse:
        try:
            reason = cleaned(ReasonForm(request.POST))["reason"]
            found = decisions.reject_all(
                request.POST.getlist("id"), by=viewer(request), reason=reason
            )
        except InvalidChange as refusal:
            messages.error(request, str(refusal))
        else:
            problems = [problem for problem in found.values() if problem]
            if rejected := len(found) - len(problems):
                messages.success(request, f"Rejected {rejected}. The callers are told.")
            if problems:
                why = " ".join(dict.fromkeys(problems))
                messages.warning(request, f"{len(problems)} not rejected. {why}")
        return redirect(self.list_url() + "?status=pending")
