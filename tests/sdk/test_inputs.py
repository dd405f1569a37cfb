"""Tensors and options as users bring them."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from support.problems import LARGE, SMALL, assert_identical, assert_solves, assert_works, problem

from lossd.client import InvalidArgument, Spec


class OnlyDlpack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OnlyFirstDlpack(OnlyDlpack):
    """From before the protocol had versions and a choice of device."""

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "plain": lambda array: array,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "negative strides": lambda array: np.flip(np.flip(array).copy()),
    "column-major": np.asfortranarray,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "big-endian and column-major": lambda array: array.astype(array.dtype.newbyteorder(">"), order="F"),
    "read-only": read_only,
    "unaligned": unaligned,
    "masked, with nothing masked": np.ma.array,
    "memoryview": memoryview,
    "torch": torch.from_numpy,
    "torch, transposed": lambda array: torch.from_numpy(np.asfortranarray(array)),
    "torch, with a gradient": lambda array: torch.tensor(array, requires_grad=array.dtype.kind == "f"),
    "dlpack": OnlyDlpack,
    "first dlpack": OnlyFirstDlpack,
}
SHAPES = pytest.mark.parametrize("shape", [SMALL, (20_000, 11)], ids=["small", "both tensors large"])


def in_both_forms(client, *arguments, **options):
    return client.cross_entropy(*arguments, **options), client.futures.cross_entropy(*arguments, **options).result()


@SHAPES
@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_a_tensor_gives_the_same_result_and_is_left_alone(client, form, shape):
    expected = client.cross_entropy(*problem(*shape))
    logits, target = problem(*shape)
    tensors = FORMS[form](logits), FORMS[form](target)
    for out in in_both_forms(client, *tensors):  # the second would see what the first had changed
        assert_identical(out, expected)
    assert all(map(np.array_equal, (logits, target), problem(*shape)))


@pytest.mark.parametrize("form", ["plain", "column-major", "big-endian"])
def test_a_tensor_that_several_threads_copy_arrives_whole(client, form):
    logits, target = problem(3, 1_100_001)
    for out in in_both_forms(client, FORMS[form](logits), target):
        assert_solves(out, logits, target)


@SHAPES
@pytest.mark.parametrize("part", [np.s_[:1], np.s_[:, :1], np.s_[:1, :1]], ids=["a row", "a column", "a number"])
def test_a_broadcast_tensor_is_as_good_as_its_copy(client, shape, part):
    logits, target = problem(*shape)
    logits, target = np.broadcast_to(logits[part], shape), np.broadcast_to(target[:1], target.shape)
    for out in in_both_forms(client, logits, target):
        assert_identical(out, client.cross_entropy(logits.copy(), target.copy()))


@SHAPES
def test_labels_may_have_any_integer_type(client, shape):
    logits, target = problem(*shape)
    expected = client.cross_entropy(logits, target)
    for code in np.typecodes["AllInteger"]:
        assert_identical(client.cross_entropy(logits, target.astype(code)), expected)


@SHAPES
def test_bfloat16_comes_from_torch_or_numpy_in_any_layout(client, shape):
    logits, target = problem(*shape)
    rounded = logits.astype(ml_dtypes.bfloat16)
    expected = client.cross_entropy(rounded, target)
    assert expected.grad.dtype == ml_dtypes.bfloat16
    from_torch = torch.tensor(logits, requires_grad=True).bfloat16()
    for form in np.asfortranarray(rounded), from_torch, from_torch.T.contiguous().T:
        for out in in_both_forms(client, form, target):
            assert_identical(out, expected)


def test_python_numbers_become_what_the_op_needs(client):
    out = client.cross_entropy([[0, 0], [0, 0]], range(2), weight=(1, 1), grad_output=2)
    assert (out.grad.dtype, out.grad.tolist()) == (np.float64, [[-0.5, 0.5], [0.5, -0.5]])
    assert client.forward("nll_loss", input=[-1, -2], target=1).output == 2
    assert client.backward("nll_loss", 3, input=[-1, -2], target=np.int8(1)).input.tolist() == [0, -3]
    assert client.forward("nll_loss", input=np.empty((0, 2)), target=[], reduction="sum").output == 0


def test_options_may_be_numpy_or_torch_scalars_and_none_is_the_default(client):
    logits, target = problem(*SMALL)
    expected = client.cross_entropy(logits, target, label_smoothing=0.25, ignore_index=3, denominator=5)
    options = {"label_smoothing": np.float32(0.25), "ignore_index": np.int64(3), "denominator": torch.tensor(5)}
    assert_identical(client.cross_entropy(logits, target, softcap=None, weight=None, **options), expected)
    assert client.forward("cross_entropy", input=logits, target=target, weight=None, **options).output == expected.loss


def test_an_option_of_the_wrong_type_is_refused_after_an_equal_one_of_the_right_type(client):
    logits, target = problem(*SMALL)
    client.cross_entropy(logits, target, ignore_index=1)
    for value in True, 1.0:
        with pytest.raises(InvalidArgument, match="must be an integer"):
            client.cross_entropy(logits, target, ignore_index=value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": [[1.0], [1.0, 2.0]]}, "'input' cannot be read as an array"),
        ({"input": np.zeros(2, complex)}, "'input' has type complex128"),
        ({"input": "logits"}, "got the string 'logits'. For a resident parameter"),
        ({"input": object()}, "'input' has type object"),
        ({"input": np.zeros(20_000, object)}, "'input' has type object"),
        ({"input": np.ma.array([1.0, 2.0], mask=[0, 1])}, "masked elements"),
        ({"input": torch.zeros(2).to_sparse()}, "'input' cannot be read as an array"),
        ({"input": None}, "input is missing"),
        ({"axis": 2**64}, "'axis' must be a number"),
        ({"axis": {}}, "'axis' must be a number"),
        ({"axis": "\ud800"}, "'axis' must be a number"),
        ({"axsi": [0]}, "unknown attribute 'axsi'.*Did you mean axis"),
        ({"axsi": np.int64(0)}, "unknown attribute 'axsi'.*Did you mean axis"),
        ({"inptu": [[1.0, 2.0]]}, "unknown input 'inptu'.*Did you mean input"),
        ({"\ud800": 0}, "names must be strings"),
        ({"outputs": 5}, "names must be strings"),
        ({"outputs": [5]}, "names must be strings"),
        ({"timeout": "soon"}, "timeout must be a number"),
        ({"timeout": np.nan}, "timeout must be a number"),
    ],
)
@pytest.mark.parametrize("method", ["forward", "infer_shape"])
def test_a_bad_argument_is_named_and_a_future_carries_the_error(client, method, changes, message):
    arguments = {"input": np.zeros(2)} | changes
    with pytest.raises(InvalidArgument, match=message):
        getattr(client, method)("log_softmax", **arguments)
    assert isinstance(getattr(client.futures, method)("log_softmax", **arguments).exception(), InvalidArgument)


@pytest.mark.parametrize("logits", [np.zeros((1, 2)), [[0.0, 0.0]], OnlyDlpack(np.zeros((1, 2)))])
def test_a_misspelt_op_is_the_error_whatever_its_inputs_are(client, logits):
    with pytest.raises(InvalidArgument, match=r"unknown op 'nl_loss'.*Did you mean nll_loss"):
        client.forward("nl_loss", input=logits, target=[0])


@pytest.mark.parametrize("length", [100_000, 1_000_000])
@pytest.mark.parametrize("method", ["forward", "infer_shape"])
def test_a_very_long_name_gets_a_short_error(client, method, length):
    with pytest.raises(InvalidArgument) as caught:
        getattr(client, method)("x" * length, input=np.zeros(2))
    assert len(str(caught.value)) < 1000
    assert_works(client)


def test_only_infer_shape_takes_a_spec(client):
    spec = Spec((None, 10), "float32")
    assert client.infer_shape("log_softmax", input=spec).output == spec
    with pytest.raises(InvalidArgument, match="only infer_shape takes"):
        client.forward("log_softmax", input=spec)


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_results_are_writable_arrays_by_name_that_copy_and_pickle(client, shape):
    out = client.cross_entropy(*problem(*shape), outputs="lse")
    assert set(out) == {"loss", "grad", "total_weight", "lse"}
    assert all(type(array) is np.ndarray and array.flags.writeable and array.flags.aligned for array in out.values())
    assert out.grad is out["grad"]
    assert_identical(pickle.loads(pickle.dumps(out)), out)
    assert_identical(copy.deepcopy(out), out)
    with pytest.raises(AttributeError, match=r"no result 'entropy'; the call gave .*lse"):
        _ = out.entropy
