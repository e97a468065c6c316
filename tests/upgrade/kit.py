"""What writing a release's database and finishing it have in common."""

from pathlib import Path

from tests.support.deployment import Deployment
from tests.support.ledger import Ledger
from tests.support.site import Client
from tests.support.wire import TASKS

RELEASES = Path(__file__).with_name("releases")
SECRET_KEY = "the secret key of the databases in tests/upgrade"
PAID = {"amount": "10.00", "card": "first-card"}
UNCONFIRMED = {"amount": "20.00", "card": "second-card"}
KEYED = {"mcpplatform/idempotencyKey": "invoice-1"}


class Shop(Deployment):
    """ann calls, and fay and gus approve."""

    def __init__(self, database_url=None):
        tools = [Path(__file__).with_name("tools.py")]
        super().__init__(tools, database_url, env={"MCP_SECRET_KEY": SECRET_KEY})
        self.env["LEDGER"] = str(self.directory)
        self.ledger = Ledger(self.directory)

    def open(self, keys, **variables):
        self.keys, self.server = keys, self.serve(env=variables)
        self.ann = Client(self.server.url, keys["ann"], TASKS)

    def post(self, user, path, body, **headers):
        headers["Authorization"] = f"Bearer {self.keys[user]}"
        response = self.ann.http.post(self.server.url + path, json=body, headers=headers)
        assert response.is_success, response.text
        return response

    def old_request(self, method, params, **headers):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.post("ann", "/mcp", body, **headers)

    def approve(self, run, user):
        self.ann.until(run, "working", saying="approval")
        headers = {"Authorization": f"Bearer {self.keys[user]}"}
        listed = self.ann.http.get(f"{self.server.url}/api/v1/approvals/", headers=headers)
        [approval] = [each["id"] for each in listed.json()["results"] if each["run"] == run]
        self.post(user, f"/api/v1/approvals/{approval}/approve/", {})
