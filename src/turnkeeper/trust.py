"""Which certificates are trusted: the system's, and those that the environment adds."""

import os
import ssl
import sys
from collections.abc import Mapping

from turnkeeper.errors import ConfigError


def client_context(environ: Mapping[str, str]) -> ssl.SSLContext:
    """Make a context for connecting to servers. This blocks, for tens of milliseconds.

    It checks each server's name and chain. Unlike Python 3.13's default context, it accepts an
    authority whose certificate has no key usage, as private ones often do not.

    Args:
        environ: `SSL_CERT_FILE` and `SSL_CERT_DIR` in it add to the system's authorities.

    Raises:
        ConfigError: if `SSL_CERT_FILE` cannot be read.
    """
    import truststore

    context: ssl.SSLContext = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    for folder in filter(None, environ.get("SSL_CERT_DIR", "").split(os.pathsep)):
        context.load_verify_locations(capath=os.path.expanduser(folder))
    if path := environ.get("SSL_CERT_FILE"):
        try:
            context.load_verify_locations(os.path.expanduser(path))
        except OSError as error:
            cause = "it is not PEM" if isinstance(error, ssl.SSLError) else error.strerror
            raise ConfigError(f"SSL_CERT_FILE names {path}, which is unusable: {cause}.") from None
    if sys.platform == "linux":
        # Here truststore reads the system's certificates again for each connection, which takes
        # 30 ms. So let it do that once, and keep the plain context into which it read them.
        return context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="any").context
    return context
