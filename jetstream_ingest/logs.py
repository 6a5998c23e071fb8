"""Logging: readable on a terminal, JSON elsewhere, always on standard error."""

import logging
import sys
from contextlib import suppress

import structlog

log = structlog.get_logger()


class _Printer(structlog.PrintLogger):
    def msg(self, message: str) -> None:
        with suppress(OSError):  # a closed terminal or a full disk must not stop the work that was being logged
            super().msg(message)

    debug = info = warning = error = msg


def configure(level: str, form: str) -> None:
    for_people = form == "text" or (form == "auto" and sys.stderr.isatty())
    render: list[structlog.typing.Processor] = (
        [structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback)]
        if for_people
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), *render],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        # Looked up at each call, because a progress bar swaps the stream while it draws.
        logger_factory=lambda *_: _Printer(sys.stderr),
    )
