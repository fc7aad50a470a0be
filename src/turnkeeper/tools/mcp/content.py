"""An MCP server's result, as a tool's result."""

import mcp_types as types

from turnkeeper import jsontext
from turnkeeper.tools.results import Part, ToolResult
from turnkeeper.transcript.messages import PDF, Document, Image, Text


def result_of(result: types.CallToolResult) -> ToolResult:
    """Pictures and documents stay what they are. What no model could read is named."""
    parts = [_part(block) for block in result.content]
    if result.structured_content is not None and not any(type(x) is Text for x in parts):
        parts.append(Text(jsontext.encode(result.structured_content).decode()))
    separated = [
        Text(f"\n{part.text}") if at and isinstance(part, Text) else part
        for at, part in enumerate(parts)
    ]
    return ToolResult(tuple(separated) or (Text("The call gave no output."),), result.is_error)


def _part(block: types.ContentBlock) -> Part:
    match block:
        case types.TextContent():
            return Text(block.text)
        case types.ImageContent() | types.AudioContent():
            return _file(block.data, block.mime_type, "")
        case types.ResourceLink():
            return Text(f"[{block.name}]({block.uri}) {block.description or ''}".strip())
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return Text(resource.text)
    return _file(resource.blob, resource.mime_type or "", str(resource.uri).rpartition("/")[2])


def _file(data: str, mime_type: str, name: str) -> Part:
    if mime_type.startswith("image/"):
        return Image(data, mime_type)
    if mime_type in (PDF, "application/json") or mime_type.startswith("text/"):
        return Document(data, mime_type, name)
    return Text(f"[A file of type {mime_type or 'unknown'} is left out: it cannot be shown.]")
