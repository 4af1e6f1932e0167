import pytest
import torch
from typer.testing import CliRunner

from crswin_nnunet.cli.app import app
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.embedded import EmbeddedTransport
from crswin_nnunet.federated.flare.kits import require_flare
from crswin_nnunet.federated.flare.namespace import loopback_only
from crswin_nnunet.federated.guards import protected
from crswin_nnunet.federated.loop import QuorumLost, federate
from crswin_nnunet.federated.messages import Failure, Update, decode, encode
from crswin_nnunet.federated.privacy.encryption import write_key
from crswin_nnunet.federated.privacy.settings import SitePolicy
from crswin_nnunet.federated.records import read_rounds
from crswin_nnunet.federated.site import Site, SiteSpec
from crswin_nnunet.workflows.federate import Sources, run_federation

DP, SECURE = {"epsilon": 8}, {"secure_aggregation": True}


def weights_of(model):
    return torch.load(model / "fold_0" / "checkpoint_final.pth", weights_only=True)["network_weights"]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    write_key((folder := tmp_path_factory.mktemp("work")) / "key")
    return folder


@pytest.fixture
def run(clinics, work, tmp_path):
    """Runs a federation with new sites, as after a restart. ``meddle`` sees, and may replace, each of their replies."""

    def start(settings, folder="run", meddle=lambda site, reply: reply, sites="ab", **policy):
        def answer(name, data):
            terms = SitePolicy(key=work / "key", **policy)
            site = Site(SiteSpec(name=name, data=data, work=work / name, device="cpu", policy=terms))
            return lambda request: meddle(name, site.answer(request))

        answers = {name: answer(name, clinics[name != "a"]) for name in sites}
        return federate(settings, EmbeddedTransport(answers), tmp_path / folder)

    return start


def is_update(reply):
    return b'"kind": "Update"' in reply


@pytest.mark.parametrize("strategy", ["fedavg", "fednova"])
def test_secure_aggregation_gives_the_plain_model_and_the_server_no_update(run, private_settings, strategy):
    updates = []

    def watch(site, reply):
        updates.extend([decode(reply, Update)] if is_update(reply) else [])
        return reply

    plain = run(private_settings({}, strategy=strategy, rounds=1), "plain")
    secure = run(private_settings(SECURE, strategy=strategy, rounds=1), meddle=watch)
    torch.testing.assert_close(weights_of(secure.model), weights_of(plain.model), rtol=0, atol=1e-5)
    assert [sorted(update.tensors) for update in updates] == [["ciphertext", "lengths"]] * 2
    assert "epsilon is infinite" in secure.report.read_text()


def test_a_drop_out_is_left_out_of_the_sum_unless_the_rest_are_too_few(run, private_settings):
    def drop(site, reply):
        return encode(Failure(reason="it is gone")) if site == "c" and is_update(reply) else reply

    settings = private_settings(SECURE, strategy="fedavg", rounds=1)
    [record] = run(settings, meddle=drop, sites="abc").rounds
    assert [site.steps > 0 for site in record.sites.values()] == [True, True, False]
    with pytest.raises(QuorumLost, match="at least 3 are needed"):
        run(settings, "strict", meddle=drop, sites="abc", min_sites=3)


def killed_at(number):
    """Ends the server as that update arrives."""
    left = iter(range(number - 1, -1, -1))

    def meddle(site, reply):
        if is_update(reply) and not next(left):
            raise KeyboardInterrupt
        return reply

    return meddle


def test_killed_rounds_are_paid_for_and_the_run_still_ends_within_its_epsilon(run, private_settings):
    settings = private_settings(DP, rounds=3)
    for number in (1, 6):  # in the first round, and in the last
        with pytest.raises(KeyboardInterrupt):
            run(settings, meddle=killed_at(number))
    outcome = run(settings)
    assert len(outcome.rounds) == 2
    assert any("privacy budget was spent" in note for note in outcome.notes)
    assert all(tensor.isfinite().all() for tensor in weights_of(outcome.model).values())
    with pytest.raises(QuorumLost, match="own privacy budget does not cover"):
        run(private_settings({"epsilon": 100}), "again")


def test_the_agent_is_rewarded_from_noised_scores_and_changes_the_rate_alone(run, private_settings):
    rounds = run(private_settings({"epsilon": 1e5})).rounds
    assert rounds[-1].sites["a"].reward is not None
    actions = [site.action for record in rounds for site in record.sites.values()]
    assert {(action.batch_size, action.epochs) for action in actions} == {(1, 1)}
    assert len({action.learning_rate for action in actions}) > 1


def test_the_command_prints_epsilon_and_the_report_shows_it(clinics, tmp_path, opacus_epsilon):
    options = "--network nnunet --configuration 2d --rounds 1 --set iterations_per_epoch=2 --set batch_size=2"
    options += " --dp updates --noise 4 --public-shape 16 16 16 --secure-aggregation --device cpu"
    command = ["federate", "run", *map(str, clinics), "-o", str(tmp_path / "run"), *options.split()]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, result.exception
    epsilon = opacus_epsilon([(2, 1, 1), (2 * 19**0.5, 1, 1)])  # the update, and the count
    for text in (result.output, (tmp_path / "run" / "report.html").read_text()):
        assert f"epsilon {epsilon:.3g} a patient" in text
    [record] = read_rounds(tmp_path / "run" / "rounds.jsonl")
    assert [site.epsilon for site in record.sites.values()] == pytest.approx([epsilon] * 2)
    other_rounds = CliRunner().invoke(app, [*command, "--rounds", "2"])
    assert "which --noise has fixed" in str(other_rounds.exception)


def test_flare_carries_dp_sgd_and_secure_aggregation_with_the_keys_of_its_kits(clinics, private_settings, tmp_path):
    try:
        require_flare()
        with loopback_only():
            pass
    except CrswinError as error:
        pytest.skip(str(error))
    policy = SitePolicy(budget=8, min_sites=2, ledger=tmp_path / "ledger")
    settings, output = private_settings(DP | SECURE, rounds=1), tmp_path / "run"
    outcome = run_federation(Sources(clinics), output, settings, engine="flare", device="cpu", policy=policy)
    assert [site.epsilon for site in outcome.rounds[-1].sites.values()] == pytest.approx([8, 8], abs=0.05)
    assert all(tensor.isfinite().all() for tensor in weights_of(outcome.model).values())
    assert '"kind": "Opened"' in "".join(audit.read_text() for audit in output.glob("sites/*/audit.jsonl"))
    [secret] = {key.read_bytes() for key in output.glob("kits/*/startup/client_context.tenseal")}
    server_files = (file for part in ("server", "kits/server", "kits/admin") for file in (output / part).rglob("*"))
    assert not any(secret in file.read_bytes() for file in server_files if file.is_file())


@pytest.mark.parametrize(
    ("privacy", "choices", "reason"),
    [
        (DP, {"minutes": 5}, "--rounds alone"),
        (DP, {"patches": 500}, "--rounds alone"),
        (DP, {"folds": ["0", "1"]}, "Train one fold"),
        (DP, {"agent": {"reward": "contribution"}}, "not noised"),
        (DP, {"agent": {"reward": "own"}}, "not noised"),
        (DP, {"agent": {"tunes": ["epochs"]}}, "learning rate alone"),
        (DP | {"dp": "updates"}, {"strategy": "fedbn"}, "FedBN"),
        (SECURE, {"agent": {"reward": "contribution"}}, "judges each site's update"),
        (SECURE, {"agent": {"reward": "own"}}, "judges each site's update"),
        (SECURE, {"quorum": 1}, "A sum of one site"),
        (SECURE, {"sample": 2}, "Leave out --sample"),
    ],
)
def test_combinations_that_would_break_a_guarantee_are_refused(private_settings, privacy, choices, reason):
    with pytest.raises(CrswinError, match=reason):
        protected(private_settings(privacy, **choices), sites=3)


def test_secure_aggregation_of_one_site_is_refused(private_settings):
    with pytest.raises(CrswinError, match="A sum of one site"):
        protected(private_settings(SECURE), sites=1)


def test_defaults_give_way_and_survive_the_trip_to_a_server(private_settings):
    settings = private_settings(DP, "dense-unet")
    assert (settings.reward, settings.agent.tunes) == ("shared", ("learning_rate",))
    assert settings.overrides["dense_unet"]["architecture"]["norm"] == "instance"
    assert protected(type(settings).model_validate_json(settings.model_dump_json()), sites=2) == settings


def test_a_plain_run_may_not_void_an_epsilon(run, private_settings, tmp_path):
    run(private_settings(DP, rounds=1), "private")
    plain = private_settings({}, rounds=1)
    with pytest.raises(QuorumLost, match="only with differential privacy"):
        run(plain, "plain")
    assert run(plain, "plain", ledger=tmp_path / "another").model


def test_a_site_that_sends_no_gradients_says_so(run, private_settings):
    (record,) = run(private_settings({}, rounds=1), send_gradients=False).rounds
    assert all("--send-gradients" in site.failure and site.contribution is None for site in record.sites.values())
