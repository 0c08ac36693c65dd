"""The options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup


class CommandError(Exception):
    """A command failed. Its message is printed without a traceback."""


class Command(TyperCommand):
    """A command whose help shows no value for a flag, where Typer would show `<bool>`."""

    def get_params(self, ctx: Any) -> Any:
        return _hide_flag_types(super().get_params(ctx))


class Group(TyperGroup):
    """A group of commands whose help, like that of `Command`, shows no value for a flag."""

    def get_params(self, ctx: Any) -> Any:
        return _hide_flag_types(super().get_params(ctx))


def _hide_flag_types(params: Any) -> Any:
    for param in params:
        if getattr(param, "is_flag", False):
            param.metavar = ""
    return params


class OnceEach(Command):
    """Refuses a repeated option. Only its last value would count, which could widen an erase."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if given.count(option) > 1 and not option.multiple:
                ctx.fail(f"{option.opts[0]} is given twice, and takes one value.")
        return super().parse_args(ctx, args)


Config = Annotated[
    Path | None, typer.Option("--config", envvar="QS_CONFIG", help="The YAML settings file.")
]
Url = Annotated[str | None, typer.Option("--url", envvar="QS_URL", help="The service's URL.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ApiKey = Annotated[
    str | None,
    typer.Option("--api-key", envvar="QS_API_KEY", help="The API key, if one is needed."),
]
Tenant = Annotated[
    str | None, typer.Option(help="Act on this tenant's work. Another tenant needs an admin key.")
]

Stream = Annotated[bool, typer.Option("--stream", help="Print the answer as it is generated.")]

RequestId = Annotated[str, typer.Argument(metavar="ID", help="The request's id.")]
Model = Annotated[str | None, typer.Option(help="The model's name in the settings.")]
MaxTokens = Annotated[int | None, typer.Option(help="The most tokens to generate.")]
Temperature = Annotated[
    float | None, typer.Option(help="The sampling temperature, from 0 (greedy) to 2.")
]
Priority = Annotated[int | None, typer.Option(help="From -10 to 10. Higher priorities run first.")]
ExpiresIn = Annotated[
    float | None, typer.Option(help="Expire the request if it has not ended in this many seconds.")
]
Webhook = Annotated[str | None, typer.Option(help="A URL to call when the request ends.")]
CustomId = Annotated[str | None, typer.Option(help="Your own label for the request.")]
IdempotencyKey = Annotated[
    str | None, typer.Option(help="Repeating the command with the same key creates no duplicate.")
]
