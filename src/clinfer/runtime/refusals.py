"""The limits that a device shows only by refusing something."""

from clinfer.errors import DeviceError


class GroupTooLarge(DeviceError):
    """A compiled kernel allows fewer work-items than its schedule needs, though the device allows them."""

    def __init__(self, name: str, limit: int) -> None:
        super().__init__(f"the compiled kernel {name} allows work-groups of only {limit}")
        self.limit = limit


class LaunchRefused(DeviceError):
    """The driver has too few resources for a kernel that it compiled, and says so at the first launch."""
