"""A site under privacy, asked as a server would ask it, and as a server should not."""

import secrets
import shutil
import sqlite3
from contextlib import closing

import pytest
import torch

from crswin_nnunet.federated import site as site_module
from crswin_nnunet.federated.agreement import agree
from crswin_nnunet.federated.embedded import EmbeddedTransport
from crswin_nnunet.federated.local_data import LocalData
from crswin_nnunet.federated.messages import (
    Deliver,
    Describe,
    Evaluate,
    Failure,
    Prepare,
    Ready,
    Score,
    Summary,
    Train,
    Update,
    decode,
    encode,
)
from crswin_nnunet.federated.planning import server_trainer
from crswin_nnunet.federated.privacy import cohort, learners
from crswin_nnunet.federated.privacy.encryption import write_key
from crswin_nnunet.federated.privacy.settings import PrivacySettings, SitePolicy
from crswin_nnunet.federated.privacy.vectors import as_vector
from crswin_nnunet.federated.site import Site, SiteSpec
from crswin_nnunet.federated.tensors import CPU, NetworkTensors, copied
from crswin_nnunet.federated.transport import Channel


class Server:
    """Sends one site the requests of a federation, with any field changed."""

    def __init__(self, site, settings, folder):
        self.site = site
        channel = Channel(EmbeddedTransport({"a": site.answer}), 600)
        self.task = agree(settings, channel, folder, lambda _: None).tasks(settings.folds[0])["a"]
        self.weights = copied(NetworkTensors(server_trainer(self.task, True).network, False).shared, CPU)

    def ask(self, request):
        return decode(self.site.answer(encode(request)), Summary, Ready, Update, Score, Failure)

    def prepare(self):
        return self.ask(Prepare(task=self.task))

    def train(self, **changes):
        fields = {"round": 1, "step": 0, "steps": 2, "batch_size": 2, "learning_rate": 1, "progress": (0.1, 0.5)}
        return self.ask(Train(**{"tensors": self.weights, "task": self.task} | fields | changes))

    def evaluate(self, **changes):
        return self.ask(Evaluate(tensors=self.weights, task=self.task, round=1, step=0, **changes))

    def with_privacy(self, **privacy):
        return self.task.model_copy(update={"privacy": PrivacySettings(**privacy)})

    @property
    def learner(self):
        return self.site._state.learner


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """One for all tests, so that the cases are preprocessed once."""
    return tmp_path_factory.mktemp("work")


@pytest.fixture
def make_site(clinics, work, tmp_path):
    def make(name="a", data=clinics[0], work=work, **policy):
        policy = SitePolicy(ledger=tmp_path / "ledger", **policy)
        return Site(SiteSpec(name=name, data=data, work=work, device="cpu", policy=policy))

    return make


@pytest.fixture
def serve(make_site, private_settings, tmp_path):
    def make(privacy, site=None, **choices):
        folder = tmp_path / secrets.token_hex(4)
        return Server(site or make_site(), private_settings(privacy, **choices), folder)

    return make


@pytest.fixture
def deviations(monkeypatch):
    """Of each noise that a learner adds."""
    seen, noised = [], learners.noised
    monkeypatch.setattr(
        learners, "noised", lambda vector, deviation: seen.append(deviation) or noised(vector, deviation)
    )
    return seen


def charges(server, account="a/training"):
    with closing(sqlite3.connect(server.site.spec.policy.ledger)) as ledger:
        return ledger.execute("SELECT noise, rate, times FROM releases WHERE account = ?", (account,)).fetchall()


@pytest.mark.parametrize("network", ["cr-swin2-vt", "dense-unet", "nnunet"])
def test_one_patient_moves_the_clipped_sum_by_at_most_the_clip_norm(serve, network, monkeypatch):
    server = serve({"epsilon": 8, "clip": 0.01}, network=network)
    assert isinstance(server.prepare(), Ready)
    learner, draw = server.learner, server.learner.training.get_batch
    first, second, extra = cases = learner.split.training[:3]

    def draw_outlier(number, case_names):
        batch = draw(number, case_names=case_names)
        return batch | {"data": batch["data"] * factor} if case_names == [extra] else batch

    def clipped_sum(names):
        """Each patient has random numbers of their own, which are the same in both sums."""
        numbers = iter([cases.index(name) for name in names for _ in ("patch", "network")])
        monkeypatch.setattr(learners.secrets, "randbits", lambda _: next(numbers))
        return learner.clipped_sum(names).double()

    monkeypatch.setattr(learner.training, "get_batch", draw_outlier)
    with server.site._state.restored(Evaluate(tensors=server.weights, task=server.task, round=0, step=0)):
        learner.trainer.network.train()
        without = clipped_sum([first, second])
        for factor, least in ((1, 0.0099), (1e4, 0), (torch.nan, 0)):  # noqa: B007
            assert least <= (clipped_sum([first, extra, second]) - without).norm() <= 0.01
    assert without.norm() > 0.001


def test_a_step_adds_the_noise_that_is_charged_and_epsilon_is_opacuss(serve, deviations, opacus_epsilon, monkeypatch):
    server = serve({"epsilon": 3, "clip": 0.5, "patients_per_step": 1})
    size, rates, gradients = server.prepare().training_cases, [], []
    monkeypatch.setattr(learners, "poisson_sample", lambda patients, rate: rates.append(rate) or [])
    weights = list(server.learner.trainer.network.parameters())
    server.learner.trainer.optimizer.register_step_pre_hook(
        lambda *_: gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))
    )
    first, last = server.train(), server.train(round=2, step=2)
    [(noise, rate, times)], [count] = charges(server), charges(server, "a/count")
    assert (deviations, rates, times) == ([noise * 0.5] * 4, [rate] * 4, 4)
    assert rate == 1 / size
    assert gradients[0].std() == pytest.approx(noise * 0.5, rel=0.1)  # an empty batch is a step of noise alone
    assert first.epsilon == pytest.approx(opacus_epsilon([count, (noise, rate, 2)]))
    assert last.epsilon == pytest.approx(opacus_epsilon([count, (noise, rate, 4)]))
    assert 2.98 < last.epsilon <= 3
    assert server.train(round=2, step=2).spent


def test_a_noised_update_is_clipped_and_noised_as_charged(serve, deviations):
    server = serve({"dp": "updates", "noise": 1e-5, "clip": 0.01})
    server.prepare()
    change = as_vector(server.train().tensors) - as_vector(server.weights)
    assert change.norm() == pytest.approx(0.01, rel=0.01)
    assert deviations == [pytest.approx(1e-5 * 0.01)]
    assert charges(server) == [(pytest.approx(1e-5 / 2), 1, 1)]


@pytest.mark.parametrize("dp", ["patients", "updates"])
def test_nothing_but_the_noised_weights_tells_two_data_sets_apart(serve, dp, monkeypatch):
    server = serve({"dp": dp, "epsilon": 8}, network="nnunet")
    server.prepare()
    ordinary = server.train()
    server.learner.trainer.loss.register_forward_hook(lambda _module, _inputs, loss: loss * torch.nan)
    diverged = server.train(round=2, step=2)
    assert (ordinary.loss, ordinary.seconds) == (None, 0)
    assert diverged.model_dump(exclude={"epsilon"}) == ordinary.model_dump(exclude={"epsilon"})
    assert as_vector(diverged.tensors).isfinite().all()


def test_a_summary_is_the_same_for_any_scans(make_site, clinics, tmp_path):
    request = encode(Describe(run="0" * 16, fingerprint=True, privacy=PrivacySettings(epsilon=1)))
    answers = {make_site(data=data, work=tmp_path / data.name).answer(request) for data in clinics}
    assert [decode(answer, Summary).fingerprint.shape for answer in answers] == [(140, 170, 136)]


def test_the_count_is_noised_and_paid_for_once(serve, make_site, monkeypatch):
    monkeypatch.setattr(cohort, "noised", lambda count, deviation: count + 10 * deviation)
    server = serve({"epsilon": 8}, folds=["all"])
    size = server.prepare().training_cases
    monkeypatch.undo()
    server.site = make_site()
    assert server.prepare().training_cases == size
    [(noise, rate, times)] = charges(server, "a/count")
    assert (size, rate, times) == (round(6 + 10 * noise), 1, 1)


def test_scores_are_noised_and_charged_to_the_held_out_patients(serve, deviations):
    server = serve({"epsilon": 1e5})
    assert server.prepare() == Ready(training_cases=5, validation_cases=1)
    patients = server.learner.cohort
    assert patients.held_out and not patients.held_out.keys() & patients.training.keys()
    server.learner.trainer.validation_step = lambda batch: {
        name: torch.tensor([count]).numpy() for name, count in (("tp_hard", 4), ("fp_hard", 1), ("fn_hard", 1))
    }
    scores = [server.evaluate() for _ in range(3)]
    assert [score.dice for score in scores] == [pytest.approx(0.8, abs=0.05), pytest.approx(0.8, abs=0.05), None]
    assert scores[0].dice != scores[1].dice
    [(noise, _, times)] = charges(server, "a/scores")
    assert (deviations, times, scores[0].loss) == ([noise * 0.5**0.5] * 2, 2, None)


def test_a_small_site_holds_nobody_out(serve):
    server = serve({"epsilon": 8}, rounds=50)
    assert server.prepare().validation_cases == 0
    assert len(server.learner.split.training) == 6
    assert server.evaluate().reason == "it has no validation cases"


def test_the_charge_is_on_disk_before_the_training_starts(serve):
    server = serve({"epsilon": 8})
    server.prepare()
    server.learner.step = lambda batch: 1 / 0
    assert server.train() == Failure(reason="it met an error, which its own site.log describes")
    assert [times for *_, times in charges(server)] == [2]


def test_a_later_federation_finds_the_patients_under_other_names(serve, make_site, clinics, tmp_path):
    first = serve({"epsilon": 8})
    first.prepare()
    first.train()
    raw = shutil.copytree(LocalData(clinics[0], first.site.spec.work).raw, tmp_path / "renamed")
    for file in raw.rglob("Synthetic_*"):
        file.rename(file.with_name(file.name.replace("Synthetic", "Other")))
    (raw / "splits_final.json").unlink()

    def second(**policy):
        return serve({"epsilon": 8}, make_site("b", raw, tmp_path / "work", **policy)).prepare()

    assert second() == Failure(reason="its own privacy budget does not cover this", spent=True)
    assert isinstance(second(budget=12), Ready)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_no_request_without_privacy_is_answered_once_patients_are_charged(serve, make_site, tmp_path, is_restarted):
    plain = serve({})
    assert isinstance(plain.prepare(), Ready)
    assert isinstance(serve({"epsilon": 8}).prepare(), Ready)  # which charges the count
    if is_restarted:
        plain.site = make_site()
    at_step = {"tensors": plain.weights, "task": plain.task, "round": 1, "step": 0}
    requests = [
        Describe(run=plain.task.run, fingerprint=True),
        Prepare(task=plain.task),
        Train(**at_step, steps=2, batch_size=2, learning_rate=1, progress=(0.1, 0.5)),
        Evaluate(**at_step),
        Deliver(**at_step),
    ]
    assert set(map(type, requests)) == set(site_module._REQUESTS)
    expected = Failure(reason="its patients take part only with differential privacy (--epsilon)")
    assert [plain.ask(request) for request in requests] == [expected] * len(requests)


def test_a_site_insists_on_its_policy(serve, make_site):
    server = serve({"epsilon": 8}, make_site(budget=4))
    assert "budget does not cover" in server.prepare().reason
    assert "only with differential privacy" in server.train(task=server.with_privacy()).reason
    assert "only with differential privacy" in server.ask(Describe(run=server.task.run, fingerprint=True)).reason
    server.site = make_site(min_sites=2)
    assert "only with --secure-aggregation" in server.train().reason
    assert "no key" in server.train(task=server.with_privacy(secure_aggregation=True)).reason


def test_a_site_refuses_what_would_leak_whatever_the_server_has_checked(serve, make_site, tmp_path):
    write_key(tmp_path / "key")
    server = serve({"epsilon": 8}, make_site(key=tmp_path / "key"))
    assert "cannot depend on the clock" in server.train(seconds=5).reason
    fedbn = server.with_privacy(dp="updates", epsilon=8).model_copy(update={"local_norms": True})
    assert "no norms of its own" in server.train(task=fedbn).reason
    for server.task in (server.task, server.with_privacy(secure_aggregation=True)):  # noqa: B020
        for reply in (server.train(score=True), server.evaluate(gradient=True)):
            assert "neither gradients nor scores" in reply.reason


def test_batch_norm_is_refused_by_dp_sgd_and_survives_noised_updates(serve):
    server = serve({"epsilon": 8}, network="dense-unet", architecture={"norm": "batch"})
    assert "BatchNorm" in server.prepare().reason
    update = server.train(task=server.with_privacy(dp="updates", epsilon=8))
    variances = [tensor for name, tensor in update.tensors.items() if name.endswith("running_var")]
    assert variances and all(tensor.min() >= 0 and tensor.std() > 0.1 for tensor in variances)


def test_dp_sgd_never_continues_from_an_optimiser_that_was_not_private(serve):
    server, moments = serve({"epsilon": 8}), []
    assert isinstance(server.train(task=server.with_privacy()), Update)
    server.prepare()
    optimizer = server.learner.trainer.optimizer
    optimizer.register_step_pre_hook(lambda *_: moments.append(len(optimizer.state)))
    server.train(round=2, step=2)
    assert moments[0] == 0 < moments[1]
