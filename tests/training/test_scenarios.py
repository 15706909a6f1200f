import pytest
import scenarios
from launch import forked

# Every check has a case here. The other cases are slow tests.
QUICK = {
    "schedule_from_the_document_count": ["linear"],
    "eval_loss_ignores_batching": ["gpt2", "bert", "t5"],
    "gradient_is_that_of_one_joint_batch": ["gpt2", "bert", "t5 smoothed"],
    "a_subclass_gets_the_gradient_of_one_joint_batch": ["OwnLoss", "WrappedStep", "OwnStep", "OwnStepAndLoss"],
    "a_split_mix_is_planned_with_and_without_a_shared_cache": ["shared"],
    "predictions_come_in_dataset_order": ["fixed", "budget"],
    "planned_steps_and_a_bit_exact_resume": ["bert"],
    "a_stream_trains_as_the_sized_dataset": ["ends inside the warm-up", "fractional warm-up"],
    "a_stream_serves_each_row_once_and_resumes": ["stock", "ours"],
    "a_plain_loader_divides_a_stream": [0, 2],
    "every_rank_makes_the_same_forward_passes": [45],
    "locate_step_finds_a_marker": ["fixed", "budget", "mix", "stream"],
}
QUICK_ON_TWO_RANKS = [
    "schedule_from_the_document_count-linear",
    "eval_loss_ignores_batching-bert",
    "gradient_is_that_of_one_joint_batch-t5 smoothed",
    "a_subclass_gets_the_gradient_of_one_joint_batch-OwnStepAndLoss",
    "a_split_mix_is_planned_with_and_without_a_shared_cache-shared",
    "predictions_come_in_dataset_order-budget",
    "a_stream_trains_as_the_sized_dataset-ends inside the warm-up",
    "a_stream_serves_each_row_once_and_resumes-ours",
    "a_plain_loader_divides_a_stream-0",
    "every_rank_makes_the_same_forward_passes-45",
    "locate_step_finds_a_marker-budget",
    "ranks_with_other_rows_are_refused",
    "sharding_a_sampler_twice_is_refused",
]
# One kind of schedule is enough on two ranks, which change only the number of steps.
SLOW_ON_TWO_RANKS = [name for name in scenarios.CASES if name not in QUICK_ON_TWO_RANKS and "schedule" not in name]


def on_one_process():
    quick = {f"{check}-{value}" for check, values in QUICK.items() for value in values}
    assert quick <= scenarios.CASES.keys() and QUICK.keys() == {name.split("-")[0] for name in scenarios.CASES}
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in scenarios.CASES]


@pytest.mark.parametrize("name", on_one_process())
@pytest.mark.mostly_slow
def test_on_one_process(name, tiny_pieces):
    scenarios.CASES[name]()


@pytest.mark.ranks
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(QUICK_ON_TWO_RANKS, id="quick"),
        pytest.param(SLOW_ON_TWO_RANKS, id="others", marks=pytest.mark.slow),
        pytest.param(["tokenizing_outlasts_the_collective_timeout"], id="timeout", marks=pytest.mark.slow),
    ],
)
def test_on_two_processes(names):
    assert forked(scenarios.__file__, *names, ranks=2).count("all passed") == 2
