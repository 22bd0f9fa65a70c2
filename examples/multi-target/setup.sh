#!/bin/sh
# One capture, a SQL Server copy for disaster recovery, and one schema in Snowflake for reporting.
# Then run: piste run; piste status; piste compare id=1; piste compare id=2
#
# SRC, DR and DWH hold connection parameters, such as
#   SRC="dbtype=mssql server=db-src.example.com dbname=testDB user=rep password=env:SRC_PASSWORD"
set -euf

piste prepare database=source $SRC
piste prepare database=target $DR
piste prepare database=target $DWH

piste prepare process=capture id=1 name=MTCap1 $SRC \
    dmlinclude=dbo.%,report.% ddlinclude=dbo.%,report.% loadinclude=dbo.%:C,report.%:C
piste prepare process=apply id=1 capturename=MTCap1 $DR ddlprocessing=native
piste prepare process=apply id=2 capturename=MTCap1 $DWH ddlprocessing=map 'map=1,rule=(dbo.%:NULL)'
