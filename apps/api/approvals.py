from collections.abc import Callable

from django.db.models import QuerySet
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api import pages
from apps.api.base import Resource
from apps.approvals import decisions
from apps.approvals.models import ApprovalRequest
from apps.protocol.wire import JsonObject


class DecisionSerializer(serializers.Serializer[None]):
    reason = serializers.CharField(
        max_length=decisions.MAX_REASON, default="", allow_blank=True, allow_null=True
    )


class ApprovalSerializer(serializers.ModelSerializer[ApprovalRequest]):
    tool = serializers.CharField(source="run.name")
    requester = serializers.CharField(source="run.user.username")
    client = serializers.JSONField(source="run.client")
    arguments = serializers.JSONField(source="run.arguments")
    message = serializers.CharField()
    reason = serializers.CharField()
    decided_by = serializers.CharField(source="decided_by.username", allow_null=True)

    class Meta:
        model = ApprovalRequest
        fields = [
            *("id", "status", "team", "run", "tool", "requester", "client", "message"),
            *("arguments", "created_at", "expires_at", "decided_by", "decided_at", "reason"),
        ]


class ApprovalDetailSerializer(ApprovalSerializer):
    workspaces = serializers.JSONField()
    journal = serializers.SerializerMethodField()

    class Meta(ApprovalSerializer.Meta):
        fields = [*ApprovalSerializer.Meta.fields, "workspaces", "journal"]

    def get_journal(self, approval: ApprovalRequest) -> list[JsonObject]:
        return decisions.history(approval, self.context["request"].user)


class Approvals(Resource[ApprovalRequest]):
    serializer_class = ApprovalSerializer
    detail_serializer_class = ApprovalDetailSerializer
    pagination_class = pages.ByCreation
    filterset_fields = ["status", "team"]

    def get_queryset(self) -> QuerySet[ApprovalRequest]:
        visible = ApprovalRequest.objects.visible_to(self.user)
        return visible.select_related("run__user", "decided_by")

    @action(detail=True, methods=["post"])
    def approve(self, request: Request, pk: str) -> Response:
        return self._decide(decisions.approve)

    @action(detail=True, methods=["post"])
    def reject(self, request: Request, pk: str) -> Response:
        return self._decide(decisions.reject)

    def _decide(self, decide: Callable[..., ApprovalRequest]) -> Response:
        approval = self.get_object()
        reason = self.body(DecisionSerializer)["reason"] or ""
        return Response(self.get_serializer(decide(approval, by=self.user, reason=reason)).data)
