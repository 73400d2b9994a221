"""Triton's interpreter, without work that changes no result."""

from dataclasses import replace
from importlib.util import find_spec


def skip_unused_overflow_checks():
    """It computes one for every integer operation, which takes half its time, and drops them all outside debug mode."""
    if find_spec("triton"):
        from triton.runtime.interpreter import interpreter_builder

        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
