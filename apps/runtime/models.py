from django.db import models


class DataKey(models.Model):
    """The key that seals stored secrets, itself encrypted with the installation's secret key."""

    id = models.PositiveIntegerField(primary_key=True)
    wrapped = models.TextField()

    def __str__(self) -> str:
        return f"data key {self.id}"
