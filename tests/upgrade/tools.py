"""The toolset that the stored runs belong to. Add to it, but change nothing that they replay."""

import os
import time
from decimal import Decimal

from pydantic import BaseModel, SecretStr

from apps.runtime import clock
from mcpplatform import Context, Handle, Toolset, Workflow
from tests.support.ledger import Ledger

shop = Toolset("shop")
ledger = Ledger(os.environ["LEDGER"])

# By the real clock, everything in a stored database expired long ago.
if moment := os.environ.get("RESUME_AT"):
    clock.skew = float(moment) - time.time()
    clock.synchronize = lambda: None


class Cart(BaseModel):
    items: list[str] = []
    voucher: SecretStr


class Delivery(BaseModel):
    address: str


class Quote(BaseModel):
    total: Decimal
    token: SecretStr


@shop.tool
def open_cart(ctx: Context, voucher: SecretStr) -> Handle[Cart]:
    """Makes a workspace that holds a secret."""
    return ctx.create_workspace(Cart(voucher=voucher))


@shop.tool(atomic=True)
def add(cart: Handle[Cart], item: str) -> list[str]:
    """Edits it."""
    with cart.edit() as state:
        state.items.append(item)
        return [state.voucher.get_secret_value(), *state.items]


@shop.tool(confirm="Pay {amount}?")
def pay(amount: Decimal, card: SecretStr) -> str:
    """Waits for a confirmation."""
    ledger.add(f"paid {amount}")
    return f"Paid {amount} with {card.get_secret_value()}."


def quote(items: list[str]) -> Quote:
    ledger.add("quoted")
    return Quote(total=Decimal("9.90") * len(items), token=SecretStr("quote-token"))


def ship(priced: Quote, delivery: Delivery) -> str:
    ledger.add(f"shipped to {delivery.address}")
    return f"{priced.total} to {delivery.address} under {priced.token.get_secret_value()}."


@shop.tool(task=True)
def check_out(flow: Workflow, cart: Handle[Cart]) -> str:
    """Waits for an answer and for two approvers, between steps."""
    priced = flow.step("quote", quote, cart.read().items)
    delivery = flow.ask("delivery", "Where to?", Delivery)
    flow.approval("sign-off", f"Ship for {priced.total}?", team="shop", quorum=2)
    return flow.step("ship", ship, priced, delivery)


@shop.tool
def remind(flow: Workflow) -> str:
    """Waits for a timer."""
    flow.sleep("pause", 300)
    flow.step("remind", ledger.add, "reminded")
    return "Reminded."


@shop.tool(task=True, confirm=True)
def wire(amount: int) -> str:
    """Ends in doubt."""
    ledger.add("wired")
    raise ConnectionError("The bank hung up.")


@shop.tool(task=True, idempotent=True)
def reindex() -> str:
    """Is still running when its process is killed."""
    ledger.add("reindexing")
    ledger.hold("reindex")
    return "Reindexed."
