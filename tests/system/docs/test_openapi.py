"""The bridge and the file of docs/openapi.md, in front of a small REST service."""

import json
from http.server import BaseHTTPRequestHandler

import pytest
from django.core.management import call_command

from tests.support import environments
from tests.support.deployment import CHECKOUT
from tests.support.manual import blocks
from tests.support.receivers import listening

pytestmark = pytest.mark.once

TOKEN = "the-services-token"
ORDER = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
RESPONSES = {"200": {"description": "Done."}}
SPECIFICATION = {
    "openapi": "3.1.0",
    "info": {"title": "Orders", "version": "1"},
    "paths": {
        "/orders": {
            "get": {"operationId": "list_orders", "responses": RESPONSES},
            "post": {
                "operationId": "create_order",
                "requestBody": {"content": {"application/json": {"schema": ORDER}}},
                "responses": RESPONSES,
            },
        }
    },
}


class Orders(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(SPECIFICATION if self.path == "/openapi.json" else {"orders": self.server.got})

    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if order["sku"] == "unknown":
            self.send_error(404)
            return
        self.server.got.append(order)
        if order["sku"] == "crash":
            self.send_error(500)
        elif order["sku"] != "hang-up":
            self.reply({"id": len(self.server.got)})

    def reply(self, body):
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def ann(mcp):
    mcp.user("bob", "payments:approver")
    return mcp.client("ann", teams=["payments"])


@pytest.fixture
def service(ann, tmp_path, monkeypatch):
    python = environments.python_with("fastmcp[tasks]", CHECKOUT / "benchmarks" / "constraints.txt")
    (tmp_path / ".bridge").symlink_to(python.parents[1])
    (tmp_path / "bridge.py").write_text(*blocks("openapi.md", "py"))
    (tmp_path / "orders.yaml").write_text(*blocks("openapi.md", "yaml"))
    with listening(Orders) as service:
        monkeypatch.setenv("API_URL", f"http://{service.address}")
        monkeypatch.setenv("API_TOKEN", TOKEN)
        call_command("apply", "-f", str(tmp_path / "orders.yaml"))
        yield service


def test_a_post_waits_for_approval_and_is_sent_once(mcp, ann, service):
    order = ann.request("orders_create_order", sku="tea")
    waiting = ann.resend(order, 2)
    assert all(each.pending for each in waiting)
    assert ann.call("orders_list_orders").value == {"orders": []}

    mcp.approve(waiting[0], by="bob")
    assert ann.result(waiting[0]).value == {"id": 1}
    assert [each.value for each in ann.resend(order, 3)] == [{"id": 1}] * 3
    assert service.got == [{"sku": "tea"}]


def test_a_post_that_may_have_taken_effect_is_in_doubt_and_a_refusal_is_not(mcp, ann, service):
    def approved(sku):
        mcp.approve(waiting := ann.call("orders_create_order", sku=sku), by="bob")
        return ann.result(waiting)

    for sku in ("crash", "hang-up"):
        assert approved(sku).in_doubt and ann.call("orders_create_order", sku=sku).in_doubt
    refusal = approved("unknown")
    assert refusal.is_error and not refusal.in_doubt and "404" in refusal.text
    assert service.got == [{"sku": "crash"}, {"sku": "hang-up"}]
