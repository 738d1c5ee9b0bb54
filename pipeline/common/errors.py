"""The errors that the command line prints without a traceback."""


class PathGCNError(Exception):
    """An error that the user can fix. The message gives the cause, the location and the fix."""


class DivergedError(PathGCNError):
    """The training loss is not finite."""


class CorruptDataError(PathGCNError):
    """A file of a store or run is missing or fails its checksum."""


class Interrupted(BaseException):
    """The process received a stop signal. Not an `Exception`, so that no library's handler catches it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
