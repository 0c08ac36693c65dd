"""Generate the reference pages for settings, commands and routes from the code.

`scripts/docs` runs this. The pages are committed, so that they can be read without the site.
"""

import ast
import functools
import inspect
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel, ByteSize, SecretStr
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from queue_service.api.app import create_app
from queue_service.cli import app
from queue_service.settings import Settings
from queue_service.settings.durations import parse_duration
from queue_service.settings.live import LiveSettings

FOLDER = Path(__file__).parents[1] / "reference"
Json = dict[str, Any]


def pages() -> dict[Path, str]:
    """Return the path and the current text of each generated page."""
    notice = "<!-- Generated from the code by scripts/docs. Do not edit. -->"
    routes = _RoutesPage(create_app(LiveSettings(Settings())).openapi())
    blocks = {"settings": _settings(), "commands": _commands(), "routes": routes.blocks()}
    return {
        FOLDER / f"{name}.md": "\n\n".join(filter(None, [notice, *page])) + "\n"
        for name, page in blocks.items()
    }


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    cells = ([_one_line(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _code(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _sentences(*parts: Any) -> str:
    return " ".join(filter(None, parts))


# Settings


def _settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Every key of the settings file. [Configure the service](../how-to/configure.md) explains "
        "the file's syntax, and how to override a key with an environment variable."
    )
    for path, section in sections(Settings):
        descriptions = field_descriptions(section)
        rows = [
            [f"`{name}`", _default(field), _sentences(descriptions[name], _allowed(field))]
            for name, field in user_fields(section).items()
            if _needs_row(name, field)
        ]
        if rows:
            yield f"## `{path}`" if path else "## Top level"
            yield _one_line(inspect.getdoc(section)) if path else ""
            yield _table(["Key", "Default", "Description"], rows)


def sections(model: type[BaseModel], path: str = "") -> Iterator[tuple[str, type[BaseModel]]]:
    """Yield `model` and each settings model below it, with its path in the file."""
    yield path, model
    for name, field in user_fields(model).items():
        suffix = {list: "[]", dict: ".NAME"}.get(get_origin(field.annotation), "")
        for nested in _models(field):
            child = f"{path}.{name}{suffix}".lstrip(".")
            if field.discriminator:
                child += f"({get_args(nested.model_fields[field.discriminator].annotation)[0]})"
            yield from sections(nested, child)


def user_fields(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return the model's fields, without those that are only for tests."""
    return {
        name: field
        for name, field in model.model_fields.items()
        if not any(isinstance(each, SkipJsonSchema) for each in field.metadata)
    }


@functools.cache
def field_descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Return the docstring below each field. Pydantic could, but would slow every command."""
    found = {}
    for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for pair in itertools.pairwise(body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = text
    return found


def _needs_row(name: str, field: FieldInfo) -> bool:
    """A nested section has its own heading, and an engine's `type` is in that heading."""
    is_section = isinstance(field.default, BaseModel)
    return not is_section and not (name == "type" and field.is_required())


def _parts(annotation: Any) -> Iterator[Any]:
    """Yield a type, and every type and constraint inside it."""
    yield annotation
    for part in annotation.metadata if isinstance(annotation, FieldInfo) else get_args(annotation):
        yield from _parts(part)


def _models(field: FieldInfo) -> list[type[BaseModel]]:
    return [part for part in _parts(field.annotation) if isinstance(part, type(BaseModel))]


def _is_duration(field: FieldInfo) -> bool:
    parts = [*field.metadata, *_parts(field.annotation)]
    return any(getattr(part, "func", None) is parse_duration for part in parts)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "" if field.discriminator else "Required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, "", [], {}) else f"`{_spell(field, value)}`"


def _spell(field: FieldInfo, value: Any) -> str:
    """Write a value as a user would in the settings file."""
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if field.annotation is ByteSize:
        return ByteSize(value).human_readable().replace(".0", "")
    if _is_duration(field):
        units = (("d", 86_400), ("h", 3600), ("m", 60))
        whole = (f"{value // size}{unit}" for unit, size in units if value and not value % size)
        return next(whole, f"{value}s")
    return value if isinstance(value, str) else json.dumps(value)


def _allowed(field: FieldInfo) -> str:
    for part in _parts(field.annotation):
        if get_origin(part) is Literal:
            return f"One of {_code(get_args(part))}."
    limits = {
        name: getattr(each, name)
        for each in field.metadata
        for name in ("ge", "le", "max_length")
        if hasattr(each, name)
    }
    if "max_length" in limits and get_origin(field.annotation) in (list, dict):
        return f"At most {limits['max_length']}."
    if {"ge", "le"} <= limits.keys() and not _is_duration(field) and limits["le"] < 1e6:
        return f"From {limits['ge']:,} to {limits['le']:,}."
    return "A duration." if _is_duration(field) and field.default is None else ""


# Commands


def _commands() -> Iterator[str]:
    root = typer.main.get_command(app)
    commands = dict(_subcommands(root))
    rows = {
        name: [_option(each) for each in command.params if not each.hidden]
        for name, command in commands.items()
    }
    uses = Counter(row for its_rows in rows.values() for row in its_rows)
    repeated = [row for row, count in uses.most_common() if count >= 4 and "`-" in row[0]]
    # Where a flag has several meanings, only the commonest can be listed as shared.
    shared = list({row[0].split()[0]: row for row in reversed(repeated)}.values())

    yield "# Commands"
    yield (
        "Every subcommand of `queue-service`, as `--help` describes it. "
        "`queue-service --version` prints the version."
    )
    yield "## Shared options"
    yield _table(["Option", "Description"], [list(row) for row in sorted(shared)])
    for name, command in commands.items():
        yield f"## `{name}`"
        yield inspect.cleandoc(command.help or "").replace("\b\n", "")
        own = [list(row) for row in rows[name] if row not in shared]
        yield _table(["Argument or option", "Description"], own)
        if flags := [row[0].strip("`").split()[0] for row in rows[name] if row in shared]:
            yield f"[Shared options](#shared-options): {_code(flags)}."


def _subcommands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _subcommands(command, f"{prefix}{name} ")
        elif not command.hidden:
            yield prefix + name, command


def _option(parameter: Any) -> tuple[str, str]:
    if parameter.param_type_name == "argument":
        label = parameter.metavar or parameter.name.upper()
    else:
        value = "" if parameter.is_flag else parameter.metavar or parameter.name.upper()
        label = _sentences(", ".join(parameter.opts + parameter.secondary_opts), value)
    default = parameter.default and f"Default: `{parameter.default}`."
    variable = parameter.envvar and f"Environment: `{parameter.envvar}`."
    return f"`{label}`", _sentences(parameter.help, default, variable)


# Routes


class _RoutesPage:
    """Renders the OpenAPI document: each route, and then each object that a route refers to."""

    def __init__(self, document: Json) -> None:
        self._paths = document["paths"]
        self._schemas = document["components"]["schemas"]
        self._linked: list[str] = []
        # OpenAI's request bodies are large and much alike, so their common fields are listed once.
        bodies = [each.get("properties", {}) for each in self._schemas.values()]
        first, *others = [fields for fields in bodies if "temperature" in fields]
        self._common = {
            name: schema
            for name, schema in first.items()
            if not name.startswith("stream") and all(name in fields for fields in others)
        }

    def blocks(self) -> Iterator[str]:
        by_tag: dict[str, list[tuple[str, Json]]] = {}
        for path, operations in self._paths.items():
            for method, operation in operations.items():
                route = f"{method.upper()} {path}"
                by_tag.setdefault(operation["tags"][0], []).append((route, operation))

        yield "# Routes"
        yield (
            "Every HTTP route, from the OpenAPI document. A running service has the full document "
            "at `/openapi.json` and shows it at `/docs`, with each field's type. [Requests and "
            "errors](requests.md) explains the envelope, the status and the error codes."
        )
        for tag, routes in by_tag.items():
            yield f"## {tag[0].upper()}{tag[1:]}"
            for route, operation in routes:
                yield f"### `{route}`"
                yield from self._operation(operation)

        yield "## Generation parameters"
        yield f"Every body that generates text accepts {_code(self._common)}."
        yield "## Objects"
        for name in self._linked:  # The list grows as objects refer to others.
            yield f"### {name} object"
            yield _one_line(self._schemas[name].get("description"))
            yield from self._fields("Field", self._schemas[name].get("properties", {}))

    def _operation(self, operation: Json) -> Iterator[str]:
        body = _schema(operation.get("requestBody", {}))
        code = min(operation["responses"])
        request = self._links(body)
        reply = self._links(_schema(operation["responses"][code]))
        yield _sentences(
            _one_line(operation.get("description")),
            "security" not in operation and "Needs no API key.",
            request and f"Body: {request}.",
            f"Replies {code}{reply and ': '}{reply}.",
        )
        for place, title in (("query", "Query parameter"), ("header", "Header")):
            parameters = [each for each in operation.get("parameters", []) if each["in"] == place]
            fields = {each["name"]: each["schema"] | each for each in parameters}
            yield from self._fields(title, fields)
        yield from self._fields("Body field", body.get("properties", {}))

    def _fields(self, title: str, fields: Json) -> Iterator[str]:
        """Yield a table of the fields that have a description, and then the names of the rest."""
        is_openai_body = self._common.keys() <= fields.keys()
        rows = []
        rest = ["the [generation parameters](#generation-parameters)"] if is_openai_body else []
        for name, schema in fields.items():
            if is_openai_body and name in self._common:
                continue
            # The details of OpenAI's parameters are left to OpenAI's documentation.
            notes = [] if is_openai_body else [self._links(schema), *_constraints(schema)]
            note = "; ".join(filter(None, notes))
            if description := schema.get("description"):
                rows.append([_sentences(f"`{name}`", note and f"({note})"), description])
            else:
                rest.append(_sentences(f"`{name}`", note and f"({note})"))
        yield _table([title, "Description"], rows)
        if rest:
            yield f"{f'Other {title.lower()}' if rows else title}s: {', '.join(rest)}."

    def _links(self, schema: Json) -> str:
        """Link to the named objects that `schema` refers to, and remember to list them."""
        references = (each["$ref"] for each in _alternatives(schema) if "$ref" in each)
        names = list(dict.fromkeys(reference.rpartition("/")[2] for reference in references))
        self._linked.extend(name for name in names if name not in self._linked)
        return " or ".join(f"[{name}](#{name.lower()}-object)" for name in names)


def _schema(message: Json) -> Json:
    return next(iter(message.get("content", {}).values()), {}).get("schema", {})


def _alternatives(schema: Json) -> Iterator[Json]:
    """Yield a schema, the members of its union, and the schema of its items."""
    yield schema
    for inner in (*schema.get("anyOf", ()), schema.get("items")):
        if inner:
            yield from _alternatives(inner)


def _constraints(schema: Json) -> Iterator[str]:
    if 0 < len(choices := schema.get("enum", ())) <= 8:
        yield _code(choices)
    if schema.get("default") and "const" not in schema:
        yield f"default `{json.dumps(schema['default'])}`"
    for each in _alternatives(schema):
        if each.get("maximum", 1e9) < 1e9:
            yield f"at most {each['maximum']:,.0f}"


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
