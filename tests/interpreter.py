"""Makes Triton's interpreter several times faster, without changing what it computes."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up():
    _patch_once_a_launch()
    # Outside debug mode it repeats all integer arithmetic in 64 bits to find overflows, and ignores what it finds.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_a_launch():
    """The interpreter patches all of `triton.language` again at each call of a helper, which is most of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
