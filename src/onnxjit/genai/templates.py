"""Chat templates. They come with models, from strangers, so they run in Jinja's sandbox and on a budget of steps."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxjit.api.misuse import Misuse

# A step is an iteration, a call, a repeated element, or a bit of a product or a power.
MAX_STEPS = 2_000_000


def render(template: str, variables: Mapping[str, Any]) -> str:
    try:
        return _Sandbox().render(template, variables)
    except Exception as error:  # a template can raise whatever Python's operators can
        raise Misuse(f"the chat template failed: {str(error) or type(error).__name__}") from error


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """It has the settings and functions of the transformers library, for which templates are written."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation])
        self.filters |= {"tojson": _to_json, "counted": self._counted}
        self.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        self._steps = 0

    def render(self, template: str, variables: Mapping[str, Any]) -> str:
        tree = self.parse(template)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None)
        return self.from_string(tree.set_environment(self)).render(variables)  # type: ignore[arg-type]

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self._spend(1)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            self._spend(left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length())
        for sequence, count in (left, right), (right, left):
            if isinstance(sequence, str | list | tuple) and isinstance(count, int):
                self._spend(len(sequence) * count)
        return super().call_binop(context, operator, left, right)

    @jinja2.pass_context  # so that it is not folded when the template is compiled
    def _counted(self, _: Context, iterable: Iterable[Any]) -> list[Any]:
        items = list(iterable)
        self._spend(len(items))
        return items

    def _spend(self, steps: int) -> None:
        self._steps += max(steps, 0)
        if self._steps > MAX_STEPS:
            raise SecurityError(f"it takes more than {MAX_STEPS:,} steps")


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    allowed = {key: layout[key] for key in ("indent", "separators", "sort_keys") if key in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
