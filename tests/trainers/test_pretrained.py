import os

import pytest
import timm
import torch
from safetensors.torch import save_file

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.networks import CRSwin2VT, CRSwin2VTSettings
from crswin_nnunet.trainers.pretrained import load_swin_t


@pytest.fixture(scope="module")
def swin_t():
    torch.manual_seed(0)
    model = timm.create_model("swin_tiny_patch4_window7_224").eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, std=1 if "table" in name else 0.1)
    return model


@pytest.fixture(scope="module")
def weights_file(swin_t, tmp_path_factory):
    file = tmp_path_factory.mktemp("swin") / "swin.safetensors"
    save_file(swin_t.state_dict(), file)
    return str(file)


@torch.no_grad()
def test_at_width_96_one_grey_slice_passes_two_stages_as_in_timm(swin_t, weights_file):
    network = CRSwin2VT(2, 3, CRSwin2VTSettings(width=96)).eval()
    load_swin_t(network, weights_file)
    picture = torch.randn(1, 1, 224, 224)
    theirs = swin_t.layers[:2](swin_t.patch_embed(picture.expand(1, 3, 224, 224)))
    ours = network.embedding(picture[:, :, None].expand(1, 2, 4, 224, 224))
    for stage in network.encoder[:2]:
        ours = stage.swin(stage.merging(ours))
    torch.testing.assert_close(ours[:, 0], theirs, rtol=1e-3, atol=1e-3)


def test_at_width_48_stages_1_to_3_fill_stages_2_to_4_and_the_report_says_so(swin_t, weights_file):
    network = CRSwin2VT(4, 3, CRSwin2VTSettings(window=(4, 4, 4)))
    report = load_swin_t(network, weights_file)
    for stage in range(3):
        assert torch.equal(
            network.encoder[stage + 1].swin[0].mlp.fc2.weight, swin_t.layers[stage].blocks[0].mlp.fc2.weight
        )
        assert f"encoder.{stage + 1}.swin" in report
    assert "encoder.0" not in report
    assert "embedding" not in report
    centres = swin_t.layers[0].blocks[0].attn.relative_position_bias_table[13 * 6 + 6]
    torch.testing.assert_close(
        network.encoder[1].swin[0].attention.bias_table[:, 0, 3, 3], centres.repeat_interleave(2)
    )


def test_microsofts_layout_loads_the_same(swin_t, weights_file, tmp_path):
    weights = {}
    for name, weight in swin_t.state_dict().items():
        parts = name.split(".")
        if "downsample" in parts:  # at the end of the stage before
            parts[1] = str(int(parts[1]) - 1)
        weights[".".join(parts)] = weight
    torch.save({"model": weights}, tmp_path / "swin.pth")
    states = []
    for source in (weights_file, str(tmp_path / "swin.pth")):
        torch.manual_seed(0)
        network = CRSwin2VT(4, 3, CRSwin2VTSettings())
        load_swin_t(network, source)
        states.append(network.state_dict())
    torch.testing.assert_close(*states)


def test_loading_nothing_is_an_error(weights_file, tmp_path):
    network = CRSwin2VT(
        1, 2, CRSwin2VTSettings(width=10, depths=(1,), swin_heads=(2,), cswin_heads=(2,), stripe_widths=(0,))
    )
    with pytest.raises(CrswinError, match=r"No weight in .* fits"):
        load_swin_t(network, weights_file)
    with pytest.raises(CrswinError, match=r"absent\.pth cannot be read"):
        load_swin_t(network, str(tmp_path / "absent.pth"))


@pytest.mark.skipif(not os.environ.get("CRSWIN_TEST_DOWNLOADS"), reason="CRSWIN_TEST_DOWNLOADS is not set")
def test_published_weights_download_and_load():
    name = "swin_tiny_patch4_window7_224.ms_in1k"
    network = CRSwin2VT(4, 3, CRSwin2VTSettings())
    load_swin_t(network, f"timm/{name}")
    published = timm.create_model(name, pretrained=True).layers[0].blocks[1].attn.qkv.weight
    assert torch.equal(network.encoder[1].swin[1].attention.qkv.weight, published)
