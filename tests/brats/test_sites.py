import pytest

from crswin_nnunet.brats.sites import read_sites, site_of_cases
from crswin_nnunet.errors import CrswinError


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8"):
        (tmp_path / "sites.csv").write_bytes(text.encode(encoding))
        return read_sites(tmp_path / "sites.csv")

    return from_text


@pytest.mark.parametrize(
    "text",
    [
        "Partition_ID,Subject_ID\n1,a\n2,b\n1,c\n",
        "\ufeffPartition_ID;Subject_ID\r\n1;a\r\n2;b\r\n1;c",
        "PARTITION ID\tsubject-id\r1\ta\r2\tb\r1\tc\r",
        "Sites of our study, 2024\n\nsite,case\n1,a\n\n,\n2,b\n1,c\n,,\n",
        'sep=;\n"Subject_ID";"Age";"Partition_ID"\n"a";"61,5";"1"\n"b";;"2"\n"c";;"1"\n',
        ' , Site , Case \n0, 1 , "a"\n1, 2 , b \n2, 1 ,c\n',
        "site,case\n1,a\n2,b\nsite,case\n1,c\n1,A\n",
        "site,case\n1.0,a\n2.0,b\n1,c\n",
        "site,case\n# first visit\n1,a\n2,b\n1,c\n",
    ],
)
def test_files_are_read_as_people_save_them(read, text):
    assert read(text) == {"1": ["a", "c"], "2": ["b"]}


def test_a_site_is_the_same_in_any_letter_case(read):
    assert read("site,case\nZürich,a\nZÜRICH,b") == {"Zürich": ["a", "b"]}


def test_all_bad_rows_are_named_with_their_lines(read):
    with pytest.raises(
        CrswinError, match=r"(?s)A is in site 1 \(line 2\) and in site 2 \(line 3\).*line 4 has no site"
    ):
        read("site,case\n1,a\n2,A\n,b\n")


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("1,a\n2,b", "utf-8", "no heading"),
        ("site,institution,case\n1,2,a", "utf-8", "no heading"),
        ("", "utf-8", "no heading"),
        ("site,case\n", "utf-8", "no cases"),
        ("site,case\nZürich,a", "cp1252", "CSV UTF-8"),
        ("site,case\n1,a", "utf-16", "CSV UTF-8"),
        ('site,case\n1,"a\n2,b\n', "utf-8", "quot"),
    ],
)
def test_unclear_files_are_refused(read, text, encoding, cause):
    with pytest.raises(CrswinError, match=cause):
        read(text, encoding)


def test_cases_are_placed_by_name_and_else_by_patient():
    sites = {"1": ["FeTS2022_00001", "own"], "2": ["BraTS-GLI-00002-000"], "3": ["BraTS-GLI-00002-001"]}
    names = ["BraTS2021_00001", "OWN", "BraTS-GLI-00002-001", "BraTS2021_00002", "unlisted"]
    assert site_of_cases(sites, names) == {"BraTS2021_00001": "1", "OWN": "1", "BraTS-GLI-00002-001": "3"}


def test_the_official_fets_file(real_data):
    sites = read_sites(real_data / "fets2022_partitioning_1.csv")
    assert (len(sites), sum(map(len, sites.values()))) == (23, 1251)
