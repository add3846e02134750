"""The exceptions for bad input."""


class UsageError(ValueError):
    """An argument, flag or setting is wrong. The message names the bad value and the way out."""


class ReportError(UsageError):
    """A file is not a report or a record that this version can read."""
