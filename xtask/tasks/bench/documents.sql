-- The workload `documents`: rows of 8 KB that compress by half. Nothing in it is random.
CREATE TABLE documents (id bigint PRIMARY KEY, body text NOT NULL);

CREATE PROCEDURE add_documents(first_id bigint, how_many int) LANGUAGE sql AS $$
    INSERT INTO documents
    SELECT n, (SELECT string_agg(encode(sha512((n * 64 + part)::text::bytea), 'hex'), '') FROM generate_series(0, 63) AS part)
    FROM generate_series(first_id, first_id + how_many - 1) AS n
$$;

-- Each transaction inserts ten.
CREATE PROCEDURE write_documents(transactions int) LANGUAGE plpgsql AS $$
BEGIN
    FOR step IN 0..transactions - 1 LOOP
        CALL add_documents(1 + 10 * step, 10);
        COMMIT;
    END LOOP;
END
$$;
