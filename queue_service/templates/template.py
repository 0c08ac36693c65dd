"""A request with `{{ … }}` in its strings, which turns a row or a record into an envelope.

Each string is compiled and rendered separately, and data is only ever passed as a variable. So data
can't add a field to the envelope, or be run as a template.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta, nodes

from queue_service.base import strict_json, wording
from queue_service.base.yaml_files import YamlFileError, read_yaml
from queue_service.protocol import bodies
from queue_service.protocol.envelope import Options, RefusedError, parse_envelope
from queue_service.templates import fields, inputs, sandbox
from queue_service.templates.values import budget, size

MAX_TEMPLATE_VALUES = 10_000

Steps = tuple[str | int, ...]
Renderer = Callable[[Mapping[str, Any]], Any]

_LABELS = {*Options.model_fields, "user"}
_CONTENT = {"prompt", "messages", "input", "instructions", "suffix", "query", *fields.SCORED}
_EXAMPLE = 'such as prompt: "Summarise: {{ text }}"'


class TemplateError(ValueError):
    """A template is invalid, or can't be rendered with the given variables."""


class Template:
    """A compiled request template. The constructor raises `TemplateError` if it is invalid."""

    names: frozenset[str]
    """The variables that it reads, and the keys that it names in `row["…"]` or `row.x`."""

    indexed: frozenset[str]
    """The variables in which it looks up a key."""

    varies: bool
    """Whether a variable affects what the model is sent, and not only a label."""

    def __init__(self, document: Any) -> None:
        if not isinstance(document, dict) or not document:
            raise TemplateError(f"A template needs a request's keys and values, {_EXAMPLE}.")
        self.document = document
        self.names = self.indexed = frozenset()
        self.varies = False
        self._inputs: set[inputs.Input] = set()
        self._values = 0
        self._placeholders: dict[Steps, Any] = {}
        budget.reset({})
        self._render = self._compile(document, ())
        self._check_envelope()

    def __str__(self) -> str:
        return "The template"

    def __reduce__(self) -> tuple[Any, ...]:
        return Template, (self.document,)

    def render(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Return a new envelope, not yet validated, or raise `TemplateError`."""
        budget.reset(variables)
        envelope: dict[str, Any] = self._render(variables)
        return envelope

    def describe_if_empty(self, variables: Mapping[str, Any]) -> str | None:
        """Return an error message if every value that the prompt uses is empty."""
        return inputs.describe_if_empty(self._inputs, variables)

    def _compile(self, part: Any, steps: Steps) -> Renderer:
        # YAML's aliases let a small file expand into an infinite document.
        self._values += 1
        if self._values > MAX_TEMPLATE_VALUES or len(steps) > strict_json.MAX_DEPTH:
            limits = f"{MAX_TEMPLATE_VALUES:,} values and {strict_json.MAX_DEPTH} levels"
            raise TemplateError(f"The template is over the limits of {limits}.")
        if isinstance(part, dict):
            members = [(_key(k), self._compile(v, (*steps, _key(k)))) for k, v in part.items()]
            return lambda variables: {key: field(variables) for key, field in members}
        if isinstance(part, list):
            items = [self._compile(item, (*steps, index)) for index, item in enumerate(part)]
            return lambda variables: [item(variables) for item in items]
        if isinstance(part, str) and any(mark in part for mark in ("{{", "{%", "{#")):
            return self._compile_string(part, steps)
        fixed = part.isoformat() if isinstance(part, date) else part
        if not isinstance(fixed, str | int | float | None):
            raise TemplateError(f"{wording.path(steps)}: JSON has no such type. Remove the !! tag.")
        return lambda _: fixed

    def _compile_string(self, source: str, steps: Steps) -> Renderer:
        types = fields.types_at(steps, self.document.get("url", bodies.CHAT))
        self._placeholders[steps] = fields.placeholder(source, steps[-1], types)
        is_text = not types or "string" in types
        try:
            tree = sandbox.parse(source if is_text else source.strip())
            lookups = list(_lookups(tree))
            self.indexed |= {name for name, _ in lookups}
            self.names |= (read := meta.find_undeclared_variables(tree))
            field = steps[1] if steps[0] == "body" and len(steps) > 1 else steps[0]
            self.varies |= bool(read) and field not in _LABELS
            self._inputs.update(inputs.inputs_of(tree, read) if field in _CONTENT else ())
            self.names |= {key for name, key in lookups if name == "row" and isinstance(key, str)}
            whole = sandbox.only_expression(tree)
            evaluate = sandbox.as_value(whole) if whole else sandbox.as_text(tree)
        except jinja2.TemplateSyntaxError as error:
            raise _failure(steps, _describe_syntax_error(error, source)) from None
        except (RecursionError, SyntaxError):
            raise _failure(steps, "It is nested too deeply") from None

        def render(variables: Mapping[str, Any]) -> Any:
            try:
                value = fields.fit(evaluate(variables), steps[-1], types)
                budget.write(size(value) if whole and isinstance(value, str) else 0)
            except Exception as error:
                # An expression can raise any exception, which must fail only this row.
                reason = str(error)[:300] or type(error).__name__
                if isinstance(error, TypeError) and ("Cell" in reason or "not str" in reason):
                    reason += ". A cell is text: convert a number with `| int` or `| float`"
                raise _failure(steps, reason) from None
            return value

        return render

    def _check_envelope(self) -> None:
        """Reject errors that every row would have. Those in a rendered field depend on the row."""
        try:
            parse_envelope(self._sample(self.document, ()))
        except RefusedError as refusal:
            if not any(_is_within(refusal.param or "", steps) for steps in self._placeholders):
                message = f"The template is not a valid request. {refusal}"
                if self.document.keys().isdisjoint(("prompt", "messages", "body")):
                    message += f" Most templates need only a prompt, {_EXAMPLE}."
                raise TemplateError(message) from None

    def _sample(self, part: Any, steps: Steps) -> Any:
        if isinstance(part, dict):
            return {_key(k): self._sample(v, (*steps, _key(k))) for k, v in part.items()}
        if isinstance(part, list):
            return [self._sample(item, (*steps, index)) for index, item in enumerate(part)]
        return self._placeholders.get(steps, part.isoformat() if isinstance(part, date) else part)


def load_template(path: Path) -> Template:
    """Load a template from a YAML or JSON file, or raise `TemplateError`."""
    try:
        return Template(read_yaml(path, "the template"))
    except YamlFileError as error:
        raise TemplateError(str(error)) from None
    except TemplateError as error:
        raise TemplateError(f"{path}: {error}") from None


def _key(key: object) -> str:
    """YAML reads the keys of `logit_bias` as numbers."""
    return json.dumps(key) if isinstance(key, bool | None) else str(key)


def _is_within(param: str, steps: Steps) -> bool:
    field = wording.path(steps)
    return param == field or param.startswith((f"{field}.", f"{field}["))


def _lookups(tree: nodes.Template) -> Iterator[tuple[str, object]]:
    """Each variable in which a key is looked up, and that key if it is written out."""
    for node in tree.find_all((nodes.Getattr, nodes.Getitem)):
        match node:
            case nodes.Getattr(node=nodes.Name(name=name), attr=key):
                yield name, key
            case nodes.Getitem(node=nodes.Name(name=name), arg=index):
                if not isinstance(index, nodes.Slice):
                    yield name, index.value if isinstance(index, nodes.Const) else None


def _describe_syntax_error(error: jinja2.TemplateSyntaxError, source: str) -> str:
    line = f"Line {error.lineno}: " if "\n" in source.strip() else ""
    message = (error.message or "").rstrip(".")
    if "expected token 'end of print statement'" in message:
        message += '. A name with spaces is written row["First name"] or value["First name"]'
    elif "end of template, expected 'end of print statement'" in message:
        message = "Unexpected end of template: a {{ is never closed. Add }} after the name"
    return f"{line}{message[:1].upper()}{message[1:]}"


def _failure(steps: Steps, reason: str) -> TemplateError:
    end = "" if reason.endswith((".", "?")) else "."
    return TemplateError(f"{wording.path(steps)}: {wording.printable(reason)}{end}")
