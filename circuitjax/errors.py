"""The error and the warning that report a user's mistake."""


class InputError(ValueError):
    """A model, file or setting that cannot be used. The message says why, and what to do."""


class InputWarning(UserWarning):
    """Input that can be used, but is probably not what was meant."""
