"""Who owns the rows: row stores, the tables in them, and the kernels that read and update rows."""
