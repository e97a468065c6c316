"""`python -m tests.upgrade.write` stores this version's database. Run it for each release."""

import json
import time
import tomllib

from tests.support.deployment import CHECKOUT
from tests.support.seeding import shell
from tests.support.site import RUN, YES, accept
from tests.upgrade.kit import KEYED, PAID, RELEASES, UNCONFIRMED, Shop


def fill(shop):
    """Leaves a run in every state, and returns what its clients would still be holding."""
    ann = shop.ann
    cart = ann.result("shop_open_cart", voucher="voucher-code")["structuredContent"]
    held = {"cart": cart["workspaceHandle"]}
    ann.result("shop_add", cart=held["cart"], item="tea")

    state = ann.call("shop_pay", PAID, _meta=KEYED)["result"]["requestState"]
    paid = ann.call(
        "shop_pay", PAID, _meta=KEYED, requestState=state, inputResponses={"confirm": YES}
    )
    held["finished"] = paid["result"]["_meta"][RUN]
    held["request_state"] = ann.result("shop_pay", **UNCONFIRMED)["requestState"]

    for name in ("asking", "half_approved"):
        own = ann.result("shop_open_cart", voucher="another-code")["structuredContent"]
        ann.result("shop_add", cart=own["workspaceHandle"], item="jam")
        held[name] = ann.start("shop_check_out", cart=own["workspaceHandle"])
        ann.until(held[name], "input_required")
    ann.update(held["half_approved"], delivery=accept(address="Oslo"))
    shop.approve(held["half_approved"], "fay")

    held["sleeping"] = ann.start("shop_remind")
    held["in_doubt"] = ann.confirmed("shop_wire", amount=5)["result"]["taskId"]
    ann.until(held["in_doubt"], "working", saying="In doubt")
    held["running"] = ann.start("shop_reindex")
    shop.ledger.wait_for("reindexing")

    client = {"clientInfo": {"name": "old", "version": "1"}, "capabilities": {}}
    opened = shop.old_request("initialize", {"protocolVersion": "2025-06-18", **client})
    return held | {"session": opened.headers["Mcp-Session-Id"]}


def main():
    with Shop() as shop:
        shop.add_user("ann", "shop")
        keys = {"ann": shop.key("ann")}
        for approver in ("fay", "gus"):
            shop.add_user(approver, "shop:approver")
            keys[approver] = shop.key(approver, "operate")
        shop.open(keys)
        held = fill(shop)
        shop.server.kill()
        stored = json.loads(shell(shop, "from tests.upgrade import rows; rows.export()"))
    head = {"at": time.time(), "keys": keys, "held": held, "migrations": stored["migrations"]}
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    path = RELEASES / f"{version}.jsonl"
    path.write_text("".join(f"{json.dumps(line)}\n" for line in [head, *stored["rows"]]))
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
