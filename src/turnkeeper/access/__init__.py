"""Who is asking, and what they may do and see.

Every transport uses these in the same order, and no handler has a rule of its own:

1. `auth.Authenticator` turns a secret or an end user's token into a `grant.Grant`.
2. `gate.Gate` admits or refuses each request, by `scopes`, `token_policy` and `share`.
3. The grant's `view` decides what is shown of each answer and event (`token_filter`).
"""
