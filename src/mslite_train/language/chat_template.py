"""Renders a model's chat template in Jinja's sandbox, with the settings and the functions that transformers has.

Only the tokenizer's child process imports this. The sandbox bounds neither time nor memory, so that process is killed
by SIGPROF if a template runs for too long.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import signal
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from mslite_train.errors import ModelError


class ChatRefusedError(Exception):
    """The template has failed on one chat, or has refused it."""


class ChatTemplate:
    """`variables` has the special tokens. `now` is the template's present time, and `seconds` its CPU time a call."""

    def __init__(self, source: str, variables: Mapping[str, str], now: datetime.datetime, seconds: float) -> None:
        self._seconds = seconds
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(variables, tools=None, documents=None)
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda format: now.strftime(format))
        try:
            with self._time_limit():  # Jinja computes constant expressions as it compiles.
                self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise ModelError(f"The model's chat template is not valid: {error}.") from None

    def render(self, messages: list[dict[str, str]], *, starts_answer: bool) -> str:
        """Return the chat as text. With `starts_answer`, that goes on up to where the assistant begins to write."""
        try:
            with self._time_limit():
                return self._template.render(messages=messages, add_generation_prompt=starts_answer)
        except MemoryError:
            raise ModelError("The model's chat template needs more memory than a template may take.") from None
        except Exception as error:  # A template's expressions can raise anything.
            raise ChatRefusedError(str(error).rstrip(".")) from None

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        # A handler in Python would have to wait for the end of a long operation, such as a huge power.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, self._seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


class _GenerationTag(jinja2.ext.Extension):
    """Lets a template mark its answers with `{% generation %}`, which changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape the characters of HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
