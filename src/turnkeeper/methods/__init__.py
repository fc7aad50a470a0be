"""The gateway's methods and events, free of any transport.

`table` lists the methods, and their handlers are in files named by wire prefix. A transport makes
a `caller.Caller` for each client and a `call.Call` for each request, and runs it with `dispatch`.
`events/` turns the runtime's events into the protocol's, and `hub` holds what all callers share.
"""
