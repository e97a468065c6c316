from django.urls import re_path
from rest_framework.routers import DefaultRouter

from apps.api import errors, traffic
from apps.api.approvals import Approvals
from apps.api.channels import Channels
from apps.api.policies import Policies
from apps.api.runs import Runs

app_name = "api"

router = DefaultRouter()
router.include_format_suffixes = False
# A redirect would turn a POST into a GET, so both spellings are served.
router.trailing_slash = "/?"
router.register("approvals", Approvals, basename="approval")
router.register("policies", Policies, basename="policy")
router.register("channels", Channels, basename="channel")
router.register("runs", Runs, basename="run")
traffic.register(router)

urlpatterns = [*router.urls, re_path("", errors.not_found)]
