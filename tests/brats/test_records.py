import pytest

from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.brats.records import RECORD_NAME, read_label_record, write_label_record
from crswin_nnunet.errors import CrswinError


def test_round_trip(tmp_path):
    assert read_label_record(tmp_path) == {}
    conventions = {"BraTS2021_00000": CONVENTIONS["2021"], "é": CONVENTIONS["2023"]}
    write_label_record(tmp_path, conventions)
    assert read_label_record(tmp_path) == conventions


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 2}', "Upgrade"), ('{"version": 1, "labels": {"a": "1999"}}', "damaged")]
)
def test_a_record_that_is_not_understood_is_refused(tmp_path, text, cause):
    (tmp_path / RECORD_NAME).write_text(text)
    with pytest.raises(CrswinError, match=cause):
        read_label_record(tmp_path)
