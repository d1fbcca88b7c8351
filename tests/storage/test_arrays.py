import hashlib

import numpy as np
import safetensors.numpy

from harness.storage import arrays
from harness.util import trees


def test_the_library_reads_every_dtype_and_shape_as_it_was_written(tmp_path):
    given = [
        np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
        for dtype in trees.DTYPES.values()
        for shape in [(), (0, 2), (3,), (3, 5)]
    ]
    path = tmp_path / "state.safetensors"
    digest = arrays.write(path, given)
    assert digest == hashlib.sha256(path.read_bytes()).hexdigest()
    by_name = safetensors.numpy.load_file(path)
    for found in ([by_name[str(index)] for index in range(len(given))], arrays.read(path)):
        for back, array in zip(found, given, strict=True):
            np.testing.assert_array_equal(back, array, strict=True)


def test_a_large_array_after_an_odd_one_is_mapped_and_aligned(tmp_path):
    large = np.arange(arrays.MAX_COPIED_BYTES // 8 + 1.0)
    path = tmp_path / "state.safetensors"
    arrays.write(path, [np.ones(3, np.uint8), large])
    back = arrays.read(path)[1]
    assert np.array_equal(back, large)
    assert back.flags.aligned
    assert not back.flags.owndata


def test_arrays_that_were_read_keep_their_values_when_the_file_is_replaced(tmp_path):
    first = {"large": np.ones(2**21, np.float32), "$step": np.array(3)}
    arrays.replace_named(tmp_path / "policy", first)
    read = arrays.read_named(tmp_path / "policy")
    arrays.replace_named(tmp_path / "policy", {"large": np.zeros(2**21, np.float32)})
    np.testing.assert_equal(read, first)


def test_a_copy_on_disk_outlasts_a_change_to_the_original_and_leaves_no_file(tmp_path):
    tree = {"large": np.ones(2**21, np.float32), "small": (1, np.arange(3))}
    copied = arrays.copy_on_disk(tree, tmp_path / "copy")
    tree["large"][:] = 0
    assert copied["large"].min() == 1
    np.testing.assert_equal(copied["small"], tree["small"])
    assert not list(tmp_path.iterdir())
