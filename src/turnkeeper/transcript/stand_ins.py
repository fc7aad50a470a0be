"""What a model reads in place of something that never happened, or that it may not be sent."""

UNKNOWN_OUTCOME = (
    "The outcome of this call is unknown: the turn was interrupted before a result was stored. "
    "It may have taken effect, so do not repeat it unless you are asked to."
)
NOT_STARTED = "Not run: the turn was interrupted before this call began, so it had no effect."
STOPPED = "[The request above was stopped. Do not carry on with it unless you are asked to.]"
REFUSED_MESSAGE = "[A message was left out here, because it was refused for its content.]"
REFUSED_RESULT = "[The call ended, but its result was left out: it was refused for its content.]"
ANNOUNCED = "[Not from the user: a schedule ran, and you sent this chat the next message unasked.]"
SPOKE_FIRST = "[Not from the user: your side sent the next message.]"

STAND_INS = frozenset(
    (ANNOUNCED, SPOKE_FIRST, UNKNOWN_OUTCOME, NOT_STARTED, STOPPED, REFUSED_MESSAGE, REFUSED_RESULT)
)
