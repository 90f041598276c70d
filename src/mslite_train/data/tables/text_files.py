"""Reads a CSV file, or another text file with delimiters, as blocks of rows. CleverCSV finds the delimiter."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from mslite_train.data.tables.blocks import Block, Dialect, Row, blocks_of
from mslite_train.errors import InputError, Option

_TAB_SUFFIXES = (".tsv", ".tab")
SUFFIXES = (".csv", ".txt", *_TAB_SUFFIXES)
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # A table of one column is read with this control character, which it does not have.
_BLOCK_CHARACTERS = 1 << 17
# The delimiter is found from this many lines at most, or fewer if they are long.
_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 1 << 13


class TextFile:
    """`blocks` goes through the file once. `delimiter` is known after the first block."""

    def __init__(self, path: str, dialect: Dialect) -> None:
        self._path = path
        self._dialect = dialect
        self._row_count = 0
        has_tabs = os.path.splitext(path)[1].lower() in _TAB_SUFFIXES
        self.delimiter = dialect.delimiter or ("\t" if has_tabs else "")

    def blocks(self) -> Iterator[Block]:
        with open(self._path, "rb") as binary:
            # This call goes by the byte order mark, and gives UTF-8 without one. It has nothing to do with JSON.
            encoding = self._dialect.encoding or json.detect_encoding(binary.peek(4))
            try:
                with io.TextIOWrapper(binary, encoding) as file:
                    yield from self._read(file)
            except UnicodeError:
                raise InputError(
                    f"{self._path} is not {encoding.removesuffix('-sig')} text. Save it as CSV in UTF-8, or pass "
                    f"{Option.ENCODING}, such as cp1252 for a file from Excel in western Europe."
                ) from None
            except csv.Error as error:
                raise InputError(
                    f"{self._path}, row {self._row_count + 1}, cannot be read: {error}. "
                    f"Check its quotes, {Option.DELIMITER} and {Option.ENCODING}."
                ) from None

    def _read(self, file: TextIO) -> Iterator[Block]:
        self._row_count = sum(1 for _ in islice(file, self._dialect.skip_rows))
        while text := file.read(_BLOCK_CHARACTERS):
            text = (text + file.readline()).removeprefix("\ufeff").removesuffix("\n") + "\n"
            self.delimiter = self.delimiter or self._detect_delimiter(text)
            block = self._split_plain_rows(text)
            yield from [block] if block else blocks_of(self._parse_rows(text, file))

    def _detect_delimiter(self, text: str) -> str:
        import clevercsv

        lines = text.replace("\0", "").split("\n")  # CleverCSV refuses NUL, which a power cut leaves in a log.
        lines = [line[:_SAMPLE_CHARACTERS] for line in lines if line.strip()][:_SAMPLE_LINES]
        while len(lines) > 2 and sum(map(len, lines)) > _SAMPLE_CHARACTERS:
            lines.pop()
        if not lines:
            return _DELIMITERS[0]
        dialect = clevercsv.Detector().detect("\n".join(lines), delimiters=_DELIMITERS)
        if dialect is None:
            raise InputError(f"{self._path} does not show what separates its cells. Pass {Option.DELIMITER}.")
        return dialect.delimiter or _NO_DELIMITER

    def _split_plain_rows(self, text: str) -> Block | None:
        """Return what `_parse_rows` gives for full rows without quotes or padding, thrice as fast. Or else None."""
        delimiter = self.delimiter
        if '"' in text or (" " in text and f"{delimiter} " in text):
            return None
        row_count = text.count("\n")
        # Each line's end becomes a cell, so that a row of another width shifts those cells out of their column.
        cells = text.replace("\n", f"{delimiter}\n{delimiter}").split(delimiter)
        cells.pop()
        width = cells.index("\n")
        line_ends = slice(width, None, width + 1)
        if cells[line_ends] != ["\n"] * row_count or not all(map(str.strip, cells[:: width + 1])):
            return None
        del cells[line_ends]
        self._row_count += row_count
        return Block(cells, width, range(self._row_count - row_count + 1, self._row_count + 1))

    def _parse_rows(self, text: str, file: TextIO) -> Iterator[Row]:
        """Yield the rows that begin in `text`. A quoted cell of the last one may go on in `file`."""
        line_count = text.count("\n")
        lines = chain(io.StringIO(text), file)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.delimiter != "\t", strict=True)
        while reader.line_num < line_count:
            cells = next(reader)
            self._row_count += 1
            yield Row(self._row_count, cells)
