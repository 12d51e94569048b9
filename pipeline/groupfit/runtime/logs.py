"""The logger that every module writes to."""

import logging
from contextvars import ContextVar
from typing import Any

from groupfit.config.spelling import translate_error, translate_options
from groupfit.errors import GroupfitError, escape_unprintable

current_fit: ContextVar[str] = ContextVar("current_fit", default="")  # in a job, the name that prefixes each message


class _MessageAdapter(logging.LoggerAdapter[logging.Logger]):
    """Logs each message as one printable line, with its options spelled as in the caller's interface."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        # Any argument other than a GroupfitError may be the user's text, and is not translated.
        values = tuple(translate_error(value) if isinstance(value, GroupfitError) else value for value in args)
        template = translate_options(str(msg))
        prefix = f"{fit}: " if (fit := current_fit.get()) else ""
        message = prefix + (template % values if values else template)
        self.logger.log(level, escape_unprintable(message), stacklevel=2, **kwargs)


log = _MessageAdapter(logging.getLogger("groupfit"))
