import pytest


@pytest.fixture(scope="session")
def opacus_epsilon():
    """Epsilon at a delta of 1e-5, from Opacus's accountant as its own optimiser drives it."""

    def epsilon(charges):
        from opacus.accountants import RDPAccountant

        accountant = RDPAccountant()
        for noise, rate, times in charges:
            for _ in range(times):
                accountant.step(noise_multiplier=noise, sample_rate=rate)
        return accountant.get_epsilon(1e-5)

    return epsilon


@pytest.fixture(scope="session")
def clinics(tmp_path_factory):
    """Two folders of phantoms, which differ in number and size."""
    from crswin_nnunet.preprocessing.phantoms import write_phantoms

    root = tmp_path_factory.mktemp("clinics")
    write_phantoms(root / "east", 6, shape=(20, 24, 20))
    write_phantoms(root / "west", 3, shape=(20, 20, 24), first=6)
    return root / "east", root / "west"


@pytest.fixture(scope="session")
def private_settings(tiny):
    """Two rounds of a tiny network."""
    from crswin_nnunet.workflows.federate_settings import federation_settings

    small = {"stem_width": 4, "growth": 4, "dense_layers": [1], "transition_widths": [8], "decoder_widths": [4, 4]}

    def make(privacy, network="cr-swin2-vt", architecture=None, **federation):
        settings = {name: value for name, value in tiny.items() if name != "cr_swin2_vt" or network == "cr-swin2-vt"}
        if network == "dense-unet":
            settings["dense_unet"] = {"architecture": small | {"strides": [[2, 2]] * 3} | (architecture or {})}
        public = {"public_shape": (16, 16, 16)} if {"dp", "epsilon"} & privacy.keys() else {}
        return federation_settings(
            network,
            configuration="3d_fullres" if network == "cr-swin2-vt" else "2d",
            settings=settings | {"batch_size": 2},
            federation={"privacy": privacy | public} | federation,
        )

    return make
