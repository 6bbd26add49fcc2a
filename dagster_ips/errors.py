"""The errors that this library raises. Each message names the table, the cause and the remedy."""


class IPSError(Exception):
    """The root of every error raised by dagster-ips. Its subclasses are in `dagster_ips.errors`.

    Example:
        ```python
        import dagster_ips as ips

        catalog = ips.IcebergCatalog.local("warehouse")
        try:
            ips.Consumer(catalog, "mailer", table="ops.cursors").capture("raw.misspelt")
        except ips.IPSError as error:
            print(error)  # Names the table, the cause and the remedy.
        ```
    """


class DefinitionError(IPSError):
    """An asset, source, strategy or audit is defined in a way that cannot work."""


class CatalogError(IPSError):
    """The catalog or its storage is unreachable, or rejected a request."""


class CatalogTimeoutError(CatalogError):
    """A request to a REST catalog timed out."""


class MissingTableError(IPSError):
    """A table is not in the catalog."""


class CursorError(IPSError):
    """A stored cursor is corrupt, or was written by a newer release."""

    def __init__(self, message: str, is_corrupt: bool = False) -> None:
        super().__init__(message)
        self.is_corrupt = is_corrupt


class ConflictError(IPSError):
    """Another writer committed to the target first. Nothing was published."""


class LostExecutorError(IPSError):
    """Spark lost an executor that held checkpointed rows of the batch. Nothing was published."""


class CommitUnknownError(IPSError):
    """The outcome of a commit is unknown. Either both data and cursor were committed, or neither was."""


class FallbackError(IPSError):
    """A batch needs a full refresh, and the asset's settings forbid an automatic one."""


class StrategyError(IPSError):
    """The function's output does not fit the asset's strategy."""


class CheckpointError(IPSError):
    """A landing asset's checkpoint does not match its table, so landing would repeat or skip rows."""
