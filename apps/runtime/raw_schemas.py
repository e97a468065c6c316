"""Validators for JSON Schema that an author wrote by hand. Slow to import, so import it late."""

from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry

from apps.authoring.errors import DefinitionError
from apps.protocol.wire import JsonObject


def compile_schema(schema: JsonObject) -> Any:
    # An empty registry keeps the validator from fetching a $ref over the network.
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())


def compile_checked(schema: JsonObject) -> Any:
    if not isinstance(schema, dict) or schema.get("type") != "object":
        raise DefinitionError('A raw schema must have "type": "object".')
    unknown: Any = None
    if "$schema" in schema and validator_for(schema, unknown) is unknown:
        raise DefinitionError(f"The schema dialect {schema['$schema']!r} is not supported.")
    validator = compile_schema(schema)
    try:
        validator.check_schema(schema)
    except SchemaError as error:
        raise DefinitionError(f"The schema is not valid: {error.message}") from None
    return validator
