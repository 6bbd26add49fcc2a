"""The other process. It knows PyIceberg and Arrow, and nothing of Spark or dagster-ips."""

import json
import os
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from dagster_pipes import open_dagster_pipes
from pyarrow import csv
from pyiceberg.catalog import load_catalog
from pyiceberg.table import Table


def added_rows(table: Table) -> pa.Table:
    """After a delete or an update, the ICDC table also holds old rows of the files that were rewritten."""
    if table.properties["dagster-ips.append-only"] == "true":
        return table.scan().to_arrow()
    rows: dict[str, Counter[tuple[tuple[str, object], ...]]] = {"before": Counter(), "after": Counter()}
    for pair in range(int(table.properties["dagster-ips.pairs"])):
        for side, counts in rows.items():
            scan = table.scan().use_ref(f"{side}_{pair}")
            counts.update(tuple(row.items()) for row in scan.to_arrow().to_pylist())
    added = [dict(row) for row in (rows["after"] - rows["before"]).elements()]
    return pa.Table.from_pylist(added, table.schema().as_arrow())


def main() -> None:
    with open_dagster_pipes() as pipes:
        catalog_name, table = pipes.get_extra("table").split(".", 1)
        catalog = load_catalog(catalog_name, **json.loads(os.environ["CATALOG_PROPERTIES"]))
        events = added_rows(catalog.load_table(table))
        late = events.filter(pc.greater(pc.days_between(events["event_ts"], events["received_at"]), 0))

        folder = Path(pipes.get_extra("folder"))
        folder.mkdir(parents=True, exist_ok=True)
        if pipes.get_extra("is_full"):
            for earlier in folder.glob("after-*.csv"):
                earlier.unlink()
        # A retry starts at the same snapshot, however far it reaches, and so overwrites its own file.
        csv.write_csv(late, folder / f"after-{pipes.get_extra('from_snapshot')}.csv")

        first, last = pipes.get_extra("event_ts")
        pipes.log.info(f"{late.num_rows} of {events.num_rows} events from {first} to {last} were late.")


if __name__ == "__main__":
    main()
