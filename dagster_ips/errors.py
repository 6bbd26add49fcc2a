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
    """The catalog or its storage did not answer, or refused."""


class CatalogTimeoutError(CatalogError):
    """A REST catalog left a request without an answer."""


class MissingTableError(IPSError):
    """A table is not in the catalog."""


class CursorError(IPSError):
    """A stored cursor is corrupt, or was written by a newer release."""

    def __init__(self, message: str, is_corrupt: bool = False) -> None:
        super().__init__(message)
        self.is_corrupt = is_corrupt


class ConflictError(IPSError):
    """Another writer moved the target first. Nothing was published."""


class LostExecutorError(IPSError):
    """Spark lost an executor, and rows of the batch with it. Nothing was published."""


class CommitUnknownError(IPSError):
    """The catalog did not say whether a commit landed. Data and cursor landed together or not at all."""


class FallbackError(IPSError):
    """A batch needs a full refresh, and the asset may not do one by itself."""


class StrategyError(IPSError):
    """The function's output does not fit the asset's strategy."""


class CheckpointError(IPSError):
    """A landing asset's checkpoint does not match its table, so landing would repeat or skip rows."""
