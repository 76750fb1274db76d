"""Groups of torch functions, by name, that the tensors without memory treat alike."""

# Methods that need only a tensor's shape, strides, dtype and device.
METADATA_METHODS = frozenset(
    {"size", "numel", "nelement", "__len__", "dim", "ndimension", "stride", "is_contiguous"}
    | {"is_floating_point", "is_complex", "element_size", "get_device"}
)
# Factories that take a tensor's dtype and device, and those that take its shape too.
NEW_FACTORIES = frozenset({"new_empty", "new_zeros", "new_ones", "new_full"})
LIKE_FACTORIES = frozenset({"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"})
# Moves between devices, and casts that may give a floating-point dtype.
CONVERSIONS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"})
