import functools
import stat
from types import SimpleNamespace

import pytest
import tenseal
import torch

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.embedded import EmbeddedTransport
from crswin_nnunet.federated.messages import Failure, Refusal, Update, decode, encode
from crswin_nnunet.federated.privacy.aggregation import Open, Sealer, SecureSummation
from crswin_nnunet.federated.privacy.encryption import GRID, EncryptedSum, SiteKey, write_key
from crswin_nnunet.federated.privacy.settings import SitePolicy
from crswin_nnunet.federated.summation import Summation
from crswin_nnunet.federated.transport import Channel

SHAPES = {"b": (70, 100), "a": (3,), "c": ()}  # three full blocks and a short one
SIZE = 7004


def random_tensors(seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return {name: scale * torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


START = random_tensors(0)


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    write_key(path := tmp_path_factory.mktemp("key") / "ckks.key")
    return path


def site(key, number, weight=1.0, scale=1.0, min_sites=None, start=START, round=1):
    sealer = Sealer(str(number), SitePolicy(key=key, min_sites=min_sites))
    change = random_tensors(number, scale)
    plain = Update(tensors={name: start[name] + change[name] for name in start}, steps=1, patches=1)
    request = SimpleNamespace(tensors=start, task=SimpleNamespace(run="r", fold="0"), round=round, weight=weight)
    sealed = decode(encode(sealer.seal(request, plain)), Update)
    return SimpleNamespace(name=str(number), sealer=sealer, plain=plain, sealed=sealed, weight=weight)


def opening(summed, claimed=None):
    total = EncryptedSum(SIZE)
    for each in summed:
        total.add(each.sealed.tensors)
    return Open(tensors=total.ciphertext(), receipts=[each.sealed.receipt for each in claimed or summed])


@pytest.fixture
def secure_sum(tmp_path):
    return functools.partial(_secure_sum, tmp_path / "summed.json")


def _secure_sum(record, sites, silent=(), round=1):
    def answer(each):
        if each in silent:
            return lambda data: encode(Failure(reason="it is gone"))
        return lambda data: encode(each.sealer.open(decode(data, Open)))

    total = SecureSummation(
        START, Channel(EmbeddedTransport({each.name: answer(each) for each in sites}), 60), record, round
    )
    assert [total.add(each.name, each.sealed, each.weight) for each in sites] == [None] * len(sites)
    return total


@pytest.mark.parametrize(
    ("weights", "scale"), [((1, 1), 1e-3), ((23, 11, 8), 1), ((0.02, 0.03), 1e-2), ((511, 382, *[10] * 31), 20)]
)
def test_the_encrypted_average_equals_the_plain_one(key, secure_sum, weights, scale):
    sites = [site(key, number, weight, scale) for number, weight in enumerate(weights, start=1)]
    plain = Summation(START)
    for each in sites:
        plain.add(each.name, each.plain, each.weight)
    torch.testing.assert_close(secure_sum(sites).mean_change(), plain.mean_change(), rtol=0, atol=1e-5)


def test_another_site_decrypts_when_the_first_has_dropped_out(key, secure_sum):
    sites = [site(key, 1), site(key, 2)]
    assert secure_sum(sites, silent=sites[:1]).mean_change().keys() == START.keys()
    with pytest.raises(Refusal, match=r"no site decrypted the sum \(1: it is gone; 2: it is gone"):
        secure_sum(sites, silent=sites).mean_change()


def test_a_repeated_round_is_summed_over_the_same_sites_or_not_at_all(key, secure_sum):
    def sites(*numbers):
        return [site(key, number) for number in numbers]

    with pytest.raises(Refusal, match="no site decrypted"):  # so this one binds nobody
        secure_sum(gone := sites(1, 2), silent=gone).mean_change()
    secure_sum(sites(1, 2, 3)).mean_change()
    with pytest.raises(Refusal, match="summed before with 3"):
        secure_sum(sites(1, 2)).mean_change()
    with pytest.raises(Refusal, match="summed without it before"):
        secure_sum(sites(1, 2, 3, 4))
    assert secure_sum(sites(3, 2, 1)).mean_change()
    assert secure_sum(sites(1, 2), round=2).mean_change()


def test_what_is_decrypted_holds_none_of_the_schemes_error(key):
    sites = [site(key, 1), site(key, 2)]
    steps = sites[0].sealer.open(opening(sites)).tensors["sum"] / GRID
    assert torch.equal(steps, steps.round())


def test_a_site_decrypts_no_single_update_under_any_name(key):
    for summed, claimed, reason in [
        ([0], [0], "a sum of 1 update"),
        ([1], [0, 1], "not the sum of these sites"),
        ([0], [0, 1], "not the sum of these sites"),
        ([0, 0], [0, 0], "a site twice"),
        ([0, 1, 1], [0, 1], "not the sum of these sites"),
        ([1, 2], [1, 2], "its own update"),
    ]:
        sites = [site(key, number) for number in (1, 2, 3)]
        with pytest.raises(Refusal, match=reason):
            sites[0].sealer.open(opening([sites[i] for i in summed], [sites[i] for i in claimed]))


def test_a_site_decrypts_one_sum_a_round(key):
    sites = [site(key, number) for number in (1, 2, 3)]
    sites[0].sealer.open(opening(sites))
    with pytest.raises(Refusal, match="only one sum a round"):
        sites[0].sealer.open(opening(sites[:2]))


@pytest.mark.parametrize(
    ("own", "other", "reason"),
    [
        ({"min_sites": 3}, {}, "at least 3 are needed"),
        ({}, {"weight": 1e-3}, "over 99% of the weight"),
        ({}, {"round": 2}, "not the sum"),
        ({}, {"start": random_tensors(9)}, "not the sum"),
    ],
)
def test_a_sum_that_hides_too_little_is_not_decrypted(key, own, other, reason):
    sites = [site(key, 1, **own), site(key, 2, **other)]
    with pytest.raises(Refusal, match=reason):
        sites[0].sealer.open(opening(sites))


def test_sites_with_different_keys_give_an_error_and_no_model(key, tmp_path):
    write_key(tmp_path / "other.key")
    sites = [site(key, 1), site(tmp_path / "other.key", 2)]
    with pytest.raises(Refusal, match="different keys"):
        sites[0].sealer.open(opening(sites))


def test_an_unusable_update_is_left_out_of_the_sum(key, secure_sum):
    sites = [site(key, 1), site(key, 2)]
    total, good = secure_sum(sites), sites[0].sealed
    expected = secure_sum([site(key, 1), site(key, 2)]).mean_change()
    data, lengths = good.tensors["ciphertext"], good.tensors["lengths"]
    for tensors in (
        {"ciphertext": data[:-9], "lengths": lengths},
        {"ciphertext": torch.zeros_like(data), "lengths": lengths},
        {"ciphertext": data[: lengths[0]], "lengths": lengths[:1]},
        START,
    ):
        with pytest.raises(Refusal, match="ciphertext"):
            total.add("3", good.model_copy(update={"tensors": tensors}), 1)
    with pytest.raises(Refusal, match="not encrypted"):
        total.add("3", sites[0].plain, 1)
    torch.testing.assert_close(total.mean_change(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("scale", [torch.nan, 1e9])
def test_a_site_checks_what_the_server_no_longer_can(key, scale):
    with pytest.raises(Refusal, match="not finite, or too large"):
        site(key, 1, scale=scale)


def test_keys_are_private_and_checked(key, tmp_path):
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    (tmp_path / "public").write_bytes(tenseal.context_from(key.read_bytes()).serialize(save_secret_key=False))
    (tmp_path / "cut").write_bytes(key.read_bytes()[:100])
    for name, message in (("public", "no secret key"), ("cut", "not a CKKS key")):
        with pytest.raises(CrswinError, match=message):
            SiteKey(tmp_path / name)
