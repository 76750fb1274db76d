"""From queued lookups to their results, and from their gradients back to the stores."""
