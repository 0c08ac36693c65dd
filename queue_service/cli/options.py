"""The options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


class CommandError(Exception):
    """A command can't go on. The message says why, and no traceback is shown."""


class OnceEach(TyperCommand):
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
Url = Annotated[str | None, typer.Option("--url", envvar="QS_URL", help="A running service.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ApiKey = Annotated[
    str | None, typer.Option("--api-key", envvar="QS_API_KEY", help="A key for that service.")
]

Stream = Annotated[bool, typer.Option("--stream", help="Print the answer as it is made.")]

RequestId = Annotated[str, typer.Argument(metavar="ID")]
Model = Annotated[str | None, typer.Option(help="The model's name in the settings.")]
MaxTokens = Annotated[int | None, typer.Option(help="The longest answer, in tokens.")]
Temperature = Annotated[float | None, typer.Option(help="From 0, the likeliest answer, to 2.")]
Priority = Annotated[int | None, typer.Option(help="From -10 to 10, higher first.")]
ExpiresIn = Annotated[float | None, typer.Option(help="Seconds after which it is given up.")]
Webhook = Annotated[str | None, typer.Option(help="A URL to call when it ends.")]
CustomId = Annotated[str | None, typer.Option(help="Your own label.")]
IdempotencyKey = Annotated[str | None, typer.Option(help="Makes a repeat harmless.")]
