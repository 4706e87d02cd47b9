"""The one exception for mistakes that the user can put right."""


class UserError(Exception):
    """Printed as it is, without a traceback: the message names the file, the cause and the fix."""
