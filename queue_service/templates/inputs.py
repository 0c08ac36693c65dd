"""Find the values that a template reads, to detect rows where all of them are empty."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from jinja2 import nodes

from queue_service.base import wording
from queue_service.templates.values import decoded

Path = tuple[str | int, ...]


class Input(NamedTuple):
    """One value that a template reads."""

    path: Path
    """A variable, and the keys that are looked up in it: `value.body` is ("value", "body")."""
    has_fallback: bool
    """Whether the template has a default for it at this point."""


def inputs_of(
    node: nodes.Node, variables: Collection[str], has_fallback: bool = False
) -> Iterator[Input]:
    if path := _path_of(node):
        if path[0] in variables:
            yield Input(path, has_fallback)
        return
    tested = _tested_by(node)
    for child in node.iter_child_nodes():
        yield from inputs_of(child, variables, has_fallback or child is tested)


def describe_if_empty(inputs: Collection[Input], variables: Mapping[str, Any]) -> str | None:
    """Return an error message if all inputs are empty, unless each has a fallback."""
    if not all(_is_empty(_value_at(each.path, variables)) for each in inputs):
        return None
    covered = {each.path for each in inputs if each.has_fallback}
    if not (bare := {each.path for each in inputs} - covered):
        return None
    names = ", ".join(sorted(map(wording.path, bare))[:12])
    return f"Every value that the template uses is empty: {names}."


def _path_of(node: nodes.Node) -> Path | None:
    match node:
        case nodes.Name(name=name, ctx="load"):
            return (name,)
        case (
            nodes.Getattr(node=owner, attr=key)
            | nodes.Getitem(node=owner, arg=nodes.Const(value=key))
            | nodes.Filter(
                name="_method",
                node=nodes.Node() as owner,
                args=[nodes.Const(value="get"), nodes.Const(value=key)]
                | [nodes.Const(value="get"), nodes.Const(value=key), nodes.Const(value="")],
            )
        ):
            return (*path, key) if (path := _path_of(owner)) else None
    return None


def _tested_by(node: nodes.Node) -> nodes.Node | None:
    """The child of a statement or an expression for which it provides a fallback."""
    match node:
        case nodes.Filter(name="default" | "d" | "_or", args=[other, *_]) | nodes.Or(right=other):
            if isinstance(other, nodes.Const) and other.value:
                return node.left if isinstance(node, nodes.Or) else node.node
        case nodes.If(else_=[_, *_]) | nodes.If(test=nodes.Filter(node=nodes.Not())):
            return node.test
        case nodes.CondExpr(expr2=nodes.Const(value=other)) if other:
            return node.test
    return None


def _value_at(path: Path, variables: Mapping[str, Any]) -> Any:
    value: Any = variables
    try:
        for step in path:
            value = (decoded(value) if isinstance(step, str) else value)[step]
    except LookupError:
        return None
    except TypeError:
        pass  # An attribute, such as a date's year, is empty only if its owner is.
    return value


def _is_empty(value: Any) -> bool:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            pending.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str):
            if value.strip():
                return False
        elif not (value is None or (isinstance(value, float) and math.isnan(value))):
            return False
    return True
