"""When a chain may go without its buffers, with launches that only stand for some."""

from types import SimpleNamespace

from clinfer.opencl import OpenCLError
from clinfer.opencl.driver import activity
from clinfer.runtime.addresses import Addresses, Bound


class Device:
    """A queue with room for so many buffers, and a session's notes."""

    def __init__(self, room):
        self.room, self.addresses, self.resident = room, Addresses(), []
        whole = {name: [SimpleNamespace(kernel=SimpleNamespace(_memory=[name]))] for name in "abc"}
        self.bound = {name: Bound(launches, []) for name, launches in whole.items()}

    def _make_resident(self, memory):
        if len(memory) > self.room:
            raise OpenCLError("clEnqueueMigrateMemObjects", -4, "")
        self.resident.append("".join(sorted(memory)))

    def runs(self, names):
        """Capitals for those that took their buffers. A dot is other use of the device."""
        told = ""
        for name in names:
            if name == ".":
                next(activity)
            else:
                self.addresses.begin()
                name = name.upper() if self.addresses.launches(self.bound[name], self) else name
                self.addresses.end()
            told += name
        return told


def test_executables_that_take_turns_note_their_addresses_once_all_are_resident():
    device = Device(room=3)
    assert device.runs("aababbacabca.aa") == "AaBAbbaCABca.Aa"
    assert device.resident == ["ab", "abc"]


def test_without_room_for_both_each_turn_takes_its_buffers():
    assert Device(room=1).runs("aabbbaba") == "AaBBbABA"


def test_a_run_that_did_not_end_leaves_no_notes():
    device = Device(room=3)
    device.runs("aa")
    device.addresses.begin()
    assert device.runs("aa") == "Aa"
