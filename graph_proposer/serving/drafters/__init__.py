"""What answers `propose`: our round, or the stock speculator."""
