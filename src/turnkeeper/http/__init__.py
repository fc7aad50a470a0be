"""The HTTP transport: one plain ASGI app over the method table.

`app` authenticates and routes. `rpc`, `chat` (the AI SDK) and `completions` (OpenAI's) each hold
one family of routes, and `ui_messages` and `completion_format` their wire formats.
"""
