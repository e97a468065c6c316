from django.db.models import QuerySet
from django_filters import BooleanFilter, ChoiceFilter
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.approvals import DecisionSerializer
from apps.api.base import Exported, Filters
from apps.catalog.workers import Fleet
from apps.engine import settling
from apps.protocol.wire import JsonObject
from apps.runs import oversight, searching
from apps.runs.doubt import Verdict
from apps.runs.models import Run
from apps.runs.states import Status
from apps.workspaces import oversight as workspaces


class SettlementSerializer(DecisionSerializer):
    verdict = serializers.ChoiceField([verdict.value for verdict in Verdict])
    result = serializers.JSONField(default=None, allow_null=True)
    doubt = serializers.CharField(default="")


class RunSerializer(serializers.ModelSerializer[Run]):
    tool = serializers.CharField(source="name")
    requester = serializers.CharField(source="user.username")
    note = serializers.CharField()
    stuck = serializers.SerializerMethodField()

    class Meta:
        model = Run
        fields = [
            *("id", "status", "awaiting", "note", "stuck", "method", "tool", "toolset", "team"),
            *("version", "queue", "requester", "took_effect", "duplicates", "cancel_requested"),
            *("fault", "created_at", "updated_at", "finished_at"),
        ]

    def get_stuck(self, run: Run) -> bool:
        return oversight.is_stuck(run)


class RunDetailSerializer(RunSerializer):
    client = serializers.JSONField()
    arguments = serializers.JSONField()
    result = serializers.JSONField(allow_null=True)
    error = serializers.JSONField(allow_null=True)
    doubt = serializers.SerializerMethodField()
    journal = serializers.SerializerMethodField()

    class Meta(RunSerializer.Meta):
        fields = [
            *RunSerializer.Meta.fields,
            *("client", "arguments", "result", "error", "doubt", "journal"),
        ]

    def get_doubt(self, run: Run) -> JsonObject | None:
        return oversight.open_doubt(run)

    def get_journal(self, run: Run) -> list[JsonObject]:
        return oversight.journal(run, self.context["request"].user)


class RunFilters(Filters):
    q = Filters.by(workspaces.runs_matching)
    status = ChoiceFilter(choices=Status.choices)
    team = Filters.by(searching.of_team)
    tool = Filters.by(lambda name, viewer: searching.of_tools([name], viewer))
    requester = Filters.by(lambda name, _: searching.of_caller(name))
    argument = Filters.by(lambda text, _: searching.with_argument(text))
    stuck = BooleanFilter(method="whether")
    stranded = BooleanFilter(method="whether")

    def whether(self, runs: QuerySet[Run], name: str, wanted: bool) -> QuerySet[Run]:
        condition = oversight.stuck() if name == "stuck" else oversight.stranded(Fleet())
        return runs.filter(condition if wanted else ~condition)


class Runs(Exported[Run]):
    serializer_class = RunSerializer
    detail_serializer_class = RunDetailSerializer
    filterset_class = RunFilters

    def get_queryset(self) -> QuerySet[Run]:
        return Run.objects.visible_to(self.user).for_lists()

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def cancel(self, request: Request, pk: str) -> Response:
        return Response(self.get_serializer(oversight.cancel(self.get_object(), by=self.user)).data)

    @extend_schema(request=SettlementSerializer)
    @action(detail=True, methods=["post"])
    def settle(self, request: Request, pk: str) -> Response:
        run, given = self.get_object(), self.body(SettlementSerializer)
        oversight.require_doubt(run, given["doubt"], by=self.user)
        verdict, reason = Verdict(given["verdict"]), given["reason"] or ""
        run = settling.settle(run, verdict, by=self.user, result=given["result"], reason=reason)
        return Response(self.get_serializer(run).data)
