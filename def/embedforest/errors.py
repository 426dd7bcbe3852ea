"""The exceptions that users are meant to read."""


class InputError(ValueError):
    """A setting, file, column or model is unusable. The message names it, the cause and the next step."""


class RunError(RuntimeError):
    """The input is sound, but workers or storage failed. The same command, run again, resumes."""


class StaleHistoryWarning(UserWarning):
    """Rows were scored although the model's history lacks the events or labels that came shortly before them."""
