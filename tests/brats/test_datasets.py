import json

import pytest

from crswin_nnunet.brats.datasets import (
    convention_of_dataset,
    describe_dataset,
    read_dataset_json,
    sequences_of_dataset,
)
from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.errors import CrswinError


@pytest.mark.parametrize("convention", CONVENTIONS.values(), ids=CONVENTIONS)
def test_our_own_datasets_are_recognised(convention):
    stored = json.loads(json.dumps(describe_dataset(convention, convention.sequences, 5)))
    assert convention_of_dataset(stored) == convention
    assert sequences_of_dataset(stored) == convention.sequences


@pytest.mark.parametrize(
    ("labels", "order", "expected"),
    [
        ({"whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}, [1, 2, 3], "nnunet"),
        ({"whole_tumor": [1, 2, 3], "tumor_core": [1, 3], "enhancing_tumor": 3}, [2, 1, 3], "2023"),
        ({"edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3}, None, "nnunet"),
        ({"necrotic tumor core": 1, "peritumoral edema": 2, "enhancing": 3, "ignore": 4}, None, "2023"),
        ({"NETC": 1, "SNFH": 2, "ET": 3, "RC": 4}, None, "2024-GLI"),
        # Its predictions have 1 and 2 swapped against its references.
        ({"whole tumor": [1, 2, 3], "tumor core": [1, 3], "enhancing tumor": [3]}, [1, 2, 3], None),
        ({"kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}, [1, 3, 2], None),
        ({"a": 1, "b": 2, "c": 3}, None, None),
        ({"tumor": 1}, None, None),
    ],
)
def test_other_datasets(labels, order, expected):
    dataset_json = {"labels": {"background": 0, **labels}, "regions_class_order": order}
    assert convention_of_dataset(dataset_json) == CONVENTIONS.get(expected)


def test_channels_follow_their_numbers_and_stay_distinct():
    assert sequences_of_dataset({"channel_names": {"1": "T1-Gd", "0": "T2F", "2": "CT"}}) == ("flair", "t1ce", "CT")
    assert len(set(sequences_of_dataset({"channel_names": {"0": "zscore", "1": "zscore"}}))) == 2


@pytest.mark.parametrize(
    "content",
    [
        [],
        {"labels": {"background": 0}, "channel_names": {"1": "T1"}},
        {"labels": {"background": 0, "tumour": "one"}, "channel_names": {"0": "T1"}},
    ],
)
def test_a_malformed_file_is_named(tmp_path, content):
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    with pytest.raises(CrswinError, match=r"dataset\.json lacks"):
        read_dataset_json(tmp_path / "dataset.json")
