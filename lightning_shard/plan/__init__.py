"""Where each table goes and what that costs. Pure functions: no process group and no allocation."""
