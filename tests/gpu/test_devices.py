import os
from pathlib import Path

import hardware
import pytest
from gpu.devices import RANKS, needs_cuda, needs_device
from launch import python, torchrun

pytestmark = [needs_device, pytest.mark.slow]
HERE = Path(__file__).parent


@pytest.fixture
def on_one_device(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    return lambda *words: python(HERE / "one_device.py", *words)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=needs_cuda)])
def test_gradients_are_those_of_the_joint_batch(precision, on_one_device):
    on_one_device("gradients", precision)


@pytest.mark.parametrize("attention", ["sdpa", "flex_attention", pytest.param("flash_attention_2", marks=needs_cuda)])
def test_packed_documents_are_isolated(attention, on_one_device):
    if "flash" in attention:
        pytest.importorskip("flash_attn")
    on_one_device("isolation", attention)


@pytest.mark.parametrize("name", ["compile", "peft"])
def test_a_wrapped_model_makes_the_same_run(name, on_one_device):
    on_one_device("wrapper", name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Make a folder with the files, the model, and the losses of plain training."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("sharded"))
        patch.setenv("HF_MULTIFILE_CACHE", str(folder / "cache"))
        hardware.write_files()
        python(HERE / "sharded.py", "expected")
    return folder


@pytest.fixture
def sharded(folder, monkeypatch):
    def run(check, engine, *words):
        if "zero" in engine:
            pytest.importorskip("deepspeed")
        monkeypatch.chdir(folder)
        torchrun(HERE / "sharded.py", check, engine, *words, ranks=RANKS)

    return run


@pytest.mark.ranks
@pytest.mark.parametrize("order", ["accumulation", "tokens"])
@pytest.mark.parametrize("engine", ["fsdp2", "zero2", "zero3"])
def test_a_sharded_model_trains_evaluates_and_resumes(engine, order, sharded):
    sharded("training", engine, order)


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["fsdp2", "zero2", "zero3"])
def test_a_sharded_model_goes_on_after_an_edit(engine, sharded):
    sharded("edit", engine)


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["fsdp2", "zero2", "zero3"])
def test_a_sharded_model_trains_by_a_subclass_with_its_own_loss_or_step(engine, sharded):
    sharded("subclasses", engine)


@pytest.mark.ranks
def test_zero_3_evaluates_packed_rows_before_training(sharded):
    sharded("evaluation_first", "zero3")


@pytest.mark.ranks
def test_a_stream_refuses_a_scheduler_of_deepspeed(sharded):
    sharded("stream_with_a_scheduler_of_deepspeed", "zero2")
