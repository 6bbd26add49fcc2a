"""A checkpoint that does not match its table is refused, and can be adopted."""

import shutil

from dagster_ips.landing import epochs
from tests.inbox import bury_history
from tests.test_maintenance import maintain

FORGET_THE_METADATA_LOG = "ALTER TABLE @raw SET TBLPROPERTIES ('write.metadata.previous-versions-max' = '1')"


def test_a_lost_checkpoint_is_refused_even_after_expiry_and_a_new_one_can_be_adopted(lake, inbox):
    inbox.send()
    inbox.land()
    lake.compact("raw")
    bury_history(lake)
    lake.sql(FORGET_THE_METADATA_LOG)
    head = lake.head("raw")
    assert (inbox.land()["rows_landed"], lake.head("raw")) == (0, head)
    shutil.rmtree(inbox.checkpoint)
    assert "is lost" in inbox.refusal()
    assert not inbox.checkpoint.exists()

    (inbox.folder / "0.json").unlink()
    inbox.send()
    inbox.adopt()
    inbox.send()
    inbox.land()
    assert inbox.ids() == [0, 1, 2]


def test_the_checkpoint_of_another_table_or_a_dropped_one_is_refused(lake, inbox, tmp_path):
    inbox.send()
    inbox.land()
    assert "belongs to another table" in inbox.refusal("other")

    lake.create("other", "id long, ts timestamp")
    job = inbox.asset()(lake.spark).writeStream.format("iceberg").trigger(availableNow=True)
    job.toTable(f"lake.{lake.name('other')}", checkpointLocation=str(tmp_path / "other")).awaitTermination()
    assert "belongs to another table" in inbox.refusal("other")
    assert inbox.land(table="other", checkpoint=tmp_path / "other")["dagster/row_count"] == 1

    binding = lake.state("raw").properties[epochs.BINDING]
    lake.sql("DROP TABLE @raw")
    lake.create("raw", "id long, ts timestamp", properties={epochs.BINDING: binding})
    assert "a dropped table of the same name" in inbox.refusal()


def test_a_checkpoint_and_a_table_that_are_out_of_step_are_refused(lake, inbox, tmp_path):
    inbox.send()
    inbox.land()
    first = lake.head("raw")
    shutil.copytree(inbox.checkpoint, tmp_path / "backup")
    inbox.send()
    inbox.land()

    shutil.rmtree(inbox.checkpoint)
    shutil.copytree(tmp_path / "backup", inbox.checkpoint)
    assert f"roll the table back to snapshot {first}" in inbox.refusal()
    lake.rollback("raw", first)
    inbox.land()
    assert inbox.ids() == [0, 1]

    lake.rollback("raw", first)
    assert "the table was rolled back" in inbox.refusal()
    bury_history(lake)
    assert "the table was rolled back" in inbox.refusal()
    inbox.send()
    inbox.adopt()
    assert inbox.ids() == [0, 2]

    shutil.rmtree(inbox.checkpoint)
    shutil.copytree(tmp_path / "backup", inbox.checkpoint)
    inbox.adopt()
    assert (inbox.land()["rows_landed"], inbox.ids()) == (0, [0, 1, 2, 2])


def test_a_batch_that_only_the_table_committed_never_lands_twice(lake, inbox):
    inbox.send()
    inbox.land_and_die_before_the_checkpoint_commit()
    bury_history(lake)
    inbox.send()
    inbox.land_and_die_before_the_checkpoint_commit()
    assert inbox.ids() == [0, 1]

    lake.insert("raw", "(-1, NULL)")
    bury_history(lake)
    lake.sql(FORGET_THE_METADATA_LOG)
    assert "no longer shows which batches" in inbox.refusal()


def test_another_writers_rows_are_kept_only_by_adoption_and_a_batch_landed_twice_is_named(lake, inbox):
    lake.create("raw", "id long, ts timestamp", properties={"format-version": 3})
    lake.insert("raw", "(-1, NULL)")
    inbox.send()
    assert "rows from another writer" in inbox.refusal()
    inbox.adopt()
    assert lake.query("SELECT id FROM @raw") == [(-1,), (0,)]

    query, stamp = epochs.read_binding(lake.state("raw")).query, "spark.sql.iceberg.snapshot-property."
    with lake.setting(stamp + epochs.QUERY, query), lake.setting(stamp + epochs.EPOCH, "0"):
        lake.insert("raw", "(0, NULL)")
    twice = lake.head("raw")
    maintain(lake, inbox.asset())
    assert f"delete the rows that {twice} added" in inbox.refusal()
    lake.sql("DELETE FROM @raw WHERE id = 0 AND ts IS NULL")
    inbox.adopt()
    inbox.send()
    inbox.land()
    assert lake.query("SELECT id FROM @raw") == [(-1,), (0,), (1,)]
