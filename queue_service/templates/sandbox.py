"""The restricted Jinja environment, which works on JSON data within a resource budget."""

from collections.abc import Callable, Collection, Mapping
from datetime import date
from functools import cache
from itertools import islice
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, nodes
from jinja2.exceptions import TemplateRuntimeError
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing
from jinja2.visitor import NodeTransformer

from queue_service.base import wording
from queue_service.templates import conversions, values
from queue_service.templates.filters import Functions, call_method, filters_for, tests_for
from queue_service.templates.values import budget, text

_FUNCTIONS: Functions = {"range": values.bounded_range, "namespace": Namespace, "dict": dict}
_UNSUPPORTED = (nodes.Macro, nodes.CallBlock, nodes.Block, nodes.Extends, nodes.Include)
_IMPORTS = (nodes.Import, nodes.FromImport, nodes.EvalContextModifier)
_MAX_SUGGESTIONS = 200


class _Missing(StrictUndefined):
    """An undefined value whose error suggests similar names."""

    __slots__ = ()

    @property
    def _undefined_message(self) -> str:
        owner, name = self._undefined_obj, self._undefined_name
        if self._undefined_hint:
            return self._undefined_hint
        if owner is missing or isinstance(owner, Mapping):
            kind, known = ("name", budget.variables) if owner is missing else ("key", owner)
            choices = (wording.quoted(key)[1:-1] for key in islice(known, _MAX_SUGGESTIONS))
            return wording.unknown(kind, name, choices)
        kinds = {str: "text", list: "a list", type(None): "null"}
        return f"There is no {wording.quoted(name)} in {kinds.get(type(owner), 'this value')}"


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with limits on arithmetic and no access to attributes of data."""

    intercepted_binops = frozenset(("+", "-", "*", "/", "//", "**", "%"))

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self.getitem(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Look up keys only, so that `value.items` is never Python's method."""
        obj = values.nested(obj) if isinstance(argument, str) else obj
        obj = conversions.container(obj)
        try:
            return obj[argument]
        except (TypeError, LookupError):
            if isinstance(obj, LoopContext | Namespace | date | tuple):
                found = super().getitem(obj, argument)
                if isinstance(found, StrictUndefined) or not callable(found):
                    return found
            return self.undefined(obj=obj, name=argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str) and "%" in left:
            return values.interpolate(left, right)
        conversions.check_arithmetic(operator, left, right)
        if operator == "+":
            budget.handle(values.size(left) + values.size(right))
        elif isinstance(left, int) and isinstance(right, int):
            factor = right if operator == "**" and abs(left) > 1 else 1
            if left.bit_length() * factor + right.bit_length() > values.MAX_INTEGER_BITS:
                limit = f"{values.MAX_INTEGER_BITS} bits"
                raise TemplateRuntimeError(f"A number is over the limit of {limit}")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.handle(count * values.size(repeated))
        return super().call_binop(context, operator, left, right)


class _Metering(NodeTransformer):
    """Rewrites loops, calls, conditions, comparisons and concatenation to use our filters."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(node, _UNSUPPORTED + _IMPORTS) or getattr(node, "recursive", False):
            message = "Macros, blocks, includes, autoescape and recursive loops are not available"
            raise TemplateSyntaxError(message, node.lineno)
        node = super().generic_visit(node)
        if isinstance(node, nodes.If | nodes.For | nodes.CondExpr) and node.test:
            node.test = _condition(node.test, _printed_by(node))
        if isinstance(node, nodes.For):
            fixed = sum(len(data.data) for data in node.find_all(nodes.TemplateData))
            node.iter = _filtered(node.iter, "_loop", nodes.Const(fixed))
        elif isinstance(node, nodes.CondExpr) and node.expr2 is None:
            node.expr2 = nodes.Const(None)
        elif isinstance(node, nodes.Concat):
            return _filtered(nodes.List(node.nodes, lineno=node.lineno), "join")
        elif isinstance(node, nodes.Add) and any(map(_is_plain_text, (node.left, node.right))):
            return _filtered(nodes.List([node.left, node.right], lineno=node.lineno), "join")
        elif isinstance(node, nodes.Not):
            node.node = _condition(node.node, ())
        elif (
            isinstance(node, nodes.Or)
            and isinstance(node.right, nodes.Const)
            and _is_plain_text(node.right)
        ):
            return _filtered(node.left, "_or", node.right)
        elif isinstance(node, nodes.Compare):
            operands = (part for each in node.ops for part in (nodes.Const(each.op), each.expr))
            return _filtered(node.expr, "_compare", *operands)
        elif isinstance(node, nodes.Call):
            return _metered_call(node)
        elif isinstance(node, nodes.Filter) and node.name not in sandbox().filters:
            known = (name for name in sandbox().filters if not name.startswith("_"))
            raise TemplateSyntaxError(wording.unknown("filter", node.name, known), node.lineno)
        return node


def _filtered(node: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


def _condition(test: Any, printed: Collection[nodes.Node]) -> Any:
    if isinstance(test, nodes.And | nodes.Or):
        test.left, test.right = _condition(test.left, printed), _condition(test.right, printed)
        return test
    return _filtered(test, "_is_true", nodes.Const(test in printed))


def _printed_by(node: nodes.If | nodes.For | nodes.CondExpr) -> list[nodes.Node]:
    """The expressions that it prints if its condition holds."""
    outputs: list[nodes.Node] = (
        [node.expr1]
        if isinstance(node, nodes.CondExpr)
        else [each for each in node.body if isinstance(each, nodes.Output)]
    )
    return [each for output in outputs for each in (output, *output.find_all(nodes.Expr))]


def _is_plain_text(node: nodes.Node) -> bool:
    """Whether it is text that can't be meant as a number, such as ", " or the result of `~`."""
    match node:
        case nodes.Const(value=str(words)):
            return not conversions.is_plain_number(words)
    return isinstance(node, nodes.Filter) and node.name == "join"


def _or(value: Any, fallback: str) -> Any:
    """In `x or "unknown"`, a cell of 0 or NO is a value to print."""
    return (value if value.strip() else fallback) if isinstance(value, str) else value or fallback


def _metered_call(call: nodes.Call) -> nodes.Filter:
    """Rewrite a call as a filter. Functions aren't variables, so a column may be named `range`."""
    callee = call.node
    if isinstance(callee, nodes.Getattr):
        metered = _filtered(callee.node, "_method", nodes.Const(callee.attr), *call.args)
    elif isinstance(callee, nodes.Name) and callee.name in _FUNCTIONS:
        metered = _filtered(nodes.Const(callee.name, lineno=call.lineno), "_function", *call.args)
    else:
        message = wording.unknown("function", getattr(callee, "name", "…"), _FUNCTIONS)
        raise TemplateSyntaxError(message, call.lineno)
    for part in ("kwargs", "dyn_args", "dyn_kwargs"):
        setattr(metered, part, getattr(call, part))
    return metered


def _compare(left: Any, *rest: Any) -> bool:
    """Evaluate a chain such as `1 < x <= 5`, given as alternating operators and operands."""
    for name, right in zip(rest[::2], rest[1::2], strict=True):
        if not conversions.COMPARISONS[name](left, right):
            return False
        left = right
    return True


def _write(value: Any) -> str:
    budget.write(len(printed := text(value)))
    return printed


@cache
def sandbox() -> _Sandbox:
    jinja = _Sandbox(undefined=_Missing, finalize=_write, keep_trailing_newline=True)
    jinja.globals = {}
    jinja.tests = tests_for(jinja)  # type: ignore[assignment]
    jinja.filters = filters_for(jinja) | {
        "_compare": _compare,
        "_function": lambda name, /, *args, **named: _FUNCTIONS[name](*args, **named),
        "_is_true": conversions.is_true,
        "_method": call_method,
        "_or": _or,
        "_loop": values.metered_loop,
    }
    return jinja


def parse(source: str) -> nodes.Template:
    tree = sandbox().parse(source)
    _Metering().visit(tree)
    tree.set_environment(sandbox())
    return tree


def only_expression(tree: nodes.Template) -> nodes.Expr | None:
    """The expression of a template that is one `{{ … }}` and nothing else."""
    match tree.body:
        case [nodes.Output(nodes=[only])] if not isinstance(only, nodes.TemplateData):
            return only
    return None


def as_text(tree: nodes.Template) -> Callable[[Mapping[str, Any]], str]:
    template = sandbox().from_string(tree)
    return lambda variables: "".join(template.root_render_func(_context(template, variables)))


def as_value(expression: nodes.Expr) -> Callable[[Mapping[str, Any]], Any]:
    assignment = nodes.Assign(nodes.Name("_result", "store"), expression, lineno=1)
    template = sandbox().from_string(nodes.Template([assignment], lineno=1))

    def evaluate(variables: Mapping[str, Any]) -> Any:
        context = _context(template, variables)
        list(template.root_render_func(context))
        return values.plain(context.vars["_result"])

    return evaluate


def _context(template: Template, variables: Any) -> Context:
    return template.new_context(variables, shared=True)
