"""JSON Schemas as each provider accepts them. Pure.

A schema here only guides the model: arguments and typed answers are checked against the original.
So a rewrite may allow more than the original does, and a constraint that cannot be sent is put in
words, in the description.
"""

from collections.abc import Collection
from typing import Any

from turnkeeper import jsontext

Schema = dict[str, Any]

_MAX_NODES = 2000
"""Inlining stops here, because references to references can multiply without bound."""
_MAX_CLOSED_DEPTH = 10
_DEFINITIONS = ("$defs", "definitions")
_SILENT = {"$schema", "$id", "$comment", "title", "discriminator", *_DEFINITIONS}
"""Keywords that tell a model nothing."""
_ONE_SCHEMA = ("items", "additionalProperties", "propertyNames", "contains", "not")
_MANY_SCHEMAS = ("anyOf", "allOf", "prefixItems")
_NAMED_SCHEMAS = ("properties", "patternProperties")
_STRUCTURE = {"type", "description", "enum", "properties", "required", "items", "anyOf"}
_GEMINI = {*_STRUCTURE, "minItems", "maxItems", "minimum", "maximum"}
_CLOSED = {*_STRUCTURE, "additionalProperties"}
_SHAPES: dict[str, type | tuple[type, ...]] = {
    "$ref": str,
    "type": (str, list),
    **dict.fromkeys((*_MANY_SCHEMAS, "oneOf", "enum", "required"), (list, tuple)),
    **dict.fromkeys((*_NAMED_SCHEMAS, *_DEFINITIONS), dict),
}
_UNSUPPORTED = {"llamacpp": ("pattern", "maxLength")}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


def tool_schema(schema: Schema, profile: str, unsupported: Collection[str] = ()) -> Schema:
    """A tool's parameters: one object at the root, with `items` for every array.

    The profile `references` keeps `$ref`, and all others inline it. `gemini` keeps only the few
    keywords that Gemini takes. No profile keeps those in `unsupported`.
    """
    schema, refused = _well_formed(schema), {*unsupported, *_UNSUPPORTED.get(profile, ())}
    keeps_references = profile == "references" and not refused & {"$ref", *_DEFINITIONS}
    rewriter = _Rewriter(schema, _GEMINI if profile == "gemini" else None, refused)
    root = _one_object(rewriter.rewrite(schema, inline=True))
    if keeps_references and rewriter.is_partial:
        # Only a recursive or huge schema needs its references.
        target = rewriter.resolve(schema["$ref"]) if "$ref" in schema else schema
        kept = rewriter.rewrite(target, inline=False)
        if "properties" in kept and not kept.keys() & {"anyOf", "allOf"}:
            root = _one_object(kept)
            for key in filter(schema.__contains__, _DEFINITIONS):
                root[key] = {n: rewriter.rewrite(s, inline=False) for n, s in schema[key].items()}
    return root


def output_schema(schema: Schema, profile: str) -> Schema | None:
    """A schema for a typed answer as a provider enforces it, or `None` if that cannot.

    The profile `any` keeps all of it, and `closed` closes every object. `strict` also requires
    every property, which is possible only where the model can write a default, null or `[]`.
    """
    if profile == "any":
        return schema
    rewriter = _Rewriter(schema, None, ())
    whole = rewriter.rewrite(schema, inline=True)
    if rewriter.is_partial or whole.get("type") != "object":
        return None
    try:
        return _closed(whole, profile == "strict", 1)
    except _OpenError:
        return None


class _OpenError(Exception):
    """The schema allows something that a closed one cannot."""


class _Rewriter:
    def __init__(self, root: Schema, allowed: set[str] | None, refused: Collection[str]) -> None:
        self._root, self._allowed, self._refused = root, allowed, refused
        self._nodes = 0
        self.is_partial = False
        """Whether a reference was replaced by less than it stands for."""

    def resolve(self, reference: str) -> Schema:
        """What a reference into this schema points to. Any other allows everything."""
        found: Any = self._root if reference.startswith("#") else None
        for step in reference.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
        return _well_formed(found)

    def rewrite(self, schema: Any, *, inline: bool, within: tuple[str, ...] = ()) -> Schema:
        """`within` has the references that are being inlined around this schema."""
        self._nodes += 1
        node = _well_formed(schema)
        while True:
            if inline and (reference := node.pop("$ref", None)):
                target = self.resolve(reference)
                if reference in within or self._nodes > _MAX_NODES:
                    self.is_partial, target = True, {"type": target.get("type", "object")}
                node, within = target | node, (*within, reference)
            elif len(node.get("allOf", ())) == 1:
                node = _well_formed(node.pop("allOf")[0]) | node
            else:
                break
        if "$ref" in node:
            return {"$ref": node["$ref"]}  # OpenAI refuses keywords beside it.

        def inner(child: Any) -> Schema:
            return self.rewrite(child, inline=inline, within=within)

        node = _in_common_spelling(node)
        for key, value in node.items():
            if key in _ONE_SCHEMA and isinstance(value, dict):
                node[key] = inner(value)
            elif key in _MANY_SCHEMAS:
                node[key] = list(map(inner, value))
            elif key in _NAMED_SCHEMAS:
                node[key] = {name: inner(child) for name, child in value.items()}
        if self._allowed is _GEMINI:
            node = _for_gemini(node)
        return _pruned(node, self._allowed, self._refused)


def _well_formed(schema: Any) -> Schema:
    """A copy without the keywords whose values have the wrong type, as some MCP servers' do."""
    members = schema.items() if isinstance(schema, dict) else ()
    return {key: value for key, value in members if isinstance(value, _SHAPES.get(key, object))}


def _in_common_spelling(node: Schema) -> Schema:
    node = {key: value for key, value in node.items() if key not in _SILENT}
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
    if "type" not in node:
        kinds = sorted({_TYPES.get(type(value), "object") for value in node.get("enum", ())})
        if kinds:
            node["type"] = kinds[0] if len(kinds) == 1 else kinds
        elif "properties" in node:
            node["type"] = "object"
    if "array" in node.get("type", "") and not isinstance(node.get("items"), dict):
        node["items"] = {"anyOf": node["prefixItems"]} if node.get("prefixItems") else {}
    return node


def _for_gemini(node: Schema) -> Schema:
    """Gemini wants one type on every node, no null, and enums only of strings."""
    if isinstance(kinds := node.get("type"), list):
        node["type"] = next((kind for kind in kinds if kind != "null"), "null")
    if "anyOf" in node:
        options = [option for option in node.pop("anyOf") if option.get("type") != "null"]
        node = options[0] | node if len(options) == 1 else node | {"anyOf": options}
    if not node.get("anyOf"):
        node.pop("anyOf", None)
        node.setdefault("type", "string")
    if node.get("additionalProperties") is False:
        del node["additionalProperties"]
    if "required" in node:
        node["required"] = [name for name in node["required"] if name in node.get("properties", ())]
    is_text = all(isinstance(value, str) for value in node.get("enum", ()))
    return node if is_text else _pruned(node, None, ["enum"])


def _pruned(node: Schema, allowed: set[str] | None, refused: Collection[str]) -> Schema:
    gone = {k: v for k, v in node.items() if k in refused or (allowed and k not in allowed)}
    kept = {key: value for key, value in node.items() if key not in gone}
    if gone and "description" not in refused:
        words = jsontext.encode(gone).decode()
        kept["description"] = f"{node.get('description', '')} {words}".lstrip()
    return kept


def _one_object(root: Schema) -> Schema:
    """No provider takes a choice of objects at the root, so their properties are joined."""
    joined = {k: v for k, v in root.items() if k not in ("anyOf", "allOf", "enum", "not")}
    properties = dict(root.get("properties", {}))
    for option in (*root.get("allOf", ()), *root.get("anyOf", ())):
        for name, schema in option.get("properties", {}).items():
            if properties.setdefault(name, schema) != schema:
                earlier = properties[name].get("anyOf") or [properties[name]]
                properties[name] = {"anyOf": [*earlier, schema]}
    if required := [
        name for option in root.get("allOf", ()) for name in option.get("required", ())
    ]:
        joined["required"] = list(dict.fromkeys([*root.get("required", ()), *required]))
    return joined | {"type": "object", "properties": properties}


def _closed(node: Schema, all_required: bool, depth: int) -> Schema:
    if depth > _MAX_CLOSED_DEPTH or "allOf" in node or not node.keys() & {"type", "anyOf"}:
        raise _OpenError
    node = dict(node)
    if "object" in node.get("type", ""):
        extra = node.get("additionalProperties", "properties" not in node)
        if extra is not False:
            raise _OpenError
        properties = node.get("properties", {})
        if all_required:
            optional = [s for name, s in properties.items() if name not in node.get("required", ())]
            if not all(map(_has_a_neutral_value, optional)):
                raise _OpenError
            node["required"] = list(properties)
        node["properties"] = {n: _closed(s, all_required, depth + 1) for n, s in properties.items()}
        node["additionalProperties"] = False
    if "items" in node:
        node["items"] = _closed(node["items"], all_required, depth + 1)
    if "anyOf" in node:
        node["anyOf"] = [_closed(option, all_required, depth) for option in node["anyOf"]]
    return _pruned(node, _CLOSED, ())


def _has_a_neutral_value(node: Schema) -> bool:
    kinds = [option.get("type", "") for option in (node, *node.get("anyOf", ()))]
    return "default" in node or any("null" in kind or "array" in kind for kind in kinds)
