"""The errors that the command turns into one line for the user."""


class ReportError(ValueError):
    """The input or the request cannot be served. The message names the cause and fits on one line."""


class NoRunYet(ReportError):
    """The path exists and holds no run, as while a job starts."""
