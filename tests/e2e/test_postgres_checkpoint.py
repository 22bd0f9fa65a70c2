"""The checkpoint of a PostgreSQL target."""

from harness.matrix import on

# The first time that row 2 is about to commit, the checkpoint's update finds no row.
SKIP_ONE_UPDATE = """
    CREATE SEQUENCE public.tries;
    GRANT ALL ON public.tries TO PUBLIC;
    CREATE FUNCTION public.skip_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF EXISTS (SELECT FROM dbo.t WHERE id = 2) THEN
            IF nextval('public.tries') = 1 THEN RETURN NULL; END IF;
        END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER skip_once BEFORE UPDATE OF state ON piste.checkpoints
        FOR EACH ROW EXECUTE FUNCTION public.skip_once();
    ALTER TABLE piste.checkpoints ENABLE ALWAYS TRIGGER skip_once"""


@on("postgres-postgres")
def test_rows_do_not_commit_without_their_checkpoint(simple):
    simple.target.run(SKIP_ONE_UPDATE)
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    assert "has moved, so nothing was written" in simple.sync()
    simple.assert_equal()
    # Had the row committed, the retry would have met it as a conflict.
    assert not simple.exceptions()
