"""The stand-in offers nothing that the installed CuPy lacks."""

import ast
import inspect
import re
from inspect import Parameter

import cupy
import cupy_backends.cuda.libs.cublas  # noqa: F401 (by way of `cupy.cuda` it would need the library itself)
import ml_dtypes
import numpy as np
import pytest
from support import emulator

# Cython gives slots such as these no parameter names, or has no signature for them at all.
OPERATOR = re.compile(r"__\w+__")


def offered(namespace=emulator.cupy, path=""):
    """Each name with its value."""
    for name in dir(namespace):
        value = getattr(namespace, name)
        is_method = inspect.isclass(namespace) and inspect.isfunction(value) and name != "__init__"
        if is_method or not name.startswith("_"):
            yield path + name, value
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            if not (is_error or inspect.isroutine(value) or isinstance(value, int | property)):
                yield from offered(value, f"{path}{name}.")


OFFERED = dict(offered())


def real(path):
    value = cupy
    for name in path.split("."):
        value = getattr(value, name)
    return value


def parameters_of(function):
    """The names of its positional, required and named parameters. Cython leaves them in the docstring."""
    documented = re.match(r"\s*[\w.]+\((.*)\)", function.__doc__ or "")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        parameters = None
    if documented and (parameters is None or any(each.kind == Parameter.VAR_POSITIONAL for each in parameters)):
        untyped = re.sub(r"\b\w+ (?=\w+\s*(?:[,=]|$))", "", documented[1].replace("\\", ""))
        arguments = ast.parse(f"def f({untyped}): ...").body[0].args
        positional = [each.arg for each in arguments.posonlyargs + arguments.args]
        required = positional[: len(positional) - len(arguments.defaults)]
        return positional, required, {*positional, *(each.arg for each in arguments.kwonlyargs)}
    positional = [each for each in parameters if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    required = [each.name for each in positional if each.default is Parameter.empty]
    named = {each.name for each in parameters if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)}
    return [each.name for each in positional], required, named


@pytest.mark.parametrize("path", OFFERED)
def test_cupy_has_the_name_with_its_value_or_signature(path):
    ours, theirs = OFFERED[path], real(path)
    if isinstance(ours, int):
        assert ours == theirs
    elif inspect.isclass(ours) and issubclass(ours, Exception):
        assert issubclass(theirs, ours.__base__)
    elif callable(ours) and not OPERATOR.search(path):
        positional, _, named = parameters_of(ours)
        their_positional, their_required, their_named = parameters_of(theirs)
        assert positional == their_positional[: len(positional)]
        assert set(their_required) <= named <= their_named


@pytest.mark.parametrize("name", sorted(emulator.arrays.TAKE_BFLOAT16 - emulator.arrays.MOVE_ELEMENTS))
def test_a_function_that_computes_on_bfloat16_has_a_loop_for_it(name):
    assert any(loop.startswith(np.dtype(ml_dtypes.bfloat16).char) for loop in getattr(cupy, name).types)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, array: array + np.ones(3),
        lambda xp, array: np.ones(3) + array,
        lambda xp, array: np.asarray(array),
        lambda xp, array: np.exp(array),
        lambda xp, array: xp.isnan(np.ones(3)),
        lambda xp, array: array.__setitem__(..., np.ones(3)),
        lambda xp, array: np.ones(3).__setitem__(..., array),
        lambda xp, array: xp.where(array > 0, array.astype("bfloat16"), 0),
        lambda xp, array: bool(array[0] > 0),
    ],
)
def test_arrays_refuse_what_cupy_would_get_wrong_or_refuse(stand_in, misuse):
    array = stand_in.arange(3.0)
    with pytest.raises(TypeError):
        misuse(stand_in, array)


def test_new_arrays_are_poisoned(stand_in):
    assert np.isnan(stand_in.empty(3, "float16").get()).all()
