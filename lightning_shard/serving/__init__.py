"""A trained model for other programs: ordinary files, single tables, and quantized rows."""
