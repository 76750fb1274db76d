"""`weight` as the whole table: tensors that stand for it, and what each torch function does with them."""
