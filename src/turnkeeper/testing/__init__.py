"""Stand-ins for testing programs that use Turnkeeper."""

from turnkeeper.testing.clock import FakeClock
from turnkeeper.testing.inline import InlineDisk
from turnkeeper.testing.model import ScriptedModel, call

__all__ = ["FakeClock", "InlineDisk", "ScriptedModel", "call"]
