"""Sandboxed templates, which turn a table's row or a topic's record into a request."""

from queue_service.templates.conversions import Cell, SemicolonCell
from queue_service.templates.template import Template, TemplateError, load_template
from queue_service.templates.values import decoded

__all__ = ["Cell", "SemicolonCell", "Template", "TemplateError", "decoded", "load_template"]
