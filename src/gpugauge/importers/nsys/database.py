"""Reads stored columns from an SQLite file that is not trusted: nothing in it runs, and it is not changed."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.importers.plumbing.decimals import LARGEST
from gpugauge.model.errors import InputError

_ROWS_PER_PART = 1 << 15
_LAST_ROWID = (1 << 63) - 1
# Text ends at a NUL for the programs that name things, so no name holds one.
_SEPARATORS = {pa.int64(): ",", pa.string(): "\0"}
_FUNCTIONS = {"count", "group_concat", "ifnull", "max"}
# Reading a stored value takes SQLite a few steps. A damaged file can chain its pages into a loop.
_STEPS_PER_BYTE = 20
_STEPS_PER_CHECK = 1 << 16
_LONGEST_VALUE_BYTES = 1 << 29
# writable_schema writes nothing here. It lets SQLite open a file that was cut short.
_SETTINGS = ("trusted_schema=OFF", "cell_size_check=ON", "writable_schema=ON")


class Database:
    """Each read has a connection of its own, so threads can read tables side by side."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self.damaged: set[str] = set()
        with self._connected() as connection:
            # Views and virtual tables have no pages, and would run the file's own code.
            stored = connection.execute(
                "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
            )
            self.tables = {str(name) for (name,) in stored}

    def parts(self, table: str, numbers: str, texts: str = "") -> Iterator[pa.Table]:
        """The named columns of a table, some rows at a time. Those that it lacks are null."""
        if table not in self.tables:
            return
        types = dict.fromkeys(numbers.split(), pa.int64()) | dict.fromkeys(texts.split(), pa.string())
        with self._connected() as connection:
            # table_info leaves out generated columns, which are expressions too.
            stored = {row[1] for row in connection.execute(f'PRAGMA table_info("{table}")')}
            present = {column: _SEPARATORS[to] for column, to in types.items() if column in stored}
            for size, joined in self._joined(connection, table, present) if present else ():
                try:
                    values = {
                        name: _split(text, present[name], size).cast(types[name])
                        for name, text in joined.items()
                    }
                except pa.ArrowInvalid:
                    raise self._unreadable(f"{table} holds values of the wrong type") from None
                if any(_beyond_any_clock(values[edge]) for edge in ("start", "end") if edge in values):
                    raise self._unreadable(f"{table} holds times that no clock gives")
                yield pa.table({name: values.get(name, pa.nulls(size, to)) for name, to in types.items()})

    def rows(self, table: str, numbers: str, texts: str = "") -> list[tuple[Any, ...]]:
        """The same for a small table, as tuples."""
        return [tuple(row.values()) for part in self.parts(table, numbers, texts) for row in part.to_pylist()]

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        # Immutable: no lock is taken, and no journal is made or replayed.
        uri = f"{self._path.resolve().as_uri()}?mode=ro&immutable=1"
        checks, most_checks = count(), self._path.stat().st_size * _STEPS_PER_BYTE // _STEPS_PER_CHECK
        try:
            with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as connection:
                connection.text_factory = lambda data: data.decode(errors="replace")
                connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_VALUE_BYTES)
                connection.set_progress_handler(lambda: next(checks) > most_checks + 16, _STEPS_PER_CHECK)
                connection.set_authorizer(_only_stored_data)
                for setting in _SETTINGS:
                    connection.execute(f"PRAGMA {setting}")
                yield connection
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._unreadable(str(error)) from None
        except MemoryError:  # SQLite's answer to a record that claims gigabytes
            raise self._unreadable("a record is too large for memory") from None

    def _joined(
        self, connection: sqlite3.Connection, table: str, columns: dict[str, str]
    ) -> Iterator[tuple[int, dict[str, str]]]:
        """Runs of rows, each column joined by its separator. SQLite builds these without holding the GIL."""
        texts = ", ".join(f"group_concat(ifnull(\"{column}\", ''), ?)" for column in columns)
        rows = f'FROM "{table}" NOT INDEXED WHERE rowid'
        find_last = f"SELECT rowid {rows} >= ? LIMIT 1 OFFSET ?"
        select = f"SELECT count(*), max(rowid), {texts} {rows} BETWEEN ? AND ?"
        first, size = -_LAST_ROWID, _ROWS_PER_PART
        while size and first < _LAST_ROWID:
            try:
                (last,) = connection.execute(find_last, (first, size - 1)).fetchone() or (_LAST_ROWID,)
                found, reached, *joined = connection.execute(
                    select, (*columns.values(), first, last)
                ).fetchone()
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorname", "") != "SQLITE_CORRUPT":
                    raise
                self.damaged.add(table)
                size //= 2  # closes in on the damage
                continue
            if not found:
                return
            yield found, dict(zip(columns, joined, strict=True))
            first = max(first, last, reached) + 1

    def _unreadable(self, cause: str) -> InputError:
        return InputError(
            f"{self._name} cannot be read as an Nsight Systems export: {cause[:120]}. "
            "Export it again with: nsys export --type sqlite REPORT.nsys-rep"
        )


def _only_stored_data(action: int, _table: object, name: object, _schema: object, view: str | None) -> int:
    reads = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_PRAGMA)
    calls = action == sqlite3.SQLITE_FUNCTION and name in _FUNCTIONS
    return sqlite3.SQLITE_OK if (reads or calls) and view is None else sqlite3.SQLITE_DENY


def _split(joined: str | None, separator: str, size: int) -> pa.Array:
    values = pc.split_pattern(pa.array([joined or ""]), separator).values
    if len(values) != size:
        raise pa.ArrowInvalid("a value holds the separator")
    return pc.if_else(pc.equal(values, ""), pa.scalar(None, pa.string()), values)


def _beyond_any_clock(times: pa.Array) -> bool:
    return any(abs(edge or 0) >= LARGEST for edge in pc.min_max(times).as_py().values())
