"""The one exception that users are meant to read."""


class InputError(ValueError):
    """A setting, file, column or model is unusable. The message names it, the cause and the next step."""
