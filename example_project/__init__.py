"""Two pipelines built with dagster-ips: generated playback events, and real flights."""
