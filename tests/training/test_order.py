import pytest

from hf_multifile import count_training_steps
from hf_multifile.training.order import OrderSettings
from hf_multifile.training.planning import ForeignRows, Plan


@pytest.mark.parametrize("count, size, ranks", [(1, 1, 3), (23, 4, 1), (23, 4, 3), (40_001, 7, 2)])
def test_fixed_batches_serve_each_row_once(count, size, ranks):
    plan = Plan(ForeignRows(range(count), False), OrderSettings(batch_size=size, ranks=ranks))
    epochs = [[batch.tolist() for step in plan.batches(epoch) for batch in step] for epoch in (0, 1)]
    assert all(sorted(row for batch in batches for row in batch) == list(range(count)) for batches in epochs)
    assert len(epochs[0]) == plan.steps * ranks and max(map(len, epochs[0])) <= size
    assert count == 1 or epochs[0] != epochs[1]


def test_count_training_steps():
    assert [count_training_steps(range(10), *case) for case in ((1,), (3, 4), (0.5, 3), (2.1, 5))] == [10, 9, 2, 5]
    with pytest.raises(TypeError, match="no length"):
        count_training_steps(iter([]), 1)
