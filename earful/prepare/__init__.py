"""From audio on disk, or on a server, to lhotse manifests."""
