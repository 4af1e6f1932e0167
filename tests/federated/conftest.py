import shutil

import pytest

from crswin_nnunet.federated.embedded import EmbeddedTransport
from crswin_nnunet.federated.loop import federate
from crswin_nnunet.federated.site import Site, SiteSpec
from crswin_nnunet.federated.state import Checkpoint
from crswin_nnunet.plans.settings import merged
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.workflows.federate_settings import federation_settings

CASES = {"north": 4, "south": 2, "single": 1}
SMALL = {
    "patch_size": [16, 16],
    "batch_size": 4,
    "iterations_per_epoch": 5,
    "validation_iterations": 1,
    "dense_unet": {
        "precision": "float32",
        "architecture": {
            "strides": [[2, 2]] * 3,
            "stem_width": 4,
            "dense_layers": [1],
            "growth": 4,
            "transition_widths": [8],
            "decoder_widths": [4, 8],
            "head_width": 4,
            "full_resolution_width": 4,
            "attention": [],
        },
    },
}


class Hospitals:
    """Three sites of phantoms, and a federation of a very small 2D Dense-U-Net, which has BatchNorm."""

    def __init__(self, data, folder):
        self.data, self.folder, self.server = data, folder, folder / "server"

    def settings(self, **federation):
        settings = merged(SMALL, federation.pop("settings", {}))
        federation = {"rounds": 2, "seed": 1, "strategy": "fedavg"} | federation
        return federation_settings("dense-unet", configuration="2d", federation=federation, settings=settings)

    def site(self, name, **terms):
        work, prepared = self.folder / name, self.data / "prepared" / name / "nnunet"
        if prepared.exists() and not work.exists():
            shutil.copytree(prepared, work / "nnunet", symlinks=True)
        return Site(SiteSpec(name=name, data=self.data / name, work=work, device="cpu", **terms))

    def run(self, wrap=lambda name, answer: answer, observe=lambda *_: None, **federation):
        """With new site objects, as after a restart. ``wrap`` may stand between a site and the transport."""
        transport = EmbeddedTransport({name: wrap(name, self.site(name).answer) for name in CASES})
        return federate(self.settings(**federation), transport, self.server, observe=observe)

    def state(self, fold=0):
        return Checkpoint.load(self.server / "checkpoints" / f"fold_{fold}.safetensors")

    def other(self, name):
        return Hospitals(self.data, self.folder / name)


@pytest.fixture(scope="session")
def hospital_data(tmp_path_factory):
    data = tmp_path_factory.mktemp("hospitals")
    for index, (name, count) in enumerate(CASES.items()):
        write_phantoms(data / name, count, shape=(20, 24, 28), first=10 * index)
    Hospitals(data, data / "prepared").run(rounds=1)
    return data


@pytest.fixture
def hospitals(hospital_data, tmp_path):
    return Hospitals(hospital_data, tmp_path)
