"""Reads which site each case comes from: a FeTS partitioning file, as it is after people have saved it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from crswin_nnunet.brats.editions import patient_of
from crswin_nnunet.errors import CrswinError

_SITE_HEADING = re.compile(r"(partition|site|institution|cent(er|re))(id|name)?")
_CASE_HEADING = re.compile(r"(subject|case|patient)(id|name)?")
_DELIMITERS = ",;\t|"
_LAYOUT = "The columns must be headed Partition_ID and Subject_ID (or site and case)"


def read_sites(path: Path) -> dict[str, list[str]]:
    """The case names of each site, both in the order of the file. A case under two sites is an error."""
    sites: dict[str, list[str]] = {}
    first_mention: dict[str, tuple[int, str]] = {}
    problems = []
    for line, site, case in _entries(path):
        if not site or not case:
            problems.append(f"line {line} has no {'case' if site else 'site'} beside {site or case!r}")
            continue
        if not (site + case).isprintable():
            problems.append(f"line {line} has a control character or an unclosed quote in {f'{site} {case}'[:60]!r}")
            continue
        first_line, first_site = first_mention.setdefault(case.casefold(), (line, site))
        if first_site != site:
            problems.append(f"{case} is in site {first_site} (line {first_line}) and in site {site} (line {line})")
        elif first_line == line:
            sites.setdefault(site, []).append(case)
    if problems:
        raise CrswinError(f"{path} must give each case one site. Mend these rows:\n  " + "\n  ".join(problems))
    if not sites:
        raise CrswinError(f"{path} lists no cases under its heading. Add a row for each case.")
    return sites


def site_of_cases(sites: Mapping[str, Sequence[str]], names: Iterable[str]) -> dict[str, str]:
    """The site of each of ``names`` that ``sites`` lists, in any letter case or under the patient's other id.

    ``FeTS2022_00001`` thus places ``BraTS2021_00001``. Names that are not listed are left out.
    """
    of_case = {case.casefold(): site for site, cases in sites.items() for case in cases}
    of_patient: dict[str, set[str]] = {}
    for site, cases in sites.items():
        for case in cases:
            of_patient.setdefault(patient_of(case), set()).add(site)
    placed = {}
    for name in names:
        candidates = {of_case[name.casefold()]} if name.casefold() in of_case else of_patient.get(patient_of(name), ())
        if len(candidates) == 1:
            (placed[name],) = candidates
    return placed


def _entries(path: Path) -> Iterator[tuple[int, str, str]]:
    """The line number, site and case of each row under the heading that has either."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
        rows, columns = _rows_under_heading(text, path)
    except OSError as error:
        raise CrswinError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (UnicodeDecodeError, csv.Error):
        raise CrswinError(f'{path} is not CSV text in UTF-8. Save it as "CSV UTF-8".') from None
    spelling: dict[str, str] = {}
    for line, cells in rows:
        site, case = (cells[column].replace("\xa0", " ").strip() if column < len(cells) else "" for column in columns)
        is_comment = len(cells) == 1 and cells[0].startswith("#")
        if (site or case) and not is_comment and _heading_columns(cells) is None:
            site = re.sub(r"^(\d+)\.0$", r"\1", site)  # as pandas saves whole numbers beside an empty cell
            yield line, spelling.setdefault(site.casefold(), site), case


def _rows_under_heading(text: str, path: Path) -> tuple[list[tuple[int, list[str]]], tuple[int, int]]:
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            if columns := _heading_columns(cells):
                return [(reader.line_num, row) for row in reader], columns
    raise CrswinError(f"{path} has no heading row that names one site and one case column. {_LAYOUT}.")


def _heading_columns(cells: Sequence[str]) -> tuple[int, int] | None:
    plain = [re.sub("[^a-z]", "", cell.lower()) if not re.search(r"\d", cell) else "" for cell in cells]
    site, case = (
        [index for index, cell in enumerate(plain) if heading.fullmatch(cell)]
        for heading in (_SITE_HEADING, _CASE_HEADING)
    )
    return (site[0], case[0]) if len(site) == len(case) == 1 else None
