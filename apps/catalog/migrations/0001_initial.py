from django.db import migrations, models

import apps.runtime.clock
import apps.runtime.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Switch",
            fields=[
                ("tool", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("toolset", models.CharField(max_length=64)),
                ("reason", models.TextField(blank=True)),
                ("by", models.CharField(blank=True, max_length=150)),
                ("at", models.DateTimeField(default=apps.runtime.clock.now)),
            ],
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("name", models.TextField()),
                ("queues", apps.runtime.fields.JsonText(null=True)),
                ("offers", apps.runtime.fields.JsonText()),
                ("started_at", models.DateTimeField()),
                ("seen_at", models.DateTimeField()),
            ],
        ),
    ]
