from harness.rl import batch_memory


def test_a_batchs_memory_is_used_again_only_once_no_view_of_it_is_left():
    shape = 7, 300, 300
    first = batch_memory.empty(*shape)
    address = first.data_ptr()
    view = first[1:].numpy()
    del first
    others = [batch_memory.empty(*shape) for _ in range(batch_memory.MOST_IDLE + 1)]
    assert address not in [each.data_ptr() for each in others]
    del view
    assert batch_memory.empty(*shape).data_ptr() == address
    assert address % 64 == 0
