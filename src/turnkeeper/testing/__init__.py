"""Stand-ins for testing programs that use Turnkeeper."""

from turnkeeper.testing.clock import FakeClock
from turnkeeper.testing.disk import SimulatedDisk
from turnkeeper.testing.inline import InlineDisk
from turnkeeper.testing.model import ScriptedModel, call
from turnkeeper.testing.simulation import Simulation, simulate

__all__ = [
    "FakeClock",
    "InlineDisk",
    "ScriptedModel",
    "SimulatedDisk",
    "Simulation",
    "call",
    "simulate",
]
