"""Keeping credentials out of messages, MLflow and job metadata."""

import os
import re

HIDDEN = "***"
SECRET_VARIABLES = (
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "EMBEDFOREST_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "RAY_AUTH_TOKEN",
)
MIN_SECRET_LENGTH = 8  # a shorter value, such as "test", is also an ordinary word
# The password may hold a slash or an at sign. `models:/name@alias` has one slash, so it is never matched.
_USER = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/]+)@")
_PARAMETER = re.compile(
    r"(?i)([?&;][\w.-]{0,40}(?:password|pwd|secret|token|signature|credential|key|sig)=)[^\s&;'\"]+"
)


def redacted(text: str) -> str:
    """`text` without the users, passwords and signatures of its URLs, or the value of any secret variable."""
    for name in SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "")) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, HIDDEN)
    return _PARAMETER.sub(rf"\1{HIDDEN}", _USER.sub("", text))
