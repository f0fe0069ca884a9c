"""Parse CSV and TSV text: find its header and its dialect, then split its rows."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from mti_models.errors import MTIError, get_first_line

# Spreadsheets separate with semicolons wherever the comma is the decimal mark.
_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"  # ASCII's unit separator is the delimiter of a table with one column
_MAX_TITLE_LINES = 20
_MAX_HEADER_LENGTH = 100_000  # a longer line isn't examined for column names

_LINE = re.compile(r"[^\n]*+\n|[^\n]++")
_DELIMITER_DECLARATION = re.compile(r'\s*"?sep=([^"\n])"?[^\w\n]*\n', re.IGNORECASE)  # Excel's `sep=;`
_QUOTED_FIELD = r'"(?:[^"]++|"")*+"'
_TSV_FIELD = re.compile(rf"({_QUOTED_FIELD})(?![^\t\n])|([^\t\n]+)")  # wrapped in quotes, or bare


class _Header(NamedTuple):
    offset: int  # of its line in the text
    delimiter: str
    names: list[str]  # with any spaces around them
    match_count: int  # how many of `names` the caller looks for

    @property
    def has_padding(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def parse_delimited_text(
    source: str, text: str, column_names: Collection[str], *, is_tsv: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's location and its cells by column name. `column_names` are as in `read_rows`."""
    declaration = _DELIMITER_DECLARATION.match(text)
    delimiters = declaration[1] if declaration else _DELIMITERS
    if not (header := _find_header(text, declaration.end() if declaration else 0, delimiters, column_names)):
        return
    # Empty lines replace the title, so that line numbers stay those of the file.
    text = "\n" * text.count("\n", 0, header.offset) + text[header.offset :]
    is_tsv = is_tsv and header.delimiter == "\t"  # the header takes precedence over the suffix
    delimiter = header.delimiter if is_tsv or len(header.names) > 1 else _NO_DELIMITER
    if header.has_padding and is_tsv:
        text = text.replace("\t ", "\t")
    is_quoted = not is_tsv or _has_quoted_fields(source, text)
    skips_spaces = not is_tsv and (header.has_padding or _has_space_before_quote(text, delimiter))

    rows = _split_rows(source, text, delimiter, is_quoted=is_quoted, skips_spaces=skips_spaces)
    _, names = next(rows, (0, []))
    if repeated := [name for name in names if name.strip() and names.count(name) > 1]:
        raise MTIError(f"{source} has several columns named {repeated[0]!r}; keep one")
    for row_number, (line_number, fields) in enumerate(rows, 1):
        location = f"{source}, row {row_number} (line {line_number})"
        if fields == names and len(names) > 1:  # concatenated files repeat the header
            continue
        if len(fields) != len(names):
            raise MTIError(
                f"{location} has {len(fields)} field(s), but the header {delimiter.join(names)[:60]!r} has "
                f"{len(names)}; start with the column names, and quote any text that holds {delimiter!r}"
            )
        yield location, dict(zip(names, fields, strict=True))


def _find_header(text: str, offset: int, delimiters: str, column_names: Collection[str]) -> _Header | None:
    """Return the line with the most of `column_names` that has only titles above it, or the first line."""
    lines = (line for line in _LINE.finditer(text, offset) if line[0].strip(f' \n{delimiters}"'))
    candidates: list[_Header] = []
    for line in islice(lines, _MAX_TITLE_LINES + 1):
        parses = [_parse_header(line, delimiter, column_names) for delimiter in delimiters]
        candidates.append(max(parses, key=lambda header: (header.match_count, len(header.names))))
    headers = [
        header
        for index, header in enumerate(candidates)
        if all(_is_title(text, earlier.offset, header) for earlier in candidates[:index])
    ]
    return max(headers, key=lambda header: header.match_count, default=None)


def _parse_header(line: re.Match[str], delimiter: str, column_names: Collection[str]) -> _Header:
    names = line[0][:_MAX_HEADER_LENGTH].rstrip("\n").split(delimiter)
    match_count = len({name.strip(' "').lower() for name in names}.intersection(column_names))
    return _Header(line.start(), delimiter, names, match_count)


def _is_title(text: str, offset: int, header: _Header) -> bool:
    """Whether the line at `offset` can be a title of `header`, and not itself a header above a row of data.

    One cell of data may happen to spell a column's name, so a single match needs a narrower line above it.
    """
    line = re.sub(_QUOTED_FIELD, "text", text[offset : text.index("\n", offset)])
    delimiters = re.escape(header.delimiter if len(header.names) > 1 else _DELIMITERS)
    # A comma in prose has a space after it.
    fields = re.split(f"[{delimiters}]" + ("" if header.has_padding else "(?! )"), line)
    field_count = sum(bool(field.strip()) for field in fields)
    return header.match_count > 1 or field_count < max(2, len(header.names))


def _has_space_before_quote(text: str, delimiter: str) -> bool:
    """Whether a quoted field is typed after a space, as in `1, "a"`. No CSV writer produces that."""
    if f'{delimiter} "' not in text:
        return False
    delimiter = re.escape(delimiter)
    pattern = rf"(?<![^{delimiter}\n])( +)?{_QUOTED_FIELD}(?![^{delimiter}\n])"
    return any(field[1] for field in re.finditer(pattern, text))


def _has_quoted_fields(source: str, text: str) -> bool:
    """Whether a TSV's quotes are syntax, as pandas and Excel write them, or text, as GLUE has them.

    They are syntax only if such a writer could have produced the whole file.
    """
    lines = [line for line in text.split("\n") if line.strip()]
    if '"' in lines[0]:
        return True
    fields = _TSV_FIELD.findall(text)
    wrapped = [field[1:-1] for field, _ in fields if field]
    bare = "".join(field for _, field in fields)
    if any("\t" in field for field in wrapped) and len({line.count("\t") for line in lines}) == 1:
        return False  # one sentence opens a quote and a later one closes it
    if escaped := next((field for field in wrapped if '""' in field), None):
        if '"' in bare:
            line_number = text.count("\n", 0, text.index(f'"{escaped}"')) + 1
            raise MTIError(
                f'{source}, line {line_number} escapes quotes as "", but other fields have bare quotes; '
                "use one style throughout, or JSON Lines"
            )
        return True
    # A writer wraps only the fields that need it; Excel also wraps every field that has a comma.
    # GLUE sets a space after a sentence's opening quote, which Excel's quoted fields lack.
    is_excel = "," not in bare and not any(field.startswith(" ") for field in wrapped)
    special_characters = set("\t\n," if is_excel else "\t\n")
    return '"' not in bare and all(not field or special_characters.intersection(field) for field in wrapped)


def _split_rows(
    source: str, text: str, delimiter: str, *, is_quoted: bool, skips_spaces: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of the line that each non-blank row starts on, and the row's fields."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # an article can exceed the default
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    lines = (line[0] for line in _LINE.finditer(text))
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=skips_spaces, strict=True
    )
    line_number = 1
    try:
        for fields in reader:
            if any(field.strip() for field in fields):
                yield line_number, fields
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise MTIError(
            f"{source}, line {line_number} has a stray quote ({get_first_line(error)}); "
            "wrap the field in quotes, and double those inside it"
        ) from error
