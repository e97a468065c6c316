from django.db import models


class Refund(models.Model):
    """Nothing here is unique: if a refund ran twice, there would be two rows."""

    order_id = models.CharField(max_length=40)
    amount = models.DecimalField(max_digits=8, decimal_places=2)
    requested_by = models.CharField(max_length=150)

    def __str__(self) -> str:
        return f"{self.amount} on {self.order_id}"
