"""Everything that knows Lightning, below the public strategy and callbacks."""
