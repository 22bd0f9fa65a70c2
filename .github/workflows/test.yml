name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  stand-ins:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      # It installs the versions of PostgreSQL that tests ask for.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: bash .ci/run

  sql-server:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    env:
      PISTE_TEST_MSSQL: server=127.0.0.1 port=1433 user=sa password=Throwaway-1-Pw tls=trust
    services:
      mssql:
        image: mcr.microsoft.com/mssql/server:2022-latest
        env:
          ACCEPT_EULA: "Y"
          MSSQL_AGENT_ENABLED: "true"
          # The server lives for one job, on loopback.
          MSSQL_SA_PASSWORD: Throwaway-1-Pw
        ports: ["127.0.0.1:1433:1433"]
        options: >-
          --health-cmd "/opt/mssql-tools18/bin/sqlcmd -C -U sa -P Throwaway-1-Pw -Q 'SELECT 1'"
          --health-interval 5s --health-retries 30
    steps:
      - uses: actions/checkout@v4
      # It installs the versions of PostgreSQL that tests ask for.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Allow large writes to captured tables
        run: >-
          docker exec ${{ job.services.mssql.id }} /opt/mssql-tools18/bin/sqlcmd -b -C -U sa -P Throwaway-1-Pw
          -Q "EXEC sp_configure 'max text repl size', -1; RECONFIGURE"
      - name: What piste assumes of a real server
        run: cargo xtask test tests/e2e/test_sql_server_undecided.py tests/e2e/test_sql_server_peers.py
      - name: With the printed grants alone
        if: ${{ !cancelled() }}
        run: cargo xtask test tests/e2e -k "printed_grants or gating_role"
      - name: All end-to-end tests
        if: ${{ !cancelled() }}
        run: cargo xtask test tests/e2e
