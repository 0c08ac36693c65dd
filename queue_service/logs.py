"""How the service's processes log."""

import logging
import sys

import structlog


def configure_logging() -> None:
    """One line an event on stderr. Values are quoted, so users' text can't forge a line."""
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(),
                repr_native_str=True,
                # The rich formatter prints local variables, and so prompts and secrets.
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    # It logs each failed reconnection, ten times a second. Its errors reach us as exceptions.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
