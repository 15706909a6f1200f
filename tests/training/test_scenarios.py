import pytest
import scenarios
from launch import forked


@pytest.mark.parametrize("mode", ["all", "timeout"])
def test_on_two_processes(mode):
    assert forked(scenarios.__file__, mode, ranks=2).count("all passed") == 2


@pytest.mark.parametrize("name", scenarios.CASES)
def test_on_one_process(name, tiny_pieces):
    scenarios.CASES[name]()
