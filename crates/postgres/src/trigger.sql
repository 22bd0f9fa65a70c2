-- The log carries no DDL, so event triggers write each change of a published table to piste.events,
-- which is published too. The functions run as the superuser who installs them, inside the users'
-- own statements. So they use only objects that the superuser owns, read the catalogue without
-- locking any table, and turn every error into a warning.
BEGIN;
SET LOCAL search_path = pg_catalog, pg_temp;
SET LOCAL lock_timeout = '10s';
SET LOCAL client_min_messages = warning;
DROP EVENT TRIGGER IF EXISTS piste_create;
DROP EVENT TRIGGER IF EXISTS piste_ddl;
DROP EVENT TRIGGER IF EXISTS piste_drop;
DROP EVENT TRIGGER IF EXISTS piste_rewrite;

-- Whoever owns the schema or these tables could have the functions run code of their own.
DO $block$
DECLARE
  trusted oid[] := ARRAY(SELECT oid FROM pg_roles WHERE rolsuper OR rolname = current_user);
  found_row record;
BEGIN
  FOR found_row IN SELECT nspowner::regrole AS owner FROM pg_namespace WHERE nspname = 'piste' AND nspowner <> ALL (trusted) LOOP
    ALTER SCHEMA piste OWNER TO CURRENT_USER;
    EXECUTE format('GRANT USAGE, CREATE ON SCHEMA piste TO %s', found_row.owner);
  END LOOP;
  FOR found_row IN
    SELECT oid::regclass AS name FROM pg_class WHERE relnamespace = 'piste'::regnamespace AND relname IN ('events', 'masks')
      AND (relowner <> ALL (trusted) OR relhastriggers OR relkind <> 'r')
  LOOP
    EXECUTE format('DROP TABLE %s CASCADE', found_row.name);
  END LOOP;
  CREATE TABLE IF NOT EXISTS piste.events (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body jsonb NOT NULL);
  CREATE TABLE IF NOT EXISTS piste.masks (publication name PRIMARY KEY, included text[] NOT NULL, excluded text[] NOT NULL);
  FOR found_row IN
    SELECT DISTINCT c.oid::regclass AS name, CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END AS grantee
    FROM pg_class c, aclexplode(c.relacl) a
    WHERE c.oid IN ('piste.events'::regclass, 'piste.masks'::regclass) AND a.grantee <> c.relowner
  LOOP
    EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', found_row.name, found_row.grantee);
  END LOOP;
  -- pg_dump reads every table, whoever runs it. piste.events is always empty.
  GRANT USAGE ON SCHEMA piste TO PUBLIC;
  GRANT SELECT ON piste.events, piste.masks, piste.trails TO PUBLIC;
  EXECUTE format('GRANT SELECT ON SEQUENCE %s TO PUBLIC', pg_get_serial_sequence('piste.events', 'id'));
  FOR found_row IN
    SELECT p.pubname, to_jsonb(p) ->> 'pubgencols' AS generated,
      EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = 'piste.events'::regclass) AS has_events
    FROM pg_publication p WHERE p.pubname ~ '{own_name}'
  LOOP
    IF NOT found_row.has_events THEN
      EXECUTE format('ALTER PUBLICATION %I ADD TABLE piste.events', found_row.pubname);
    END IF;
    IF found_row.generated = 'n' THEN
      EXECUTE format('ALTER PUBLICATION %I SET (publish_generated_columns = stored)', found_row.pubname);
    END IF;
  END LOOP;
END $block$;

-- A capture says which new tables it wants to hear of, as patterns for a schema, a line feed and a
-- table. This also publishes piste.events for it, which only the owner of that table can do.
CREATE OR REPLACE FUNCTION piste.register(own_publication name, new_included text[], new_excluded text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
  caller name := coalesce(nullif(current_setting('role'), 'none'), session_user::text);
  publication_id oid := (SELECT oid FROM pg_publication WHERE pubname = own_publication);
BEGIN
  IF NOT has_table_privilege(caller, 'piste.trails', 'INSERT') OR own_publication !~ '{own_name}' THEN
    RAISE insufficient_privilege USING MESSAGE = 'only a capture may call piste.register';
  END IF;
  DELETE FROM piste.masks WHERE publication = own_publication OR publication NOT IN (SELECT pubname FROM pg_publication);
  IF publication_id IS NOT NULL THEN
    INSERT INTO piste.masks VALUES (own_publication, new_included, new_excluded);
    IF NOT EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = publication_id AND prrelid = 'piste.events'::regclass) THEN
      PERFORM piste.run_unseen(format('ALTER PUBLICATION %I ADD TABLE piste.events', own_publication));
    END IF;
  END IF;
END $function$;

-- Runs a statement of piste's own without firing other event triggers, which would then run as the
-- superuser. It gives up on a lock before that could count as a deadlock.
CREATE OR REPLACE FUNCTION piste.run_unseen(statement text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' AS $function$
DECLARE
  is_superuser boolean := (SELECT rolsuper FROM pg_roles WHERE rolname = current_user);
  earlier_role text := current_setting('session_replication_role');
BEGIN
  PERFORM set_config('piste.nested', 'on', true);
  IF is_superuser THEN
    PERFORM set_config('session_replication_role', 'replica', true);
  END IF;
  EXECUTE statement;
  IF is_superuser THEN
    PERFORM set_config('session_replication_role', earlier_role, true);
  END IF;
  PERFORM set_config('piste.nested', '', true);
END $function$;

-- Writes the event. `touched` are the tables to describe, and `named` those that the statement has locked.
CREATE OR REPLACE FUNCTION piste.record_ddl(tag text, touched oid[], named oid[], created oid[], dropped oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET DateStyle = 'ISO, MDY' SET IntervalStyle = 'postgres' SET TimeZone = 'UTC'
SET extra_float_digits = 3 SET bytea_output = 'hex' SET lc_monetary = 'C' SET quote_all_identifiers = off
SET standard_conforming_strings = on SET array_nulls = on SET transform_null_equals = off SET jit = off
SET enable_seqscan = on SET enable_tidscan = on AS $function$
DECLARE
  all_rewrites jsonb := coalesce(nullif(current_setting('piste.rewrites', true), ''), '{}');
  query text := current_query();
  repair text;
  tables jsonb;
  rewrites jsonb;
  event tid;
BEGIN
  IF current_setting('piste.nested', true) = 'on' THEN
    RETURN;
  END IF;
  -- A partition does not inherit the replica identity of a table without a key.
  FOR repair IN
    SELECT DISTINCT format('ALTER TABLE %s REPLICA IDENTITY FULL', l.oid::regclass)
    FROM pg_class l, pg_partition_ancestors(l.oid) a, pg_publication_rel r, pg_publication p
    WHERE l.oid = ANY (created) AND l.relkind = 'r' AND l.relreplident = 'd' AND r.prrelid = a.relid AND p.oid = r.prpubid AND p.pubname ~ '{own_name}'
      AND NOT EXISTS (SELECT FROM pg_index i WHERE i.indrelid = r.prrelid AND i.indimmediate AND (i.indisprimary OR i.indisreplident))
  LOOP
    PERFORM piste.run_unseen(repair);
  END LOOP;
  FOR repair IN
    SELECT format('ALTER PUBLICATION %I DROP TABLE ONLY %s', p.pubname, c.oid::regclass)
    FROM pg_class c JOIN pg_publication_rel r ON r.prrelid = c.oid JOIN pg_publication p ON p.oid = r.prpubid
    WHERE c.oid = ANY (touched) AND p.pubname ~ '{own_name}' AND {blocks_writes}
  LOOP
    PERFORM piste.run_unseen(repair);
  END LOOP;
  SELECT coalesce(jsonb_agg({description}), '[]') INTO tables FROM pg_class c WHERE c.oid = ANY (touched);
  SELECT coalesce(jsonb_object_agg(leaf ->> 'object', all_rewrites -> (leaf ->> 'object')), '{}') INTO rewrites
  FROM jsonb_array_elements(tables) t, jsonb_array_elements(t -> 'leaves') leaf WHERE all_rewrites ? (leaf ->> 'object');
  PERFORM set_config('piste.rewrites', (all_rewrites - ARRAY(SELECT jsonb_object_keys(rewrites)))::text, true);
  -- The query may hold other statements, or call a procedure. Then none of its text is kept.
  IF query !~* ('^[[:space:]]*' || replace(tag, ' ', '[[:space:]]+') || '[[:space:]][^;]*[;[:space:]]*$')
    OR query ~ '--|/[*]' OR length(query) > 100000
  THEN
    query := NULL;
  END IF;
  INSERT INTO piste.events (body) VALUES (jsonb_build_object('tag', tag, 'statement', query, 'tables', tables,
    'created', created::int8[], 'dropped', dropped::int8[], 'rewrites', rewrites, 'rewritten', rewrites <> '{}'))
  RETURNING ctid INTO event;
  -- Any other way to find the row takes a predicate lock, on which serializable transactions would conflict.
  PERFORM set_config('enable_seqscan', 'off', true);
  DELETE FROM piste.events WHERE ctid = event;
END $function$;

-- A change reaches the tables that inherit from its object, and those with a column that is built
-- from its type. It concerns each published table that is one of those, or has one as a partition.
CREATE OR REPLACE FUNCTION piste.record_alteration(tag text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $function$
DECLARE
  touched oid[];
BEGIN
  WITH RECURSIVE walk (class, id) AS (
    SELECT classid, objid FROM pg_event_trigger_ddl_commands()
    UNION
    SELECT step.class, step.id FROM walk, LATERAL (
      SELECT 'pg_type'::regclass::oid, reltype FROM pg_class WHERE walk.class = 'pg_class'::regclass AND oid = walk.id AND reltype <> 0
      UNION ALL
      SELECT walk.class, i.inhrelid FROM pg_class c JOIN pg_inherits i ON i.inhparent = c.oid
      WHERE walk.class = 'pg_class'::regclass AND c.oid = walk.id AND c.relkind = 'r' AND c.relhassubclass
      UNION ALL
      SELECT classid, objid FROM pg_depend WHERE walk.class IN ('pg_type'::regclass, 'pg_namespace'::regclass)
        AND refclassid = walk.class AND refobjid = walk.id AND classid IN ('pg_class'::regclass, 'pg_type'::regclass)) step (class, id))
  SELECT array_agg(own.id) INTO touched
  FROM walk, LATERAL (SELECT walk.id UNION ALL SELECT relid FROM pg_partition_ancestors(walk.id)) own (id)
  WHERE walk.class = 'pg_class'::regclass AND EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = own.id OFFSET 0);
  IF touched IS NOT NULL THEN
    PERFORM piste.record_ddl(tag, touched, ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands()), '{}'::oid[], '{}'::oid[]);
  END IF;
EXCEPTION WHEN OTHERS THEN
  PERFORM piste.record_failure(SQLERRM);
END $function$;

-- Changes the trigger's row in the catalogue, which tells captures that it has missed something.
CREATE OR REPLACE FUNCTION piste.record_failure(cause text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '200ms' AS $function$
BEGIN
  RAISE WARNING 'piste could not record this DDL, and will reload what it may have changed: %', cause;
  ALTER EVENT TRIGGER piste_ddl ENABLE ALWAYS;
EXCEPTION WHEN OTHERS THEN
  NULL;
END $function$;

-- A new table counts if it is a partition of a published one, or if a capture's masks select it.
CREATE OR REPLACE FUNCTION piste.record_creation(tag text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $function$
DECLARE
  new_table oid;
  ancestor oid;
  created oid[];
  touched oid[];
BEGIN
  FOR new_table IN SELECT objid FROM pg_event_trigger_ddl_commands() WHERE schema_name <> 'pg_temp' AND object_type LIKE '%table' LOOP
    created := created || new_table;
    IF pg_partition_root(new_table) <> new_table THEN
      FOR ancestor IN SELECT relid FROM pg_partition_ancestors(new_table) LOOP
        PERFORM FROM pg_publication_rel WHERE prrelid = ancestor;
        IF FOUND THEN
          touched := touched || ancestor;
        END IF;
      END LOOP;
    ELSE
      PERFORM FROM piste.masks, concat_ws(chr(10), VARIADIC (pg_identify_object_as_address(1259, new_table, 0)).object_names) AS full_name
      WHERE full_name ILIKE ANY (included) AND NOT full_name ILIKE ANY (excluded);
      IF FOUND THEN
        touched := touched || new_table;
      END IF;
    END IF;
  END LOOP;
  IF touched IS NOT NULL THEN
    PERFORM piste.record_ddl(tag, touched, created, created, '{}'::oid[]);
  END IF;
EXCEPTION WHEN OTHERS THEN
  PERFORM piste.record_failure(SQLERRM);
END $function$;

-- The triggers' own functions run for every statement of their kind, and are kept small for that.
CREATE OR REPLACE FUNCTION piste.on_create() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
  PERFORM FROM pg_event_trigger_ddl_commands() WHERE schema_name <> 'pg_temp';
  IF FOUND THEN
    PERFORM piste.record_creation(tg_tag);
  END IF;
END $function$;

CREATE OR REPLACE FUNCTION piste.on_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $function$
DECLARE
  command record;
BEGIN
  FOR command IN SELECT classid, objid FROM pg_event_trigger_ddl_commands() WHERE schema_name IS DISTINCT FROM 'pg_temp' LOOP
    -- A table that stands alone is not published, has no relatives, and is no column's type.
    PERFORM FROM pg_class c WHERE c.oid = command.objid AND command.classid = 'pg_class'::regclass AND NOT (relispartition OR relhassubclass
      OR EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = command.objid)
      OR EXISTS (SELECT FROM pg_depend d WHERE refclassid = 'pg_type'::regclass AND refobjid = c.reltype
        AND (deptype = 'n' OR EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_type'::regclass AND refobjid = d.objid OFFSET 0)) OFFSET 0));
    CONTINUE WHEN FOUND;
    PERFORM piste.record_alteration(tg_tag);
    RETURN;
  END LOOP;
END $function$;

-- It and its caller are STABLE, so it sees the catalogue as it was before the statement. That is where it finds the
-- parent of a dropped partition, and the table of a dropped index.
CREATE OR REPLACE FUNCTION piste.record_drop(tag text) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $function$
DECLARE
  object record;
  is_identity boolean;
  id oid;
  dropped oid[] := '{}';
  touched oid[];
BEGIN
  FOR object IN
    SELECT objid, object_type FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary
      AND (object_type IN ('table', 'table column', 'publication relation') OR object_type = 'index' AND (original OR normal))
  LOOP
    id := object.objid;
    IF object.object_type = 'table' THEN
      dropped := dropped || id;
    ELSIF object.object_type = 'publication relation' THEN
      touched := coalesce(touched, '{}');
      CONTINUE;
    ELSIF object.object_type = 'index' THEN
      SELECT indrelid, indisreplident INTO id, is_identity FROM pg_index WHERE indexrelid = object.objid AND indisvalid;
      CONTINUE WHEN NOT is_identity;
      IF NOT FOUND THEN
        -- DROP INDEX CONCURRENTLY has committed its first steps, and still has the table locked.
        SELECT min(relation) INTO id FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
        WHERE l.pid = pg_backend_pid() AND c.relreplident = 'i';
      END IF;
    END IF;
    WHILE id IS NOT NULL LOOP
      PERFORM FROM pg_publication_rel WHERE prrelid = id;
      IF FOUND THEN
        touched := touched || id;
      END IF;
      SELECT inhparent INTO id FROM pg_inherits WHERE inhrelid = id AND inhseqno = 1;
    END LOOP;
  END LOOP;
  IF touched IS NOT NULL THEN
    PERFORM piste.record_ddl(tag, touched, '{}'::oid[], '{}'::oid[], dropped);
  END IF;
EXCEPTION WHEN OTHERS THEN
  PERFORM piste.record_failure(SQLERRM);
END $function$;

CREATE OR REPLACE FUNCTION piste.on_drop() RETURNS event_trigger
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
BEGIN
  PERFORM FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary;
  IF FOUND THEN
    PERFORM piste.record_drop(tg_tag);
  END IF;
END $function$;

-- Notes why a table is written anew, for the event at the statement's end.
CREATE OR REPLACE FUNCTION piste.on_rewrite() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $function$
DECLARE
  id oid := pg_event_trigger_table_rewrite_oid();
BEGIN
  PERFORM FROM pg_publication_rel WHERE prrelid = ANY (id || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(id)));
  IF FOUND THEN
    PERFORM set_config('piste.rewrites', (coalesce(nullif(current_setting('piste.rewrites', true), ''), '{}')::jsonb
      || jsonb_build_object(id, pg_event_trigger_table_rewrite_reason()))::text, true);
  END IF;
EXCEPTION WHEN OTHERS THEN
  PERFORM piste.record_failure(SQLERRM);
END $function$;

-- CREATE OR REPLACE keeps the owner of a function that someone else has put there first.
ALTER FUNCTION piste.register(name, text[], text[]) OWNER TO CURRENT_USER;
ALTER FUNCTION piste.run_unseen(text) OWNER TO CURRENT_USER;
ALTER FUNCTION piste.record_ddl(text, oid[], oid[], oid[], oid[]) OWNER TO CURRENT_USER;
ALTER FUNCTION piste.record_alteration(text) OWNER TO CURRENT_USER;
ALTER FUNCTION piste.record_creation(text) OWNER TO CURRENT_USER;
ALTER FUNCTION piste.record_drop(text) OWNER TO CURRENT_USER;
ALTER FUNCTION piste.record_failure(text) OWNER TO CURRENT_USER;
ALTER FUNCTION piste.on_create() OWNER TO CURRENT_USER;
ALTER FUNCTION piste.on_ddl() OWNER TO CURRENT_USER;
ALTER FUNCTION piste.on_drop() OWNER TO CURRENT_USER;
ALTER FUNCTION piste.on_rewrite() OWNER TO CURRENT_USER;
GRANT EXECUTE ON FUNCTION piste.register(name, text[], text[]) TO PUBLIC;

CREATE EVENT TRIGGER piste_create ON ddl_command_end WHEN TAG IN ('CREATE TABLE', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA')
  EXECUTE FUNCTION piste.on_create();
CREATE EVENT TRIGGER piste_ddl ON ddl_command_end WHEN TAG IN ('ALTER TABLE', 'ALTER TYPE', 'ALTER DOMAIN', 'ALTER SCHEMA')
  EXECUTE FUNCTION piste.on_ddl();
-- All that can take a table, a column or an index with it.
CREATE EVENT TRIGGER piste_drop ON sql_drop WHEN TAG IN ('DROP TABLE', 'DROP INDEX', 'DROP SCHEMA', 'DROP OWNED', 'DROP EXTENSION',
    'DROP TYPE', 'DROP DOMAIN', 'DROP COLLATION', 'DROP FUNCTION', 'DROP ROUTINE', 'DROP LANGUAGE', 'DROP VIEW', 'DROP MATERIALIZED VIEW',
    'DROP FOREIGN TABLE', 'DROP ACCESS METHOD', 'DROP OPERATOR', 'DROP OPERATOR CLASS', 'DROP OPERATOR FAMILY', 'DROP TEXT SEARCH CONFIGURATION')
  EXECUTE FUNCTION piste.on_drop();
CREATE EVENT TRIGGER piste_rewrite ON table_rewrite EXECUTE FUNCTION piste.on_rewrite();
ALTER EVENT TRIGGER piste_create ENABLE ALWAYS;
ALTER EVENT TRIGGER piste_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER piste_drop ENABLE ALWAYS;
ALTER EVENT TRIGGER piste_rewrite ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER piste_ddl IS 'piste, version {version}';
COMMIT
