"""Each kind of tool, returning what it was given."""

from pydantic import BaseModel

from mcpplatform import Context, Handle, Toolset, Workflow

sizes = Toolset("sizes", team="bench", prefix="")


class Row(BaseModel):
    sku: str
    quantity: int
    price: float


class Order(BaseModel):
    text: str = ""
    rows: list[Row] = []


def same(order: Order) -> Order:
    return order


sizes.tool(name="read", read_only=True)(same)
sizes.tool(name="recorded")(same)
sizes.tool(name="confirmed", confirm="Go on?")(same)
sizes.tool(name="task", task=True)(same)


@sizes.tool
def workflow(flow: Workflow, order: Order) -> Order:
    return flow.step("same", same, order)


@sizes.tool
def workspace(ctx: Context, order: Order) -> Order:
    handle: Handle[Order] = ctx.create_workspace(Order())
    with handle.edit() as state:
        state.text, state.rows = order.text, order.rows
    return handle.read()
