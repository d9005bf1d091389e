"""`gpugauge sql`."""

from typing import Annotated

import typer

from gpugauge.cli.options import Json, TracePath
from gpugauge.cli.printing import print_warnings


def command(
    path: TracePath,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="DuckDB SQL, such as 'describe work'.")],
    as_json: Json = False,
) -> None:
    """Run SQL over a capture's tables, such as work, scopes and sources. 'show tables' lists them."""
    from gpugauge.importing.opening import open_reader
    from gpugauge.model.errors import InputError
    from gpugauge.query import sql
    from gpugauge.reports import rows

    if not query.strip():
        raise InputError("The query is empty. Try: select name, count(*) from work group by name")
    reader = open_reader([path])
    print_warnings(reader)
    result = sql.query(reader, query)
    (rows.print_json_rows if as_json else rows.print_rows)(result)
