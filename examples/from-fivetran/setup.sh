#!/bin/sh
# Takes over the tables that Fivetran has filled in its default mode, with their deleted rows.
# Models that read _fivetran_deleted and _fivetran_synced go on working.
# Pause the connector first. Then run: piste run; piste status; piste compare id=1
#
# SRC and DWH hold connection parameters, such as
#   DWH="dbtype=snowflake account=acme-prod dbname=DWH warehouse=LOAD user=rep privatekeyfile=rep.p8"
# Fivetran's tables are in the schema SHOP_DBO of DWH. piste's role must own them:
#   GRANT OWNERSHIP ON ALL TABLES IN SCHEMA SHOP_DBO TO ROLE PISTE COPY CURRENT GRANTS
set -euf

piste prepare database=source $SRC
piste prepare database=target $DWH

# With T, the first load flags the rows that are gone, and changes only those that differ.
piste prepare process=capture id=1 name=shop $SRC dmlinclude=dbo.% ddlinclude=dbo.% loadinclude=dbo.%:T
piste prepare process=apply id=1 capturename=shop $DWH writemode=soft metanames=fivetran \
    'map=1,rule=(dbo.%:shop_dbo.%)'
