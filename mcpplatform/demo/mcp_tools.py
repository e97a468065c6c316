from mcpplatform.demo.billing import billing
from mcpplatform.demo.shipping import shipping

__all__ = ["billing", "shipping"]
