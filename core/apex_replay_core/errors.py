"""The errors that users see, typed by who is at fault."""


class ReplayError(Exception):
    """The base of every error that apex-replay raises."""


class InvalidInput(ReplayError, ValueError):
    """An argument breaks a rule, the table's schema or a limit. Nothing was changed."""


class AccessDenied(ReplayError, PermissionError):
    """The service did not accept the caller's credentials. Nothing was changed."""


class ReplayTimeout(ReplayError, TimeoutError):
    """A wait outlasted the client's timeout. The call may be partly applied."""


class Unavailable(ReplayError, ConnectionError):
    """The service cannot be reached or started. The call may be partly applied."""
