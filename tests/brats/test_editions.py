import numpy as np
import pytest

from crswin_nnunet.brats.editions import (
    CONVENTIONS,
    EDITIONS,
    conventions_for_name,
    convert_labels,
    get_convention,
    patient_of,
    settle_convention,
)
from crswin_nnunet.errors import CrswinError


@pytest.mark.parametrize(
    ("edition", "regions"),
    [
        ("2018", {"WT": (1, 2, 4), "TC": (1, 4), "ET": (4,)}),
        ("FETS", {"WT": (1, 2, 4), "TC": (1, 4), "ET": (4,)}),
        ("decathlon", {"WT": (1, 2, 3), "TC": (2, 3), "ET": (3,)}),
        ("2023-ped", {"WT": (1, 2, 3), "TC": (1, 3), "ET": (3,)}),
        ("2025-MET", {"WT": (1, 2, 3), "TC": (1, 3), "ET": (3,), "RC": (4,)}),
        ("2025-PED", {"WT": (1, 2, 3, 4), "TC": (1, 2, 3), "CC": (3,), "ET": (1,)}),
        ("men-rt", {"GTV": (1,)}),
    ],
)
def test_regions_are_the_official_ones(edition, regions):
    assert get_convention(edition).regions == regions


@pytest.mark.parametrize("edition", EDITIONS, ids=lambda edition: edition.names[0])
def test_painting_the_regions_restores_the_labels(edition):
    convention = edition.convention
    labels = np.array([0, *convention.values])
    painted = np.zeros_like(labels)
    for values, paint in zip(convention.regions.values(), convention.painted_values, strict=True):
        painted[np.isin(labels, values)] = paint
    assert painted.tolist() == labels.tolist()


def test_a_year_with_several_conventions_is_refused():
    with pytest.raises(CrswinError, match=r"'2024' names no label convention.*2024-PED"):
        get_convention("2024")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Brats17_2013_2_1", ["2021"]),
        ("BraTS19_TCIA10_628_1", ["2021"]),
        ("BraTS20_Validation_001", ["2021"]),
        ("FeTS2022_01341", ["2021"]),
        ("BRATS_001", ["nnunet"]),
        ("BraTS-GLI-00000-001", ["2023"]),
        ("BraTS-GLI-00000-100", ["2024-GLI"]),
        ("BraTS-MET-00002-000", ["2023", "2024-GLI"]),
        ("BraTS-PED-00002-000", ["2023", "2024-PED"]),
        ("BraTS-MEN-00004-000", ["2023"]),
        ("BraTS-MEN-RT-0004-1", ["MEN-RT"]),
        ("BraTS-GoAT-00000", ["2023"]),
        ("patient 7", []),
    ],
)
def test_conventions_for_name(name, expected):
    assert [convention.name for convention in conventions_for_name(name)] == expected


def test_patients():
    people = [
        ["BraTS2021_00000", "FeTS2022_00000", "BraTS-GLI-00000-000", "BraTS-GLI-00000-001"],
        ["Brats17_TCIA_201_1", "Brats18_TCIA01_201_1", "BraTS19_TCIA01_201_1"],
        ["Brats18_CBICA_ABM_1"],
        ["BraTS-MET-00000-000"],
        ["BraTS20_Training_001"],
        ["BraTS20_Validation_001"],
        ["BraTS-MEN-RT-0001-1", "BraTS-MEN-RT-0001-2"],
        ["someone"],
    ]
    ids = [set(map(patient_of, names)) for names in people]
    assert all(len(one) == 1 for one in ids)
    assert len(set.union(*ids)) == len(people)


def test_a_convention_is_settled_only_where_all_readings_agree():
    metastasis, child = conventions_for_name("BraTS-MET-00002-000"), conventions_for_name("BraTS-PED-00002-000")
    assert settle_convention([0, 1, 2, 3], metastasis, "x").name == "2023"
    assert settle_convention([3, 4], metastasis, "x").name == "2024-GLI"
    assert settle_convention([1, 4], child, "x").name == "2024-PED"
    for candidates in (child, ()):
        with pytest.raises(CrswinError, match=r"mean different things.*--labels"):
            settle_convention([1, 2, 3], candidates, "x")
    with pytest.raises(CrswinError, match="unknown label among its values 1, 5"):
        settle_convention([1, 5], (), "x")


@pytest.mark.parametrize(
    ("source", "target", "before", "after"),
    [
        ("2021", "2023", [0, 1, 2, 4], [0, 1, 2, 3]),
        ("nnunet", "2021", [0, 1, 2, 3], [0, 2, 1, 4]),
        ("2024-GLI", "2021", [0, 1, 2, 3], [0, 1, 2, 4]),
        ("2024-PED", "2023", [0, 1, 2, 3, 4], [0, 3, 1, 1, 2]),
    ],
)
def test_convert_labels(source, target, before, after):
    assert convert_labels(np.array(before), CONVENTIONS[source], CONVENTIONS[target]).tolist() == after


@pytest.mark.parametrize(("source", "value", "cause"), [("2024-GLI", 4, "holds RC"), ("2021", 3, "unknown label")])
def test_conversion_never_drops_a_label(source, value, cause):
    with pytest.raises(CrswinError, match=cause):
        convert_labels(np.array([0, value]), CONVENTIONS[source], CONVENTIONS["2023"])
