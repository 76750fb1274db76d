"""What a model touches: finding its tables, giving their modules sharded classes, and owning them as a whole."""
