"""Budgets, seeds and checkpoints, which all our trainers share."""

import itertools
import json
import math
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.trainers import schedule

OURS, DENSE, BASELINE = "nnUNetTrainerCRSwin2VT", "nnUNetTrainerDoubleAttentionDenseUNet", "nnUNetTrainerBaseline"


def trained(trainer):
    trainer.run_training()
    return trainer.network.state_dict()


def checkpoint(trainer, kind):
    return Path(trainer.output_folder, f"checkpoint_{kind}.pth")


def record_rates(trainer):
    rates = []
    trainer.on_step = lambda _: rates.append(trainer.optimizer.param_groups[0]["lr"])
    return rates


def interrupt_after(trainer, steps):
    def interrupt(budget):
        if budget.position.step == steps:
            raise KeyboardInterrupt

    trainer.on_step = interrupt
    with pytest.raises(KeyboardInterrupt):
        trainer.run_training()


@pytest.fixture
def clock(monkeypatch):
    """Ten seconds pass between any two readings."""
    ticks = itertools.count(0, 10)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: next(ticks)))


@pytest.mark.parametrize("name", [OURS, BASELINE])
def test_a_seeded_run_repeats_exactly_with_any_number_of_workers(make_trainer, monkeypatch, name):
    first = trained(make_trainer("iterations_per_epoch=6", name=name))
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    torch.testing.assert_close(trained(make_trainer("iterations_per_epoch=6", name=name)), first, rtol=0, atol=0)
    other = trained(make_trainer("iterations_per_epoch=6", "seed=2", name=name))
    assert not all(torch.equal(other[key], first[key]) for key in first)


@pytest.mark.parametrize("stop", [3, 4, 5])
def test_a_run_resumed_in_or_between_epochs_equals_an_unbroken_one(make_trainer, stop):
    settings = ("iterations_per_epoch=3", "checkpoint_minutes=1e-9")
    unbroken = make_trainer(*settings)
    expected = trained(unbroken)
    interrupt_after(make_trainer(*settings), stop)  # beside the first run's final checkpoint, which must not count
    resumed = make_trainer(*settings, resume=True)
    assert resumed.budget.position.step == stop - 1
    torch.testing.assert_close(trained(resumed), expected, rtol=0, atol=0)
    assert resumed.logger.get_value("val_losses", None) == unbroken.logger.get_value("val_losses", None)


def test_the_baseline_has_the_stock_network_optimiser_and_decay(make_trainer):
    stock, baseline = make_trainer(name="nnUNetTrainer"), make_trainer(name=BASELINE)
    rates = record_rates(baseline)
    stock.initialize()
    baseline.run_training()
    assert (stock.num_epochs, baseline.num_epochs) == (1000, 2)
    assert str(baseline.network) == str(stock.network)
    assert str(baseline.loss) == str(stock.loss)
    assert baseline.optimizer.defaults == stock.optimizer.defaults
    decay = PolyLRScheduler(stock.optimizer, stock.initial_lr, 4)
    assert rates == pytest.approx([decay.step(step) or stock.optimizer.param_groups[0]["lr"] for step in range(4)])


def test_minutes_end_the_run_and_drive_the_decay_across_a_resume(make_trainer, clock):
    settings = ("minutes=1", "epochs=1000", "iterations_per_epoch=250", "checkpoint_minutes=0.1")
    settings += ("cr_swin2_vt.optimizer.warmup=0", "cr_swin2_vt.optimizer.learning_rate=0.01")
    interrupt_after(make_trainer(*settings), 3)
    trainer = make_trainer(*settings, resume=True)
    rates = record_rates(trainer)
    trainer.run_training()
    assert rates == pytest.approx([0.01 * (1 - seconds / 60) ** 0.9 for seconds in (20, 30, 40, 50)])
    assert checkpoint(trainer, "final").is_file()
    assert not checkpoint(trainer, "latest").exists()


def test_warm_up_rises_linearly_to_the_decay(make_trainer):
    trainer = make_trainer("iterations_per_epoch=4", "cr_swin2_vt.optimizer.warmup=0.5")
    rates = record_rates(trainer)
    trainer.run_training()
    shares = [rate / trainer.initial_lr / (1 - step / 8) ** 0.9 for step, rate in enumerate(rates)]
    assert shares == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 1, 1])


def poison(trainer, steps):
    train_step = trainer.train_step

    def poisoned(batch):
        bad = trainer.budget.position.step in steps
        return train_step(batch | {"data": batch["data"] * math.nan} if bad else batch)

    trainer.train_step = poisoned
    return trainer


@pytest.mark.parametrize(("name", "epochs"), [(OURS, 50), (OURS, 3), (BASELINE, 50)])
def test_a_loss_that_stays_non_finite_stops_the_run_and_keeps_the_last_good_checkpoint(make_trainer, name, epochs):
    trainer = poison(make_trainer(f"epochs={epochs}", "checkpoint_minutes=1e-9", name=name), range(3, 100))
    with pytest.raises(CrswinError, match="not finite"):
        trainer.run_training()
    assert not checkpoint(trainer, "final").exists()
    resumed = make_trainer(f"epochs={epochs}", name=name, resume=True)
    assert resumed.budget.position.step == 3
    assert all(weight.isfinite().all() for weight in resumed.network.parameters())


def test_losses_that_are_read_late_give_the_same_log(make_trainer):
    logs = []
    for interval in (1, 25):
        trainer = make_trainer("iterations_per_epoch=3")
        trainer.budget.sync_interval = interval
        trainer.run_training()
        logs.append(trainer.logger.get_value("train_losses", None))
    assert logs[0] == logs[1]


def test_no_checkpoint_follows_a_non_finite_loss_that_is_read_late(make_trainer):
    trainer = poison(make_trainer("iterations_per_epoch=40", "checkpoint_minutes=1e-9"), range(3, 100))
    trainer.budget.sync_interval = 25
    with pytest.raises(CrswinError, match="not finite"):
        trainer.run_training()
    assert make_trainer(resume=True).budget.position.step == 3


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_one_bad_batch_is_skipped(make_trainer, precision):
    trainer = poison(make_trainer(f"cr_swin2_vt.precision={precision}"), [1])
    assert all(weight.isfinite().all() for weight in trained(trainer).values())
    scaler_state = torch.load(checkpoint(trainer, "final"), weights_only=False)["grad_scaler_state"]
    assert (scaler_state is not None and scaler_state["scale"] < 2**16) == (precision == "float16")


@pytest.mark.parametrize("step", [1, 3])
def test_a_bad_batch_leaves_no_trace_in_batch_norm_even_as_the_last(make_trainer, step):
    trainer = poison(
        make_trainer(
            name=DENSE, configuration="2d", base={"epochs": 1, "iterations_per_epoch": 4, "validation_iterations": 1}
        ),
        [step],
    )
    trainer.run_training()
    assert trainer.network.eval()(torch.randn(1, 4, 24, 24)).isfinite().all()
    assert checkpoint(trainer, "final").is_file()


KILLED_WHILE_SAVING = """
import io, os, signal, torch
from nnunetv2.run.run_training import run_training
save, writes = torch.save, []
def save_half_of_the_second(content, filename):
    writes.append(filename)
    if sum(name.endswith("latest.pth") for name in writes) < 2:
        return save(content, filename)
    save(content, whole := io.BytesIO())
    with open(filename, "wb") as file:
        file.write(whole.getvalue()[: whole.tell() // 2])
    os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_half_of_the_second
run_training("7", "3d_fullres", 0, "nnUNetTrainerCRSwin2VT", device=torch.device("cpu"))
"""


def test_a_run_killed_during_a_checkpoint_write_resumes(make_trainer, tmp_path):
    settings = ("epochs=1", "iterations_per_epoch=4", "checkpoint_minutes=1e-9")
    folder = Path(make_trainer(*settings).output_folder)
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING], cwd=tmp_path).returncode == -signal.SIGKILL
    assert list(folder.glob(".partial-*"))
    resumed = make_trainer(*settings, resume=True)
    assert resumed.budget.position.step == 1
    weights = trained(resumed)
    assert not list(folder.glob(".partial-*"))
    torch.testing.assert_close(weights, trained(make_trainer(*settings)), rtol=0, atol=0)


TWO_RANKS = """
import json, sys, time, torch, torch.distributed as dist
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock
rank, store, name = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
stock.DDP = lambda network, device_ids: torch.nn.parallel.DistributedDataParallel(network)
class TorchWithoutCuda:  # nnU-Net's constructor takes any distributed run for a CUDA one
    device = staticmethod(lambda *_, **__: torch.device("cpu"))
stock.torch = TorchWithoutCuda
trainer = get_trainer_from_args("7", "3d_fullres", 0, name, device=torch.device("cpu"))
stock.torch = torch
from crswin_nnunet.trainers import schedule
ticks = iter(range(0, 10**6, 10 + 25 * rank))
schedule.time = type("Clock", (), {"monotonic": lambda: next(ticks)})
seen = []
train_step = trainer.train_step
trainer.train_step = lambda batch: seen.append(batch["data"].sum().item()) or train_step(batch)
trainer.run_training()
weights = [weight.sum().item() for weight in trainer.network.parameters()]
json.dump({"batches": seen, "weights": weights}, open(f"{store}.{rank}.json", "w"))
"""


def run_two_ranks(script, directory, monkeypatch, *arguments):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = [sys.executable, "-c", script]
    ranks = [subprocess.Popen([*command, rank, directory / "store", *arguments], cwd=directory) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize(("name", "form"), [(OURS, "labels"), (OURS, "prediction"), (DENSE, "labels")])
def test_two_processes_share_their_gradients_and_rank_0s_clock(
    make_trainer, preprocessed, tmp_path, monkeypatch, name, form
):
    make_trainer("minutes=1", "iterations_per_epoch=250", f"cr_swin2_vt.vat.target={form}")
    if name == DENSE:  # batches of 2 and 1, on which nnU-Net's batch Dice fails
        plans = json.loads((preprocessed / "nnUNetPlans.json").read_text())
        plans["configurations"]["3d_fullres"] |= {"batch_size": 3, "batch_dice": True}
        (preprocessed / "nnUNetPlans.json").write_text(json.dumps(plans))
    run_two_ranks(TWO_RANKS, tmp_path, monkeypatch, name)
    first, second = (json.loads((tmp_path / f"store.{rank}.json").read_text()) for rank in "01")
    assert len(first["batches"]) == len(second["batches"]) == 6
    assert first["batches"] != second["batches"]
    assert first["weights"] == second["weights"]


UNEVEN_BATCHES = """
import sys, torch, torch.distributed as dist
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss as Dice
from crswin_nnunet.trainers.losses import DistributedBatchDiceLoss
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)
logits = torch.randn(3, 4, 5, 6, requires_grad=True)
target = torch.randint(4, (3, 1, 5, 6))
mask = torch.rand(3, 1, 5, 6) > 0.3
options = {"apply_nonlin": torch.nn.Softmax(1), "batch_dice": True, "do_bg": False}
expected = Dice(**options, ddp=False)(logits, target, mask)
part = [slice(0, 2), slice(2, 3)][rank]
actual = DistributedBatchDiceLoss(Dice(**options, ddp=True))(logits[part], target[part], loss_mask=mask[part])
torch.testing.assert_close(actual, expected)
gradient = torch.autograd.grad(actual, logits)[0]
dist.all_reduce(gradient)
torch.testing.assert_close(gradient / 2, torch.autograd.grad(expected, logits)[0])
"""


def test_batch_dice_over_uneven_ranks_equals_that_of_the_whole_batch(tmp_path, monkeypatch):
    run_two_ranks(UNEVEN_BATCHES, tmp_path, monkeypatch)
