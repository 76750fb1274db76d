"""A model's state apart from any plan: placing it, moving it between plans, saving, loading and consolidating it."""
