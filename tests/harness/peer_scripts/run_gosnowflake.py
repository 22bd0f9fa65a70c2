"""Logs in, runs statements and logs out with gosnowflake, which Apache Arrow's ADBC driver embeds.

It reads the driver's options and the statements, and prints each statement's row count.
"""

import json
import sys

import adbc_driver_manager
import adbc_driver_snowflake


def main() -> None:
    given, counts = json.load(sys.stdin), []
    with (
        adbc_driver_snowflake.connect(db_kwargs=given["options"]) as database,
        adbc_driver_manager.AdbcConnection(database) as connection,
    ):
        for sql in given["statements"]:
            with adbc_driver_manager.AdbcStatement(connection) as statement:
                statement.set_sql_query(sql)
                counts.append(statement.execute_update())
    json.dump(counts, sys.stdout)


if __name__ == "__main__":
    main()
