"""What can go wrong with a device."""


class DeviceUnavailable(Exception):
    """A back end cannot start. The message gives the cause and the mend."""


class DoesNotFit(Exception):
    """A launch is too large for the device, which can go on with others."""


class DeviceLost(Exception):
    """The device will run nothing more in this process."""
