"""One captured change, until it is committed or released."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING

from dagster_ips.batch.capture.changes import Changes
from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.batch.environment import Environment
from dagster_ips.consumer import saved as saving
from dagster_ips.consumer.saved import SavedCapture
from dagster_ips.errors import ConflictError, IPSError

if TYPE_CHECKING:
    from dagster_ips.assets.catalog import IcebergCatalog


class Capture:
    """A consumer's pending change. As a context manager it commits, or after an exception releases.

    The library builds it: get one from `Consumer.capture` or `Capture.from_json`.

    Raises:
        ConflictError: On commit, if anything else has moved the cursor since the capture.
        IPSError: If `changes` is read after the capture was committed, released or cleaned up.

    Example:
        ```python
        import dagster_ips as ips

        catalog = ips.IcebergCatalog.local("warehouse")
        saved = ips.Consumer(catalog, "exporter", table="ops.cursors").capture("raw.plays").to_json()

        # Later, in any process:
        with ips.Capture.from_json(catalog, saved) as capture:
            print(capture.reason, capture.changes.table)
        ```
    """

    def __init__(self, env: Environment, saved: SavedCapture, source: SourceInput | None = None) -> None:
        self._env = env
        self._saved = saved
        self._source = source
        self._is_released = False

    @property
    def changes(self) -> Changes:
        """The captured change, which can be read until the capture is committed or released."""
        return Changes(self._input())

    @property
    def is_empty(self) -> bool:
        """Whether no row changed. Commit anyway, so that the cursor moves past any compaction."""
        return self._saved.is_empty

    @property
    def has_more(self) -> bool:
        """Whether a limit such as `max_snapshots` left part of the backlog for the next capture."""
        return self._saved.has_more

    @property
    def reason(self) -> str:
        """Why the capture is full, incremental or empty."""
        return self._saved.reason

    def commit(self) -> None:
        """Move the cursor past this change, and release it. A second commit does nothing.

        Raises:
            ConflictError: If anything else has moved the cursor since the capture, which is then released.
        """
        try:
            saving.commit(self._env, self._saved)
        except ConflictError:
            self._release_quietly()
            raise
        self._release_quietly()

    def release(self) -> None:
        """Drop the ICDC table, and leave the cursor where it is."""
        self._is_released = True
        with closing(self._env):
            if self._source and self._saved.icdc:  # A restored capture may have made a table of its own.
                self._source.reader.close()
            saving.release(self._env, self._with_table())

    def to_json(self) -> str:
        """Save the capture for `from_json` in any process. The text holds no catalog property or secret.

        Pass it on as text, because tools that read numbers as floats corrupt snapshot ids. The capture can be
        read for as long as the source has the snapshots at its two ends, which pins protect from expiry.
        """
        if self._source and not (self._saved.icdc or self._is_released):
            self._source.icdc  # noqa: B018  The table is made when it is first asked for.
        return self._with_table().model_dump_json()

    @classmethod
    def from_json(cls, catalog: IcebergCatalog, text: str | bytes) -> Capture:
        """Restore a capture that `to_json` saved.

        Args:
            catalog: The catalog in which the capture was made.
            text: What `to_json` returned.

        Returns:
            The capture, to read and then to commit or release.

        Raises:
            IPSError: If the text is not a saved capture, or comes from another catalog or a newer release.
        """
        saved = SavedCapture.parse(text)
        if saved.catalog != (name := catalog.resolved_name()):
            raise IPSError(
                f"{saved.position.table}: the change was captured in catalog {saved.catalog!r}, not "
                f"{name!r}. Pass that catalog."
            )
        return cls(Environment.connect(catalog, saved.icdc_namespace), saved)

    def __enter__(self) -> Capture:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None and not self._is_released:
            self.commit()
        else:
            self._release_quietly()

    def __repr__(self) -> str:
        saved, position = self._saved, self._saved.position
        return f"Capture({saved.consumer}: {position.table}, {saved.from_snapshot} -> {position.snapshot})"

    def _release_quietly(self) -> None:
        """Release, and only log a failure, so as not to mask the outcome of the commit or the user's code."""
        try:
            self.release()
        except IPSError as error:
            self._env.log.warning(f"{error} Drop this capture's ICDC table later with `dagster-ips clean`.")

    def _with_table(self) -> SavedCapture:
        if self._source and self._source.icdc_name and not self._saved.icdc:
            return self._saved.model_copy(update={"icdc": self._source.icdc})
        return self._saved

    def _input(self) -> SourceInput:
        saved = self._saved
        if self._source is None and not self._is_released:
            self._source = saving.restore(self._env, saved)
        if self._source is None or self._is_released:
            raise IPSError(
                f"{saved.position.table}: this capture by {saved.consumer} was committed, released or "
                "cleaned up, so its changes can no longer be read. Capture again."
            )
        return self._source
