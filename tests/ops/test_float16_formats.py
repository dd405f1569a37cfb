"""The CPU kernels' float16 conversion by bit patterns, which only a CPU without F16C would otherwise run."""

import numpy as np
from support.servers import run_python

CONVERT = """
    import platform
    import sys
    import numba
    import numpy as np
    from lossd.server.kernels.cpu.simd import formats, lanes

    IS_X86 = platform.machine() == "x86_64"

    def over_arrays(convert):
        @numba.njit
        def run(source, out):
            assert not (lanes.converts_halves() and IS_X86)
            for start in range(0, len(source), lanes.WIDTH):
                value = lanes.load(lanes.pointer_to(source.ctypes.data, source), start)
                lanes.store(lanes.pointer_to(out.ctypes.data, out), start, convert(value))
            return out
        return run

    given = np.load(sys.argv[1])
    halves, singles = given["halves"].view(np.int16), given["singles"]
    widened = over_arrays(formats.from_float16)(halves, np.empty(len(halves), np.float32))
    narrowed = over_arrays(formats.to_float16)(singles, np.empty(len(singles), np.int16))
    np.savez(sys.argv[2], widened=widened, narrowed=narrowed.view(np.float16))
"""


def assert_same_bits(actual, expected):
    """But for which NaN it is."""
    is_number, bits = ~np.isnan(expected), f"u{expected.itemsize}"
    np.testing.assert_array_equal(~np.isnan(actual), is_number)
    np.testing.assert_array_equal(actual[is_number].view(bits), expected[is_number].view(bits))


@np.errstate(over="ignore", invalid="ignore")
def test_a_generic_cpu_converts_every_float16_and_rounds_every_tie_as_numpy_does(tmp_path):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    steps = np.append(exact[:0x7C00], np.float32(2**16))  # where the next one would be, if it were not infinite
    ties = (steps[:-1] + steps[1:]) / 2
    every_exponent = np.float32(1.5) * np.float32(2) ** np.arange(-160, 128, dtype=np.float32)
    inexact = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), every_exponent])
    singles = np.concatenate([exact, inexact, -inexact])
    np.savez(tmp_path / "given.npz", halves=halves, singles=singles)

    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    run_python(CONVERT, tmp_path / "given.npz", tmp_path / "converted.npz", env=generic)
    with np.load(tmp_path / "converted.npz") as converted:
        assert_same_bits(converted["widened"], exact)
        assert_same_bits(converted["narrowed"], singles.astype(np.float16))
