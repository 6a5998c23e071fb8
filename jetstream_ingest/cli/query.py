import difflib
import json
import re
import sys

import click

from jetstream_ingest.cli.options import with_settings
from jetstream_ingest.cli.output import print_table
from jetstream_ingest.clickhouse.client import ClickHouse, ClickHouseError
from jetstream_ingest.errors import IngestError, printable
from jetstream_ingest.marts.named import DEFAULTS, named_queries
from jetstream_ingest.operations.connect import warehouse_of
from jetstream_ingest.settings import Settings
from jetstream_ingest.warehouse import schema

_UNKNOWN_TABLE = 60
_TABLE_FORMAT = "JSONCompact"
_EXACT = {"output_format_json_quote_decimals": "1", "output_format_json_quote_denormals": "1"}


@click.command()
@click.argument("sql_or_name", required=False)
@click.option("--list", "list_named", is_flag=True, help="List the named queries.")
@click.option("--param", "-p", "params", multiple=True, metavar="NAME=VALUE", help="Fills {NAME:Type} in the query.")
@click.option("--format", "form", metavar="FORMAT", help="A ClickHouse output format, such as CSVWithNames.")
@with_settings()
async def query(
    settings: Settings, sql_or_name: str | None, list_named: bool, params: tuple[str, ...], form: str | None
) -> None:
    """Run SQL, or a named query, and print the result. SQL of - is read from standard input."""
    if list_named:
        rows = [(name, ", ".join(one.parameters), one.about) for name, one in named_queries().items()]
        return print_table(["name", "parameters", "answers"], rows)
    try:
        given = sys.stdin.read() if sql_or_name == "-" else sql_or_name or ""
        text = given.encode().decode("utf-8-sig").strip()
    except UnicodeError:
        raise click.UsageError("The SQL is not UTF-8 text: save it as UTF-8") from None
    if not text:
        raise click.UsageError("Give SQL, or a name from --list")
    if bad := [param for param in params if not re.match(r"\w+=", param, re.ASCII)]:
        raise click.BadParameter(f"{bad[0]!r} is not NAME=VALUE", param_hint="--param")
    values = dict(param.split("=", 1) for param in params)
    if re.fullmatch(r"[\w-]+", text):
        text, values = _named(text.replace("-", "_"), values)
    async with warehouse_of(settings) as warehouse:
        return await show(warehouse, text, values, form)


def _named(name: str, values: dict[str, str]) -> tuple[str, dict[str, str]]:
    queries = named_queries()
    if name not in queries:
        close = difflib.get_close_matches(name, queries, 1)
        raise click.UsageError(f"No query is named {name}. {f'Did you mean {close[0]}?' if close else 'See --list.'}")
    wanted = queries[name].parameters
    if unknown := values.keys() - set(wanted):
        raise click.UsageError(f"{name} has no parameter {min(unknown)}; it has: {', '.join(wanted) or 'none'}")
    if missing := [one for one in wanted if not (DEFAULTS | values).get(one)]:
        raise click.UsageError(f"{name} needs --param {missing[0]}=VALUE")
    return queries[name].sql, DEFAULTS | values


async def show(
    warehouse: ClickHouse, sql: str, values: dict[str, str], form: str | None = None, title: str = ""
) -> None:
    ours = await schema.tables(warehouse)
    exact = {} if form else _EXACT
    try:
        output = await warehouse.output(
            sql, values, form=form or _TABLE_FORMAT, database="" if ours else "system", **exact
        )
    except ClickHouseError as error:
        if error.code != _UNKNOWN_TABLE:
            raise
        hint = "`flush` builds the marts" if ours else "The warehouse is empty: `run` or `load` fills it"
        raise IngestError(f"{error} {hint}.") from None
    if not form and not re.search(r"(?i)\bFORMAT\s+\w+\s*;?\s*$", sql) and output.startswith(b"{"):
        try:
            result = json.loads(output)  # orjson would round integers of over 64 bits
            print_table([column["name"] for column in result["meta"]], result["data"], title, bars=True)
            return
        except (ValueError, KeyError):
            pass  # the SQL chose its own format, or held several statements
    if sys.stdout.isatty():
        lines = output.decode(errors="replace").split("\n")
        output = "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines).encode()
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()
