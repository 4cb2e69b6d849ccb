SKIP_TENSORS: set[str] = set()  # the names that a layerwise reload leaves off the meta device
