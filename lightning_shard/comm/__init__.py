"""Talking to the other ranks: headers, aligned data collectives, and failures."""
