"""The exception for problems that the user can put right."""


class ReidError(Exception):
    """A problem with the input or the set-up. The message gives the cause, then the remedy."""
