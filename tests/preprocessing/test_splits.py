import pytest

from crswin_nnunet.preprocessing.splits import split_by_patient


@pytest.mark.parametrize("patients", [2, 4, 5, 23])
def test_each_case_is_validated_once_and_never_against_its_own_patient(patients):
    number_of = {f"BraTS2021_{number:05d}": number for number in range(patients)}
    number_of |= {f"BraTS-GLI-{number:05d}-001": number for number in range(0, patients, 2)}
    splits = split_by_patient(number_of)
    assert len(splits) == min(5, patients)
    assert sorted(name for split in splits for name in split["val"]) == sorted(number_of)
    for split in splits:
        assert sorted(split["train"] + split["val"]) == sorted(number_of)
        assert not {number_of[name] for name in split["train"]} & {number_of[name] for name in split["val"]}
    sizes = [len(split["val"]) for split in splits]
    assert max(sizes) - min(sizes) <= 1
    assert split_by_patient(reversed(number_of)) == splits


def test_one_patient_has_something_to_train_and_validate_on():
    assert split_by_patient(["a"]) == [{"train": ["a"], "val": ["a"]}]
