"""The parts of the OpenAPI document that FastAPI cannot see.

Routes read their own bodies, after the caller and the size are checked, and respond with Structs.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from pydantic import BaseModel

from app.api.responses import Refusal

_REF_TEMPLATE = "#/components/schemas/{name}"
_ERROR_DESCRIPTIONS = {
    400: "The body is not JSON",
    401: "The request is not authenticated",
    403: "The request is cross-site, or API_READ_TOKEN does not permit it",
    404: "No such connection, action or set",
    409: "The request conflicts with the current state, or the wait for a lease timed out",
    413: "The body is over 1 MiB",
    422: "The request or the configuration is invalid",
    500: "An internal error",
    502: "An upstream service failed",
    503: "The state store is unavailable",
    504: "The run was aborted",
}


def build_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {
        status: {"description": _ERROR_DESCRIPTIONS[status], **build_response_schema(Refusal)}
        for status in statuses
    }


def build_body_schema(request_type: type[msgspec.Struct]) -> dict[str, Any]:
    return {"requestBody": {"required": True, **build_response_schema(request_type)}}


def build_parameter_schemas(request_type: type[msgspec.Struct], path: str) -> dict[str, Any]:
    """Describe the fields of `request_type` as parameters of the query or of `path`."""
    parameters = [
        {
            "name": field.encode_name,
            "in": "path" if f"{{{field.encode_name}}}" in path else "query",
            "required": field.required,
            "schema": msgspec.json.schema(field.type),
        }
        for field in msgspec.structs.fields(request_type)
    ]
    return {"parameters": parameters}


def build_response_schema(*struct_types: type) -> dict[str, Any]:
    """Describe content of any of `struct_types`, whose schemas `add_component_schemas` adds."""
    references = [
        {"$ref": _REF_TEMPLATE.format(name=struct_type.__name__)} for struct_type in struct_types
    ]
    schema = references[0] if len(references) == 1 else {"anyOf": references}
    return {"content": {"application/json": {"schema": schema}}}


def add_component_schemas(document: dict[str, Any], types: Sequence[type]) -> dict[str, Any]:
    """Return a copy of the OpenAPI `document` with the schemas of `types`."""
    _, schemas = msgspec.json.schema_components(types, ref_template=_REF_TEMPLATE)
    components = document.get("components", {})
    all_schemas = components.get("schemas", {}) | schemas
    return document | {"components": components | {"schemas": all_schemas}}


def build_request_schema(model: type[BaseModel], allow_any: bool = False) -> dict[str, Any]:
    model_schema = model.schema()
    schema = _inline_refs(model_schema, model_schema.get("definitions", {}))
    if allow_any:
        schema = {"anyOf": [schema, {"description": "Anything else is acknowledged and ignored."}]}
    content = {"application/json": {"schema": schema}}
    return {"requestBody": {"required": not allow_any, "content": content}}


def _inline_refs(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inline_refs(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inline_refs(definitions[schema["$ref"].rsplit("/", 1)[1]], definitions)

    inlined = {
        key: _inline_refs(value, definitions)
        for key, value in schema.items()
        if key != "definitions"
    }
    is_model = "title" in inlined and "properties" in inlined
    if is_model:
        # pydantic 1 accepts null for an optional field, but its schema does not say so.
        properties = inlined["properties"]
        for name in properties.keys() - set(inlined.get("required", ())):
            properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
    return inlined
