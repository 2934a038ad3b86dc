"""The report: `read` loads a run from its files, `rules` judge it, and `render` shows the result. No torch here."""


class ReportError(ValueError):
    """The input or the request cannot be served. The message names the cause and fits on one line."""


class NoRunYet(ReportError):
    """The path exists but holds no run, for example because the job is still starting."""
