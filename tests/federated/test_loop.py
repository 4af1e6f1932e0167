"""Whole federations of real trainers on phantoms."""

import json
import math
import shutil
import time

import pytest
import torch

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated import messages
from crswin_nnunet.federated.embedded import EmbeddedTransport
from crswin_nnunet.federated.loop import QuorumLost, federate
from crswin_nnunet.federated.messages import Failure, Score, Train, Update, decode, encode
from crswin_nnunet.federated.records import read_rounds
from crswin_nnunet.federated.settings import Limits
from crswin_nnunet.federated.site import Site, SiteSpec
from crswin_nnunet.files import read_json
from crswin_nnunet.inference import Model
from crswin_nnunet.workflows.federate_settings import federation_settings

REQUESTS = (messages.Describe, messages.Prepare, Train, messages.Evaluate, messages.Deliver)


class Killed(BaseException):
    pass


def fault(sites, action, kind=Train, rounds=(1,)):
    """Let ``action`` turn the replies of these sites into others."""

    def wrap(name, answer):
        def faulty(data):
            request, reply = decode(data, *REQUESTS), answer(data)
            hit = name in sites and isinstance(request, kind) and request.round in rounds
            return action(reply) if hit else reply

        return faulty

    return wrap


def kill(_):
    raise Killed


def with_first_tensor(change, kind=Update):
    def action(data):
        reply = decode(data, kind)
        name = next(iter(reply.tensors))
        return encode(reply.model_copy(update={"tensors": reply.tensors | {name: change(reply.tensors[name])}}))

    return action


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


@pytest.mark.parametrize(("network", "configuration"), [("cr-swin2-vt", "3d_fullres"), ("nnunet", "2d")])
def test_one_site_equals_plain_training(network, configuration, make_trainer, stock_dataset, tiny, tmp_path):
    base = {key: value for key, value in tiny.items() if network != "nnunet" or key != "cr_swin2_vt"}
    base |= {"batch_size": 2}
    settings = federation_settings(network, None, configuration, federation={"strategy": "fedavg"}, settings=base)
    plain = make_trainer(name=settings.trainer, configuration=configuration, base=base)
    plain.run_training()
    plans = read_json(tmp_path / "preprocessed" / "Dataset007_Phantoms" / "nnUNetPlans.json")
    raw = f"{stock_dataset['nnUNet_raw']}/Dataset007_Phantoms"
    site = Site(SiteSpec(name="only", data=raw, work=tmp_path / "site", device="cpu"))
    settings = settings.model_copy(update={"plans": plans})
    outcome = federate(settings, EmbeddedTransport({"only": site.answer}), tmp_path / "server")
    assert [record.sites["only"].steps for record in outcome.rounds] == [2, 2]
    assert_equal(Model(outcome.model).weights(0), plain.network.state_dict())
    unique = sum(weight.nbytes for weight in plain.network.parameters())
    assert unique < outcome.rounds[0].sites["only"].bytes_up < 1.1 * unique + 50_000


@pytest.mark.parametrize(
    "federation",
    [{"strategy": "rl-fedavg"}, {"strategy": "fedadam", "sample": 2}, {"strategy": "fedbn"}],
    ids=lambda federation: federation["strategy"],
)
def test_a_resumed_run_equals_an_unbroken_one(hospitals, federation):
    unbroken, broken = hospitals.other("unbroken"), hospitals.other("broken")
    expected = unbroken.run(rounds=5, **federation)
    with pytest.raises(Killed):  # after a site has trained and saved its state
        broken.run(fault({"south", "single"}, kill, rounds=[4]), rounds=5, **federation)
    log = broken.server / "rounds.jsonl"
    last = log.read_text().splitlines()[-1]
    with log.open("a") as file:  # as if killed between a line and its checkpoint, and again within a line
        file.write(last.replace('"round":3', '"round":4') + "\n" + last[:50])
    resumed = broken.run(rounds=5, **federation)
    assert_equal(broken.state().weights, unbroken.state().weights)
    assert broken.state().policy == unbroken.state().policy
    for ours, theirs in zip(resumed.rounds, expected.rounds, strict=True):
        assert [(s.action, s.dice, s.reward) for s in ours.sites.values()] == [
            (s.action, s.dice, s.reward) for s in theirs.sites.values()
        ]
    trained = [sum(site.steps > 0 for site in record.sites.values()) for record in resumed.rounds]
    assert trained == [federation.get("sample", 3)] * 5


@pytest.mark.parametrize(
    ("action", "named"),
    [
        (lambda _: encode(Failure(reason="it is down")), "it is down"),
        (with_first_tensor(lambda tensor: tensor * torch.nan), "is not finite"),
        (with_first_tensor(lambda tensor: tensor.new_zeros(99)), "wrong shape"),
        (lambda reply: reply[:100], "damaged"),
    ],
)
def test_a_faulty_site_is_left_out_of_the_round_and_named(hospitals, action, named):
    updates, weights = [], []
    keep = fault({"north", "single"}, lambda reply: updates.append(decode(reply, Update).tensors) or reply)
    spoil = fault({"south"}, action)
    outcome = hospitals.run(lambda name, site: keep(name, spoil(name, site)), lambda _, s: weights.append(s.weights))
    north, single = updates
    torch.testing.assert_close(weights[0], {name: (3 * north[name] + single[name]) / 4 for name in north})
    first, second = (record.sites["south"] for record in outcome.rounds)
    assert named in first.failure and first.steps == 0 and first.dice is None
    assert second.failure is None and second.steps > 0
    assert any("south" in note and named in note for note in outcome.notes) and named in outcome.report.read_text()


def test_a_site_that_hangs_is_interrupted():
    transport = EmbeddedTransport({"slow": lambda _: time.sleep(600)})
    ((site, answer),) = transport.exchange(["slow"], lambda _: b"", 0.05)
    assert site == "slow" and "did not answer" in answer.reason


def test_a_bad_validation_gradient_does_not_reach_the_agent(hospitals):
    spoil = with_first_tensor(lambda tensor: tensor * torch.nan, Score)
    outcome = hospitals.run(fault({"south"}, spoil, messages.Evaluate, [2]), strategy="rl-fedavg")
    south = outcome.rounds[1].sites["south"]
    assert "validation failed" in south.failure and south.steps > 0
    assert all(math.isfinite(site.reward) for site in outcome.rounds[1].sites.values())


def test_below_the_quorum_the_last_good_round_stays(hospitals):
    kept = {}
    down = fault({"south", "single"}, lambda _: encode(Failure(reason="it is down")), rounds=[2])
    with pytest.raises(QuorumLost, match=r"(?s)1 of 3 sites.*south: it is down.*single"):
        hospitals.run(down, observe=lambda _, state: kept.update(state.weights))
    assert_equal(hospitals.state().weights, kept)
    assert len(list(read_rounds(hospitals.server / "rounds.jsonl"))) == 1 and not (hospitals.server / "model").exists()
    assert len(hospitals.run().rounds) == 2


def test_folds_and_a_site_with_one_case(hospitals):
    outcome = hospitals.run(strategy="rl-fedavg", folds=["0", "3", "all"], rounds=1)
    validated = [[name for name, site in record.sites.items() if site.loss is not None] for record in outcome.rounds]
    assert validated == [["north", "south"], ["north"], []]
    assert all(site.steps for record in outcome.rounds for site in record.sites.values())
    assert [member.cases for member in hospitals.state(0).members.values()] == [3, 1, 1]
    assert {site.action for site in outcome.rounds[2].sites.values()} == {(1, 1, 1)}
    assert any("No site validates fold all" in note for note in outcome.notes)
    assert Model(outcome.model).folds == ["0", "3"]


def test_a_replay_repeats_a_run(hospitals):
    first, second = hospitals.other("first"), hospitals.other("second")
    first.run(strategy="random")
    schedule = federation_settings("dense-unet", replay=first.server).schedule
    second.run(strategy="replay", schedule=schedule)
    assert len({action for actions in schedule for action in actions.values()}) == 6
    assert_equal(second.state().weights, first.state().weights)


def test_only_limits_may_change_and_a_model_is_not_replaced(hospitals):
    checkpoint = hospitals.run(rounds=1).model / "fold_0" / "checkpoint_final.pth"
    written = checkpoint.stat().st_mtime_ns
    hospitals.run(rounds=1)
    assert checkpoint.stat().st_mtime_ns == written
    with pytest.raises(CrswinError, match="strategy is fednova, not fedavg"):
        hospitals.run(strategy="fednova")
    assert len(hospitals.run(rounds=2).rounds) == 2
    shutil.rmtree(hospitals.server / "checkpoints")
    with pytest.raises(CrswinError, match="would replace the model"):
        hospitals.run()


def test_no_case_or_path_leaves_a_site(hospitals):
    hospitals.run(rounds=1)
    next((hospitals.folder / "south").glob("nnunet/nnUNet_preprocessed/*/*/Synthetic_010.pkl")).unlink()
    outcome = hospitals.run(rounds=2)
    assert "site.log" in outcome.rounds[1].sites["south"].failure
    assert "Synthetic_010" in (hospitals.folder / "south" / "site.log").read_text()
    for file in (path for path in hospitals.server.rglob("*") if path.is_file()):
        assert b"Synthetic" not in file.read_bytes() and str(hospitals.folder).encode() not in file.read_bytes()
    audit = [json.loads(line) for line in (hospitals.folder / "north" / "audit.jsonl").read_text().splitlines()]
    assert [entry["kind"] for entry in audit] == ["Summary", "Ready", "Update", "Score", "Update", "Score"]
    assert sum(entry["bytes"] for entry in audit[2:]) == sum(r.sites["north"].bytes_up for r in outcome.rounds)


def test_a_site_refuses_what_it_has_not_allowed(hospitals):
    seen = []
    hospitals.run(lambda _, answer: lambda data: seen.append(data) or answer(data), rounds=1)
    request = decode(seen[6], Train)
    site = hospitals.site("north", limits=Limits(learning_rate=(0.5, 2)))
    plans = json.loads(json.dumps(request.task.plans))
    plans["configurations"]["2d"]["architecture"]["network_class_name"] = "some_package.Network"
    for change, named in [
        ({"learning_rate": 3}, "learning rate"),
        ({"batch_size": 9}, "batch of 9"),
        ({"steps": 1000}, "1000 steps"),
        ({"task": request.task.model_copy(update={"plans": plans})}, "allow-list"),
        ({"tensors": {}}, "other names"),
    ]:
        assert named in decode(site.answer(encode(request.model_copy(update=change))), Failure).reason
    assert decode(site.answer(encode(request)), Update).steps == request.steps


def test_contributions_add_up_to_the_fall_in_validation_loss(hospitals):
    """With one site that validates and steps so small that the loss is nearly linear."""
    small = {"dense_unet": {"optimizer": {"learning_rate": 1e-4}}}
    before, after = hospitals.run(strategy="rl-fedavg", folds=["3"], settings=small).rounds
    total = sum(site.contribution for site in after.sites.values())
    assert total == pytest.approx(before.loss - after.loss, rel=0.05)
