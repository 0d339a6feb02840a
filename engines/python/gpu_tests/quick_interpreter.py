"""Halves the time that Triton's interpreter takes, by leaving out two things that change no result."""

import dataclasses


def quicken_interpreter():
    from triton.runtime import interpreter

    # It computes every integer operation again in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches `triton.language` at each launch, and again at every call of one kernel function by another.
    call, seen = interpreter.InterpretedFunction.__call__, set()

    def call_patching_once(function, *args, **kwargs):
        if function in seen:
            return function.rewrite()(*args, **kwargs)
        seen.add(function)
        return call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_patching_once
