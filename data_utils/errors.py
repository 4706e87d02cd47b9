"""The one exception for mistakes that the user can put right."""


class UserError(Exception):
    """Reports a user's mistake, without a traceback: the message names the file, the cause and the fix."""


class BadFile(UserError):
    """One file that cannot be used. A scan collects these, so that the user sees them all at once."""

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(path, cause)  # both, so that it survives the trip back from a loader worker
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"
