"""Which waits a caller may see and settle. All pure."""

from turnkeeper.access.grant import Grant
from turnkeeper.protocol.frames import ADMIN, WRITE
from turnkeeper.runs.waits import Wait
from turnkeeper.sessions import keys


def reaches_wait(grant: Grant, wait: Wait) -> bool:
    """An admin reaches all. An end user, or an adapter for one, reaches only `"user"` approvals."""
    if grant.allows(ADMIN):
        return True
    if wait.approver != "user" or wait.person is None:
        return False
    if token := grant.token:
        return wait.person == token.sender.id and bool(
            keys.matcher(token.sessions)(wait.session_key)
        )
    return grant.allows(WRITE)
